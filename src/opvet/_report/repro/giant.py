"""A giant finding's repro: its tile's, with the inputs repeated and one period of the results read."""

from __future__ import annotations

import ast
from dataclasses import replace
from pathlib import Path

from ... import _backends
from ..._diagnose.finding import Finding
from ..._dialects.aten.interpreter import differentiated
from ..._dialects.aten.source import variables
from ..._dialects.literals import Attachments
from ..._dialects.repro import Steps
from ..._judge import Symptom
from ..._judge.giant import Tiling
from ..._program import dtypes, giant
from ..target import Target
from .comparison import Comparison, of_literal
from .steps import script_names, steps_of
from .symptoms import reading

_TILES = Path(_backends.__file__).with_name("worker") / "tiles.py"
_COPIED = ("repeated", "chunk_rows", "window")


def giant_steps(finding: Finding, target: Target, attachments: Attachments) -> tuple[Steps, str, Comparison]:
    """The steps, the expression for `actual`, and how to judge it. Only PyTorch has giant cases."""
    program, outcome = finding.program, finding.outcome
    tiling, extent, tidy = Tiling.of(program), giant.extent_of(program), script_names(program)
    small = replace(finding, program=tiling.tile, outcome=replace(outcome, expected=tiling.expected))
    found = steps_of(small, target, attachments, poison=False)
    actual, comparison = reading(small, found, script_names(small.program), attachments)
    names, gradients = variables(program.renamed(tidy)), differentiated(program)
    setup = list(found.setup)
    row = outcome.stray.first if outcome.stray else extent - 1
    cropping = []
    for name, tensor in program.inputs.items():
        if tensor.repeat:
            variable, axis = names[tidy(name)], tensor.repeat.axis
            given, kept = (".detach()", ".requires_grad_()") if name in gradients else ("", "")
            whole = f"repeated({variable}{given}, {axis}, {extent}, device){kept}"
            setup.append(f"{variable} = {whole}  # {list(tensor.shape)}")
            if name == outcome.subject:
                cropping.append(f"{variable} = window({variable}, {axis}, {row}, {tiling.period})")
    if not target.name.endswith(":cpu"):
        sizes = [size * extent * dtypes.numpy_dtype(dtype).itemsize for size, dtype in tiling.row_sizes()]
        setup += [
            f"junk = torch.full(({sum(sizes)},), 255, dtype=torch.uint8, device=device)",
            "del junk  # the allocator hands this block out again, so what is never written shows",
        ]
    if outcome.symptom is Symptom.SHAPE:
        shape = list(tiling.expected.values[outcome.subject].data.shape)
        shape[tiling.axes[outcome.subject]] = extent
        comparison = of_literal(str(tuple(shape)))
    else:
        axes = [tiling.axes[name] for name in program.outputs]
        windows = f"[window(output, axis, {row}, {tiling.period}) for output, axis in zip(outputs, {axes})]"
        cropping.append(f"outputs = {windows}  # the rows round {row:,}")
    definitions, call = [*_functions(), *found.definitions], [found.call[0], *cropping]
    return replace(found, definitions=definitions, setup=setup, call=call), actual, comparison


def _functions() -> list[str]:
    """The source of the worker's functions that repeat a tile and read one back."""
    source = _TILES.read_text(encoding="utf-8")
    defined = (item for item in ast.parse(source).body if isinstance(item, ast.FunctionDef))
    return [f"{ast.get_source_segment(source, item)}\n" for item in defined if item.name in _COPIED]
