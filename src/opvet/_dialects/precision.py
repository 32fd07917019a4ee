"""What a backend says of its arithmetic. It gets no room that it does not ask for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from .._program import dtypes
from .contract import Trait


@dataclass(frozen=True)
class Precision:
    # The narrower types that it computes in, by declared dtype.
    everywhere: Mapping[str, str] = field(default_factory=dict)  # any value may be held in it
    matrix: Mapping[str, str] = field(default_factory=dict)  # only on matrix units, as TF32 is
    flushes_subnormals: bool = False
    adds_in_place: bool = False  # a scatter rounds after each term, as atomic additions do
    rounds_partial_sums: bool = False  # of a half-precision product, to the half type
    coarse_trigonometry: bool = False  # as shading languages allow

    def of(self, dtype: str, traits: Trait) -> str:
        if Trait.MATRIX in traits and dtype in self.matrix:
            return self.matrix[dtype]
        return self.everywhere.get(dtype, dtype)


def is_quantised(dtype: str) -> bool:
    """Whether a float type has so few digits that a cast to it is a step, which no kernel may skip."""
    return dtypes.float_format(dtype).digits < 8


def is_half(dtype: str) -> bool:
    """Whether a float type is too coarse to compute in, so that kernels only store it."""
    return dtypes.float_format(dtype).digits <= 16
