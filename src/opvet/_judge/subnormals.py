"""The verdict on results from a device that flushes subnormal numbers to zero.

On such a device arithmetic flushes, while a kernel that only moves or compares values may or may not.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from .._dialects import Evaluation, Precision, Trait, Value, dialect, try_evaluate
from .._errors import InvalidProgram, NoReference
from .._program import Program, dtypes, edits
from .distance import distance, finite_size
from .outcome import Outcome, Verdict

Results = Mapping[str, np.ndarray]
Judge = Callable[[Program, Evaluation, Results], Outcome]

_NEARNESS = 1 / 64  # of what flushing changes: how near to the flushed result counts as being it


def least_normals(flushed: Collection[str], precision: Precision) -> dict[str, float]:
    """The magnitude below which each of these dtypes, and its complex type, is flushed."""
    least = {name: dtypes.float_format(precision.of(name, Trait.NONE)).smallest_normal for name in flushed}
    pairs = {"float32": "complex64", "float64": "complex128"}
    return least | {pairs[name]: least[name] for name in pairs.keys() & least}


class Flushing:
    """What flushing the dtypes in `least` would do to the results of one case."""

    def __init__(self, program: Program, outcome: Outcome, least: Mapping[str, float]) -> None:
        assert outcome.expected
        self._program, self._outcome, self._least = program, outcome, least
        self._expected = outcome.expected
        self._readings = list(self._evaluations())
        self._explained = {
            name: self._unflushed(name, value, outcome.actual[name])
            for name, value in self._expected.values.items()
            if dtypes.name_of(outcome.actual[name].dtype) == value.dtype != "string"
        }
        self._inputs = {
            name: replace(tensor, data=flushed)
            for name, tensor in program.inputs.items()
            if tensor.dtype in least and (flushed := _flushed(tensor.values, least[tensor.dtype])) is not None
        }

    @property
    def matters(self) -> bool:
        """Whether it could explain any part of the results."""
        return bool(self._inputs) or any(mask.any() for _, mask in self._explained.values())

    def outcome(self, judge: Judge) -> Outcome:
        """The outcome once the flushing is allowed for. Any other error counts as it did."""
        actual = self._outcome.actual
        restored = {**actual, **{name: values for name, (values, _) in self._explained.items()}}
        outcome = judge(self._program, self._expected, restored)
        if outcome.verdict is not Verdict.OK and self._inputs:
            # Flushed inputs may also tie, or change a result's shape, which only the whole judge knows of.
            program = edits.with_inputs(self._program, self._inputs)
            if (expected := try_evaluate(program)) and judge(program, expected, actual).verdict is Verdict.OK:
                outcome = Outcome(Verdict.OK, expected=self._expected, precision=outcome.precision)
        if (mismatch := outcome.mismatch) and mismatch.name in self._explained:
            allowance = np.where(
                self._explained[mismatch.name][1] & ~mismatch.bad, np.inf, mismatch.allowance
            )
            outcome = replace(outcome, mismatch=replace(mismatch, allowance=allowance))
        return replace(outcome, actual=actual)

    def _evaluations(self) -> Iterator[Evaluation]:
        own = dialect(self._program.dialect)
        has_exact = any(Trait.EXACT in own.traits(node) for node in self._program.nodes)
        for exact_too in (True, False) if has_exact and len(self._program.nodes) > 1 else (True,):
            try:
                yield own.evaluate_flushing(self._program, self._least, exact_too)
            except (InvalidProgram, NoReference):
                continue

    def _unflushed(self, name: str, value: Value, got: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A result with what flushing changed taken back, and the mask of those elements."""
        if got.shape != value.data.shape:
            return got, np.zeros((), bool)
        wide, exact, dtype = dtypes.widen(got), value.data, value.dtype
        others = [
            each.values[name].data for each in self._readings if each.values[name].data.shape == got.shape
        ]
        error = distance(exact, wide, dtype)
        restored, nearest = wide, error
        for other in others:
            off = distance(other, wide, dtype)
            if dtypes.is_float(dtype):
                room = _NEARNESS * finite_size(other - exact) + 2 * dtypes.ulp(finite_size(other), dtype)
                changed = distance(exact, dtypes.widen(dtypes.convert(other, dtype)), dtype) > room / 2
                moved = np.where(changed & (off <= room), exact, wide - other + exact)
            else:
                moved = np.where(off == 0, exact, wide)
            restored, nearest = np.where(off < nearest, moved, restored), np.fmin(off, nearest)
        if least := self._least.get(dtype):
            lost = (np.abs(exact) < least * (1 + 2.0**-10)) & (wide == 0)
            if least < 2.0**-100 and self._expected.terms > 1:  # each term of a sum may be flushed
                lost |= error <= least * self._expected.terms
            if wide.dtype.kind == "c":
                lost |= error < 2 * least
            restored = np.where(lost, exact, restored)
        restored = dtypes.convert(np.asarray(restored), dtype)
        return restored, np.asarray((error > 0) & (distance(dtypes.widen(restored), wide, dtype) > 0))


def _flushed(values: np.ndarray, least: float) -> np.ndarray | None:
    """The values with zeros for those below `least`. None if there are none."""
    wide = dtypes.widen(values)
    tiny = (np.abs(wide) < least) & (wide != 0)
    return (
        dtypes.convert(np.where(tiny, wide * 0, wide), dtypes.name_of(values.dtype)) if tiny.any() else None
    )
