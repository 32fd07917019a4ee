"""Estimating the size of a case's results from two scaled-down copies, since the real ones may not fit."""

from __future__ import annotations

import math
from dataclasses import replace

from .._dialects import try_evaluate
from .._program import Program, Recipe, Tensor

_LONG = 2048
_MINIATURE_BITS = 8  # of the longest extent


def foreseen(program: Program) -> int:
    """About how many elements the largest result has. 0 if no extent is long, or if that cannot be told."""
    longest = max((extent for tensor in program.inputs.values() for extent in tensor.shape), default=0)
    if longest <= _LONG:
        return 0
    halvings = longest.bit_length() - _MINIATURE_BITS
    larger = try_evaluate(_miniature(program, halvings))
    smaller = larger and try_evaluate(_miniature(program, halvings + 1))
    if not (larger and smaller):
        return 0
    pairs = ((value.data.size, smaller.values[name].data.size) for name, value in larger.values.items())
    sizes = (
        more << halvings * max(round(math.log2(more / less)), 0) for more, less in pairs if more and less
    )
    return max(sizes, default=0)


def _miniature(program: Program, halvings: int) -> Program:
    def reduced(tensor: Tensor) -> Tensor:
        shape = tuple(max(extent >> halvings, 2) if extent > _LONG else extent for extent in tensor.shape)
        return tensor if shape == tensor.shape else replace(tensor, shape=shape, data=Recipe(), repeat=None)

    return replace(program, inputs={name: reduced(each) for name, each in program.inputs.items()}, earlier=())
