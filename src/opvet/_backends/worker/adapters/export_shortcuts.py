"""Skips work that lowering repeats for every case. The `.pte` or `.tflite` file stays the same.

Each shortcut reaches into PyTorch or ExecuTorch, and is left out where a release is built otherwise.
`benchmarks/tuning.py` measures what each saves.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_special: set[Any] = set()  # composite operators that some pass has kept whole, or taken apart its own way


def remember_tables() -> None:
    """Cache two tables that lowering builds again and again. Call it after all operators are registered."""
    utils: Any = sys.modules.get("torch._export.utils")
    if hasattr(utils, "_materialize_cpp_cia_ops"):  # looks up every composite operator, 40 times a pass
        utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    patterns = sys.modules.get("executorch.backends.vulkan.patterns")
    for entry in getattr(patterns, "fusable_patterns", {}).values():
        if getattr(entry, "get_graphs_fn", None):  # exports the same fusion patterns again
            entry.get_graphs_fn = functools.cache(entry.get_graphs_fn)


@contextlib.contextmanager
def patching_few_operators() -> Iterator[None]:
    """Have each pass patch only the composite operators that matter, and not a thousand of them."""
    module: Any = torch.export.exported_program
    decompose = getattr(module, "_decompose_exported_program", None)
    if decompose is None or not hasattr(module, "_special_op_to_preserve_cia"):
        yield
        return

    def briefly(program: Any, **settings: Any) -> Any:
        if table := settings.get("cia_to_decomp"):
            settings["cia_to_decomp"] = _needed(table, program.graph, module._special_op_to_preserve_cia)
        return decompose(program, **settings)

    module._decompose_exported_program = briefly
    try:
        yield
    finally:
        module._decompose_exported_program = decompose


def _needed(table: Mapping[Any, Any], graph: torch.fx.Graph, keep_whole: Any) -> Mapping[Any, Any]:
    known = bool(_special)
    if any(rule is not keep_whole for rule in table.values()):
        _special.update(op for op, rule in table.items() if not isinstance(rule, functools.partial))
    called = {getattr(node.target, "_opname", "").rstrip("_") for node in graph.nodes}
    return (
        {op: rule for op, rule in table.items() if op in _special or op._opname in called} if known else table
    )
