"""How far apart two results are."""

from __future__ import annotations

import math

import numpy as np

from .._dialects.noise import finite_size
from .._program import dtypes

__all__ = ["distance", "finite_size", "sample"]

_SAMPLE = 1 << 14


def distance(left: np.ndarray, right: np.ndarray, dtype: str) -> np.ndarray:
    """|left − right|. Infinity is the number after the dtype's largest; NaN is far from all else."""
    if not dtypes.is_float(dtype):
        differ = np.asarray(left != right)
        if dtype == "string" or not differ.any():
            return differ.astype(np.float64)
        return np.where(differ, np.fmax(np.abs(left.astype(np.float64) - right.astype(np.float64)), 1), 0)
    if dtype.startswith("complex"):
        real = f"float{int(dtype[7:]) // 2}"
        largest = dtypes.float_format(real).largest
        # There is one complex infinity, whatever its parts.
        held = [np.maximum(np.abs(side.real), np.abs(side.imag)) <= largest for side in (left, right)]
        parts = [distance(part(left), part(right), real) for part in (np.real, np.imag)]
        return np.where(held[0] | held[1], np.hypot(*parts), 0)
    gap = np.asarray(left - right)
    np.abs(gap, out=gap)
    form = dtypes.float_format(dtype)
    if gap.size == 0 or (gap.max() < math.inf and max(left.max(), -left.min()) <= form.largest):
        return gap
    beyond = min(form.largest / (1 - form.roundoff), np.finfo(np.float64).max)
    if form.digits < 8:  # most such types have no infinity, and overflow to NaN
        left = np.where(np.isnan(right) & np.isnan(dtypes.widen(dtypes.convert(left, dtype))), np.nan, left)
    gap = np.abs(np.clip(left, -beyond, beyond) - np.clip(right, -beyond, beyond))
    return np.where(np.isnan(gap), np.where(np.isnan(left) & np.isnan(right), 0, math.inf), gap)


def sample(values: np.ndarray) -> np.ndarray:
    """Enough elements for a statistic, from the same places in all arrays of one size."""
    step = values.size // _SAMPLE + 1
    while math.gcd(step, values.size) > 1:  # or it would keep to a few columns
        step += 1
    return values.reshape(-1) if step == 1 else values.flat[::step]
