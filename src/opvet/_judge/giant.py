"""Judging a giant case by its tile. The device only looks for rows that stray; the judge rules on them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._dialects import FEATURES, Evaluation, dialect
from .._errors import InvalidProgram
from .._program import Program, dtypes, giant
from . import nearness
from .allowance import Allowances
from .distance import distance
from .outcome import Outcome, StrayRows, Symptom, Verdict
from .verdict import judge

_REMAINDER = 3  # rows after whole periods: a reversal or a rotation along the axis shows only then
_UNORDERED = ("complex", "float8", "float4", "uint16", "uint32", "uint64", "string")


@dataclass(frozen=True, eq=False)
class Tiling:
    """A giant Program's tile, with the axis along which each of its results repeats."""

    tile: Program
    period: int
    expected: Evaluation
    axes: Mapping[str, int]

    @staticmethod
    def of(program: Program) -> Tiling:
        """Raises InvalidProgram unless each row of each result follows from that row of the inputs alone."""
        evaluate, period = dialect(program.dialect).evaluate, giant.period_of(program)
        repeats = {(t.shape[t.repeat.axis], t.repeat.period) for t in program.inputs.values() if t.repeat}
        if len(repeats) > 1 or not FEATURES[program.dialect].has_giant_cases:
            raise InvalidProgram("its inputs do not repeat alike")
        tile, rows = giant.tile_of(program), np.arange(2 * period + _REMAINDER) % period
        expected, longer = evaluate(tile), evaluate(giant.unrolled(program, len(rows)))
        axes = {}
        for name, value in expected.values.items():
            one, more = value.data, longer.values[name].data
            grown = [axis for axis in range(min(one.ndim, more.ndim)) if one.shape[axis] != more.shape[axis]]
            if not (one.size and len(grown) == 1 and one.shape[grown[0]] == period):
                raise InvalidProgram(f"{name} has no row for each row of the inputs")
            if not _same(one.take(rows, grown[0]), more, value.dtype):
                raise InvalidProgram(f"the rows of {name} depend on one another")
            axes[name] = grown[0]
        held = [value.dtype for value in expected.values.values()]
        held += [tensor.dtype for tensor in program.inputs.values()]
        if any(dtype.startswith(_UNORDERED) for dtype in held):
            raise InvalidProgram("a device cannot hold its values between bounds")
        return Tiling(tile, period, expected, axes)

    def row_sizes(self) -> list[tuple[int, str]]:
        """The elements in one row of each result, and their dtype."""
        return [(value.data.size // self.period, value.dtype) for value in self.expected.values.values()]

    def request(self, program: Program, small: Outcome) -> dict[str, Any]:
        """The "giant" part of a worker's case. `small` is the tile's outcome."""
        extent = giant.extent_of(program)
        results = [
            {"axis": axis, "low": low, "high": high, "bytes": low.nbytes * extent // self.period}
            for axis, (low, high) in zip(self.axes.values(), self._bounds(small), strict=True)
        ]
        axes = [tensor.repeat and tensor.repeat.axis for tensor in program.inputs.values()]
        return {"extent": extent, "period": self.period, "axes": axes, "results": results}

    def _bounds(self, small: Outcome) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each result, the least and greatest values that are not wrong."""
        allowances = Allowances(self.expected.inlined or self.tile, self.expected, small.precision)
        found = []
        with np.errstate(all="ignore"):
            allowances.widen(lambda: 2)  # every run that the judge would make for a row that strays
            for name, value in self.expected.values.items():
                low = high = value.data
                if dtypes.is_float(value.dtype):
                    room = nearness.limit(allowances, name, np.zeros(low.shape))
                    low, high = (np.where(np.isfinite(low), low + sign * room, low) for sign in (-1, 1))
                # Whatever the judge has just let pass on the tile, such as another choice among ties.
                allowed = dtypes.widen(small.actual[name])
                low, high = np.minimum(low, allowed), np.maximum(high, allowed)
                found.append((dtypes.convert(low, value.dtype), dtypes.convert(high, value.dtype)))
        return found


def _same(left: np.ndarray, right: np.ndarray, dtype: str) -> bool:
    if left.shape != right.shape:
        return False
    with np.errstate(all="ignore"):
        return bool(
            (distance(left, right, dtype) <= 1e-9 * (1 + np.abs(left)) * dtypes.is_float(dtype)).all()
        )


def judge_giant(tiling: Tiling, extent: int, small: Outcome, reply: Sequence[np.ndarray]) -> Outcome:
    """`reply` is what `worker.giant.run` gives."""
    changed, *surveys = reply
    windows: list[dict[str, np.ndarray]] = [{}, {}]
    strays = {}
    for place, (name, axis) in enumerate(tiling.axes.items()):
        shape, rows, first, last = surveys[4 * place : 4 * place + 4]
        wanted = list(tiling.expected.values[name].data.shape)
        wanted[axis] = extent
        if shape.tolist() != wanted:
            reason = f"{name} has shape {shape.tolist()}, where it should have {wanted}"
            return Outcome(Verdict.WRONG, reason, Symptom.SHAPE, subject=name)
        windows[0][name], windows[1][name] = first, last
        if rows.size:
            strays[name] = StrayRows(axis, extent, math.prod(wanted) // extent, *rows.tolist())
    outcomes = [
        judge(tiling.tile, tiling.expected, window, small.precision) for window in windows[not strays :]
    ]
    for outcome in outcomes:
        if outcome.verdict is Verdict.WRONG:
            stray = strays.get(outcome.subject)
            return (
                replace(outcome, reason=f"{outcome.subject} is off in {stray}", stray=stray)
                if stray
                else outcome
            )
    if changed.size:
        name = list(tiling.tile.inputs)[int(changed[0])]
        tensor, axis = tiling.tile.inputs[name], int(changed[1])
        stray = StrayRows(axis, extent, tensor.size // tiling.period, *changed[2:].tolist())
        reason = f"the input {name} was written to in {stray}"
        return Outcome(Verdict.WRONG, reason, Symptom.INPUT_CHANGED, subject=name, stray=stray)
    if strays:
        return Outcome(
            Verdict.UNDECIDED,
            "some rows differ from the tile's, and those read back are within rounding",
        )
    if small.verdict is not Verdict.OK:
        return Outcome(Verdict.UNDECIDED, f"nothing is wrong, but the tile alone is {small.verdict}")
    return outcomes[-1]
