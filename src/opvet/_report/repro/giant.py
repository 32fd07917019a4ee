"""A giant finding's repro: its tile's, with the inputs repeated and one period of the results read."""

from __future__ import annotations

import ast
from dataclasses import replace
from pathlib import Path

from ... import _backends
from ..._diagnose.finding import Finding
from ..._dialects.aten.interpreter import differentiated
from ..._dialects.aten.source import variables
from ..._judge import Symptom
from ..._judge.giant import Tiling
from ..._program import dtypes, giant
from ..target import Target
from . import aten, comparison
from .script import Steps
from .values import Attachments

_TILES = Path(_backends.__file__).with_name("worker") / "tiles.py"
_COPIED = ("repeated", "chunk_rows", "window")


def steps(finding: Finding, target: Target, attachments: Attachments) -> Steps:
    program, outcome = finding.program, finding.outcome
    tiling, extent, tidy = Tiling.of(program), giant.extent_of(program), aten.tidy_names(program)
    small = replace(finding, program=tiling.tile, outcome=replace(outcome, expected=tiling.expected))
    found = aten.steps(small, target, attachments)
    names, gradients = variables(program.renamed(tidy)), differentiated(program)
    setup = [line for line in found.setup if not line.startswith(("junk", "del junk"))]
    row = outcome.stray.first if outcome.stray else extent - 1
    reading = []
    for name, tensor in program.inputs.items():
        if tensor.repeat:
            variable, axis = names[tidy(name)], tensor.repeat.axis
            given, kept = (".detach()", ".requires_grad_()") if name in gradients else ("", "")
            whole = f"repeated({variable}{given}, {axis}, {extent}, device){kept}"
            setup.append(f"{variable} = {whole}  # {list(tensor.shape)}")
            if name == outcome.subject:
                reading.append(f"{variable} = window({variable}, {axis}, {row}, {tiling.period})")
    if not target.name.endswith(":cpu"):
        sizes = [size * extent * dtypes.numpy_dtype(dtype).itemsize for size, dtype in tiling.row_sizes()]
        setup += [
            f"junk = torch.full(({sum(sizes)},), 255, dtype=torch.uint8, device=device)",
            "del junk  # the allocator hands this block out again, so what is never written shows",
        ]
    if outcome.symptom is Symptom.SHAPE:
        shape = list(tiling.expected.values[outcome.subject].data.shape)
        shape[tiling.axes[outcome.subject]] = extent
        found = replace(found, comparison=comparison.of_literal(str(tuple(shape))))
    else:
        axes = [tiling.axes[name] for name in program.outputs]
        windows = f"[window(output, axis, {row}, {tiling.period}) for output, axis in zip(outputs, {axes})]"
        reading.append(f"outputs = {windows}  # the rows round {row:,}")
    return replace(
        found, definitions=[*_functions(), *found.definitions], setup=setup, call=[found.call[0], *reading]
    )


def _functions() -> list[str]:
    """The worker's own text, which cannot be imported here: it needs the backend's PyTorch."""
    source = _TILES.read_text(encoding="utf-8")
    defined = (item for item in ast.parse(source).body if isinstance(item, ast.FunctionDef))
    return [f"{ast.get_source_segment(source, item)}\n" for item in defined if item.name in _COPIED]
