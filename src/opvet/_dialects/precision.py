"""What a backend says of its arithmetic. It gets no room that it does not ask for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._program import dtypes
from .contract import Trait

HALVES = ("float16", "bfloat16")
_RELU6 = 6.0


@dataclass(frozen=True)
class Precision:
    # The narrower types that it computes in, by declared dtype.
    everywhere: Mapping[str, str] = field(default_factory=dict)  # any value may be held in it
    matrix: Mapping[str, str] = field(default_factory=dict)  # only on matrix units, as TF32 is
    flushes_subnormals: bool = False  # some of its kernels may
    flushed: tuple[str, ...] = ()  # the dtypes whose subnormals a probe has seen all its arithmetic flush
    adds_in_place: bool = False  # a scatter rounds after each term, as atomic additions do
    rounds_partial_sums: bool = False  # of a half-precision product, to the half type
    sums_in_half: bool = False  # a running sum of halves is itself a half, which is imprecise but not wrong
    coarse_trigonometry: bool = False  # as shading languages allow

    def of(self, dtype: str, traits: Trait) -> str:
        if Trait.MATRIX in traits and dtype in self.matrix:
            return self.matrix[dtype]
        return self.everywhere.get(dtype, dtype)


@dataclass(frozen=True, eq=False)
class Grid:
    """The numbers that a quantiser can give. They are counted in steps of `scale` from the real 0."""

    dtype: str
    scale: Any
    zero: Any  # the zero point
    low: Any
    high: Any

    @staticmethod
    def of(dtype: str, scale: Any = 1.0, zero: Any = 0) -> Grid:
        """The grid that uses the whole range of a type."""
        if dtypes.is_float(dtype):
            largest = dtypes.float_format(dtype).largest
            return Grid(dtype, scale, zero, -largest, largest)
        low, high = dtypes.integer_range(dtype)
        zero = np.asarray(zero, np.float64)
        return Grid(dtype, scale, zero, low - zero, high - zero)

    def nearest(self, steps: np.ndarray) -> np.ndarray:
        inside = np.clip(np.nan_to_num(steps), self.low, self.high)
        return np.asarray(
            dtypes.widen(dtypes.convert(inside, self.dtype))
            if dtypes.is_float(self.dtype)
            else np.rint(inside)
        )

    @property
    def activation(self) -> tuple[float, float] | None:
        """The real bounds of the ReLU or ReLU6 that it may stand for. Tools drop those before a quantiser."""
        if np.size(self.scale) != 1 or np.any(self.low):
            return None
        return 0.0, _RELU6 if np.allclose(self.high * self.scale, _RELU6, rtol=1e-3) else np.inf


def is_quantised(dtype: str) -> bool:
    """Whether a float type has so few digits that a cast to it is a step, which no kernel may skip."""
    return dtypes.float_format(dtype).digits < 8


def is_half(dtype: str) -> bool:
    """Whether a float type is too coarse to compute in, so that kernels only store it."""
    return dtypes.float_format(dtype).digits <= 16
