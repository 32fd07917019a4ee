"""How far each output is from the reference. The figures inform; they do not decide the verdict."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._judge import Outcome, Verdict
from ..._program import dtypes

_VISIBLE = 0.05  # a difference of this share of the values is more than a user expects of rounding


@dataclass(frozen=True)
class Figures:
    """For one output, defined as `migraphx-driver verify` defines them."""

    name: str
    rms_error: float  # over the largest magnitude on either side
    max_diff: float
    largest: float  # finite magnitude on either side
    first_mismatch: int | None  # the first flat index at which they are more than one ulp apart
    expected: float = 0.0
    actual: float = 0.0
    partial: bool = False  # whether infinities or NaN that the judge accepted are left out

    def stored(self) -> dict[str, Any]:
        """One of `model.outputs` in `report.json`."""
        sizes = {"rms_error": self.rms_error, "max_diff": self.max_diff}
        finite = {key: value if math.isfinite(value) else None for key, value in sizes.items()}
        return {"name": self.name, **finite, "first_mismatch": self.first_mismatch}


def figures(outcome: Outcome) -> list[Figures]:
    """The figures of each result of real numbers that came in the right shape."""
    found, near = [], outcome.verdict in (Verdict.OK, Verdict.IMPRECISE)
    for name, value in outcome.expected.values.items() if outcome.expected else ():
        actual = outcome.actual.get(name)
        if actual is None or {value.data.dtype.kind, actual.dtype.kind} & set("cOUS"):
            continue
        if actual.size and actual.shape == value.data.shape:
            found.append(_compare(name, dtypes.convert(value.data, value.dtype), actual, value.dtype, near))
    return found


def lines(found: list[Figures], verdict: Verdict, for_the_driver: bool, narrow: bool) -> list[str]:
    """A sentence on the output that is furthest off, and on request the driver's own figures for it.

    The reference of a `narrow` model rounds and quantises as the model does, so the words must say that.
    """
    worst = max(found, key=lambda each: math.inf if math.isnan(each.rms_error) else each.rms_error)
    subject = f"Output {worst.name}" + (f", the furthest off of {len(found)}," if len(found) > 1 else "")
    if not worst.max_diff:
        plain = "The outputs equal the reference exactly."
    elif not math.isfinite(worst.max_diff):
        plain = f"{subject} differs from the reference where one of them is infinite or NaN."
    else:
        plain = f"{subject} differs by at most {worst.max_diff:.2g}, on values up to {worst.largest:.3g}."
        if verdict is Verdict.OK:
            small = worst.max_diff <= _VISIBLE * worst.largest
            plain += (
                " Rounding explains that." if small else " That is much, but the model's dtypes allow it."
            )
    if any(each.partial for each in found):
        plain += " That leaves out elements that may be infinite or NaN, such as the unused rows of a cache."
    driver = f"In migraphx-driver's terms: RMS error {worst.rms_error:.6g}, max diff {worst.max_diff:.6g}"
    if verdict.faulty and worst.first_mismatch is not None:
        driver += f", first mismatch at {worst.first_mismatch} ({worst.expected:.9g} != {worst.actual:.9g})"
    if narrow:
        plain = f"The backend's own share, beyond those roundings: {plain[0].lower()}{plain[1:]}"
        driver += ". That too leaves out what the model's types lose"
    return [plain, f"{driver}."] if for_the_driver else [plain]


def _compare(name: str, reference: np.ndarray, result: np.ndarray, dtype: str, near: bool) -> Figures:
    """In a result that the judge found `near`, it has accepted every infinity and NaN."""
    expected, actual = (values.astype(np.float64).reshape(-1) for values in (reference, result))
    with np.errstate(all="ignore"):
        same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
        accepted = near & ~same & ~np.isfinite(expected - actual)
        same |= accepted
        error = np.where(same, 0, np.abs(expected - actual))
        scale = max(np.abs(side).max(initial=0, where=np.isfinite(side)) for side in (expected, actual))
        rms = math.sqrt(np.mean(np.square(error / (scale or 1))))
        if dtypes.is_float(dtype):
            differs = ~same & ~(np.isfinite(error) & (error <= dtypes.ulp(np.abs(expected), dtype)))
        else:
            differs = (reference != result).reshape(-1)
    found = Figures(name, rms, float(error.max()), float(scale), None, partial=bool(accepted.any()))
    if not differs.any():
        return found
    first = int(differs.argmax())
    return replace(found, first_mismatch=first, expected=expected[first], actual=actual[first])
