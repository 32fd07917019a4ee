"""Values that are too large for a narrow float type, which explains an infinity."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .._judge import Outcome
from .._program import dtypes


@dataclass(frozen=True)
class Overflow:
    """A value of this size had to be held in this float type."""

    size: float
    dtype: str

    def __str__(self) -> str:
        largest = dtypes.float_format(self.dtype).largest
        return f"a value of size {self.size:,.6g} does not fit in {self.dtype}, which ends at {largest:,.6g}"


def overflow_in_mismatch(outcome: Outcome) -> Overflow | None:
    """An overflow among the elements that are off, if there is one."""
    mismatch = outcome.mismatch
    if mismatch is None:
        return None
    return _overflow(outcome, mismatch.dtype, mismatch.expected[mismatch.bad], mismatch.actual[mismatch.bad])


def _overflow(outcome: Outcome, dtype: str, expected: np.ndarray, actual: np.ndarray) -> Overflow | None:
    """Look for a value beyond a type's range on one side, where the other side overflowed or saturated."""
    if expected.dtype.kind != "f":
        return None
    used = {dtype, *outcome.precision.everywhere.values()}
    used |= {outcome.expected.narrowest} if outcome.expected else set()
    limits = sorted((dtypes.float_format(name).largest, name) for name in used if dtypes.is_float(name))
    for largest, name in (limit for limit in limits if limit[0] < dtypes.float_format("bfloat16").largest):
        if -largest < expected.min(initial=0) and expected.max(initial=0) < largest:
            continue
        sides = np.abs(expected), np.abs(dtypes.widen(actual))
        for one, other in (sides, sides[::-1]):
            beyond = np.isfinite(one) & (one > largest) & (~np.isfinite(other) | (other == largest))
            if beyond.any():
                return Overflow(float(np.asarray(one)[beyond].max()), name)
    return None
