"""The figures that `migraphx-driver verify` prints. They inform; the verdict is the judge's alone."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._judge import Outcome
from ..._program import dtypes


@dataclass(frozen=True)
class Figures:
    name: str
    rms_error: float  # over the largest magnitude on either side
    max_diff: float
    first_mismatch: int | None  # the first flat index at which they are more than one ulp apart
    expected: float = 0.0
    actual: float = 0.0

    def __str__(self) -> str:
        first = "no mismatch"
        if self.first_mismatch is not None:
            first = f"first mismatch at {self.first_mismatch} ({self.expected:.9g} != {self.actual:.9g})"
        return f"RMS error {self.rms_error:.6g}, max diff {self.max_diff:.6g}, {first}"

    def stored(self) -> dict[str, Any]:
        sizes = {"rms_error": self.rms_error, "max_diff": self.max_diff}
        finite = {key: value if math.isfinite(value) else None for key, value in sizes.items()}
        return {"name": self.name, **finite, "first_mismatch": self.first_mismatch}


def figures(outcome: Outcome) -> list[Figures]:
    """For each result of real numbers that came in the right shape."""
    found = []
    for name, value in outcome.expected.values.items() if outcome.expected else ():
        actual = outcome.actual.get(name)
        if actual is None or {value.data.dtype.kind, actual.dtype.kind} & set("cOUS"):
            continue
        if actual.size and actual.shape == value.data.shape:
            found.append(_compare(name, dtypes.convert(value.data, value.dtype), actual, value.dtype))
    return found


def line(found: list[Figures]) -> str:
    worst = max(found, key=lambda each: math.inf if math.isnan(each.rms_error) else each.rms_error)
    among = f", the furthest off of {len(found)}" if len(found) > 1 else ""
    return f"Output {worst.name}{among}: {worst}."


def _compare(name: str, reference: np.ndarray, result: np.ndarray, dtype: str) -> Figures:
    expected, actual = (values.astype(np.float64).reshape(-1) for values in (reference, result))
    with np.errstate(all="ignore"):
        same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
        error = np.where(same, 0, np.abs(expected - actual))
        scale = max(np.abs(side).max(initial=0, where=np.isfinite(side)) for side in (expected, actual))
        rms = math.sqrt(np.mean(np.square(error / (scale or 1))))
        if dtypes.is_float(dtype):
            differs = ~same & ~(np.isfinite(error) & (error <= dtypes.ulp(np.abs(expected), dtype)))
        else:
            differs = (reference != result).reshape(-1)
    if not differs.any():
        return Figures(name, rms, float(error.max()), None)
    first = int(differs.argmax())
    return Figures(name, rms, float(error.max()), first, expected[first], actual[first])
