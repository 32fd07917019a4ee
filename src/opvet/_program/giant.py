"""Giant Programs: some inputs repeat a small tile along one axis, and are never built on the host."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .graph import Program
from .tensor import Repeat, Tensor

PERIOD = 61
"""A prime, so that an index that wraps round at a power of two lands on another row of the tile."""


def is_giant(program: Program) -> bool:
    return any(tensor.repeat for tensor in program.inputs.values())


def repeating(tile: Program, extent: int) -> Program | None:
    """Make a giant Program, by repeating `tile` to this extent along its axes of extent PERIOD.

    None unless some input has such an axis, none has two, and those inputs are dense.
    """
    inputs = dict(tile.inputs)
    for name, tensor in tile.inputs.items():
        layout = tensor.layout
        if PERIOD in tensor.shape:
            if tensor.shape.count(PERIOD) > 1 or layout.gaps or layout.broadcast or layout.offset:
                return None
            inputs[name] = replace(tensor, repeat=Repeat(tensor.shape.index(PERIOD), PERIOD))
    giant = replace(tile, inputs=inputs)
    return with_extent(giant, extent) if is_giant(giant) and not tile.earlier else None


def with_extent(giant: Program, extent: int) -> Program:
    """The same giant Program with another number of rows."""
    inputs = {
        name: replace(tensor, shape=tensor.repeat.shape(tensor.shape, extent)) if tensor.repeat else tensor
        for name, tensor in giant.inputs.items()
    }
    return replace(giant, inputs=inputs)


def extent_of(giant: Program) -> int:
    """How many rows it has along the axis that repeats."""
    return next(tensor.shape[tensor.repeat.axis] for tensor in giant.inputs.values() if tensor.repeat)


def period_of(giant: Program) -> int:
    return next(tensor.repeat.period for tensor in giant.inputs.values() if tensor.repeat)


def tile_of(giant: Program) -> Program:
    """One period, as an ordinary Program."""
    return replace(giant, inputs={name: tensor.tile for name, tensor in giant.inputs.items()})


def unrolled(giant: Program, extent: int) -> Program:
    """The first few periods, as an ordinary Program."""
    return replace(giant, inputs={name: _unrolled(tensor, extent) for name, tensor in giant.inputs.items()})


def _unrolled(tensor: Tensor, extent: int) -> Tensor:
    if tensor.repeat is None:
        return tensor
    values = tensor.tile.values.take(np.arange(extent) % tensor.repeat.period, tensor.repeat.axis)
    return replace(tensor, shape=values.shape, data=values, repeat=None)
