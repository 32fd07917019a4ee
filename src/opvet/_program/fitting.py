"""Keeping a call valid after an edit, where its operator says which arguments follow from the others."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from . import dtypes, roles
from .graph import Program
from .operators import operator_of
from .recipes import Recipe
from .tensor import Tensor


def with_extent(tensor: Tensor, axis: int, extent: int, start: int = 0) -> Tensor:
    """The tensor with another extent on one axis. Literal values are cropped from `start` on, or tiled."""
    shape = (*tensor.shape[:axis], extent, *tensor.shape[axis + 1 :])
    if isinstance(tensor.data, Recipe):
        return replace(tensor, shape=shape)
    old = tensor.shape[axis]
    if not old:
        return replace(tensor, shape=shape, data=Recipe())
    return replace(tensor, shape=shape, data=tensor.values.take((start + np.arange(extent)) % old, axis))


def _following(program: Program) -> tuple[Mapping[str, Any], dict[str, str]]:
    """What follows from the other arguments of a lone call, and the input behind each operand."""
    if len(program.nodes) != 1 or not (follows := operator_of(node := program.nodes[0]).follows):
        return {}, {}
    names = dict(roles.slots(node))
    try:
        return follows({**node.args, **{slot: program.inputs[name] for slot, name in names.items()}}), names
    except (LookupError, ValueError, TypeError, AttributeError, ZeroDivisionError):  # no valid call
        return {}, {}


def bound_axes(program: Program) -> set[tuple[str, int]]:
    """The axes of inputs whose extents follow from other arguments."""
    wanted, names = _following(program)
    return {
        (name, axis)
        for slot, name in names.items()
        if isinstance(shape := wanted.get(slot), tuple)
        for axis in range(len(program.inputs[name].shape))
        if shape[axis : axis + 1] != (None,)
    }


def fitted(program: Program) -> Program:
    """A lone call with the attributes, shapes and lengths that follow from its other arguments."""
    wanted, names = _following(program)
    if not wanted:
        return program
    inputs, args = dict(program.inputs), dict(program.nodes[0].args)
    for key, value in wanted.items():
        if key in names:
            inputs[names[key]] = _fitted(inputs[names[key]], value)
        elif isinstance(value, int):
            args[key] = value
    return replace(program, inputs=inputs, nodes=(replace(program.nodes[0], args=args),))


def _fitted(tensor: Tensor, wanted: np.ndarray | tuple[int | None, ...]) -> Tensor:
    if isinstance(wanted, np.ndarray):
        return replace(tensor, shape=wanted.shape, data=dtypes.convert(wanted, tensor.dtype))
    if len(wanted) != len(tensor.shape):
        if len(tensor.shape) != 1 or None in wanted:
            return tensor
        wanted = (math.prod(extent or 0 for extent in wanted),)  # it is stored flat
    for axis, extent in enumerate(wanted):
        if extent is not None and 0 <= extent != tensor.shape[axis]:
            tensor = with_extent(tensor, axis, extent)
    return tensor
