"""Changing one extent of a Program, and with it the extents and integers that must match it.

This module knows no operator. It proposes several ways to tie extents, and the reference says which is valid.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from . import roles
from .edits import AXIS_NUMBERS
from .fitting import bound_axes, fitted, with_extent
from .graph import Program
from .recipes import Recipe
from .tensor import Tensor

_MOST_TIES = 120
_MOST_TILED = 1 << 25  # elements
_NO_EXTENTS = AXIS_NUMBERS | {"alpha", "beta"}
_COUNTS = frozenset({"groups", "group", "num_groups", "num_heads"})


@dataclass(frozen=True)
class Number:
    """An integer argument of node `node`, or, if that is None, an element of the input named `key`."""

    node: int | None
    key: str
    item: int | None = None


@dataclass(frozen=True)
class FreeExtent:
    """A group of axes and integers that change together. One that is a multiple of `extent` stays so."""

    extent: int
    axes: tuple[tuple[str, int], ...]  # (input, axis)
    numbers: tuple[Number, ...] = ()


def resize(program: Program, variable: FreeExtent, extent: int, start: int = 0) -> Program:
    """`variable` at another extent. Literal values are cropped from `start` on, or tiled.

    A tie of several axes can make a tensor enormous. That one gets a Recipe, so the proposal costs no memory.
    """

    def follow(old: int) -> int:
        return old * extent // variable.extent if variable.extent else extent

    inputs = dict(program.inputs)
    for name in {name for name, _ in variable.axes}:
        tensor = inputs[name]
        size = math.prod(follow(n) if (name, at) in variable.axes else n for at, n in enumerate(tensor.shape))
        if size > max(_MOST_TILED, 4 * tensor.size) and not isinstance(tensor.data, Recipe):
            inputs[name] = replace(tensor, data=Recipe())
    for name, axis in variable.axes:
        old = inputs[name].shape[axis]
        inputs[name] = with_extent(inputs[name], axis, follow(old), start * old // max(variable.extent, 1))
    indices = roles.index_inputs(program)
    if 0 < extent < variable.extent and any(name not in indices for name, _ in variable.axes):
        inputs.update({name: _folded(inputs[name], variable.extent, extent, start) for name in indices})
    nodes = list(program.nodes)
    for number in variable.numbers:
        if number.node is None:
            values = inputs[number.key].values.copy()
            values.flat[number.item or 0] = follow(int(values.flat[number.item or 0]))
            inputs[number.key] = replace(inputs[number.key], data=values)
        else:
            node = nodes[number.node]
            arg = node.args[number.key]
            if number.item is None:
                arg = follow(arg)
            else:
                arg = (*arg[: number.item], follow(arg[number.item]), *arg[number.item + 1 :])
            nodes[number.node] = replace(node, args={**node.args, number.key: arg})
    return fitted(replace(program, inputs=inputs, nodes=tuple(nodes)))


def _folded(indices: Tensor, old: int, new: int, start: int) -> Tensor:
    """Indices into an axis of extent `old`, brought within `new`. Negative ones stay negative."""
    if isinstance(recipe := indices.data, Recipe):
        if not -old <= recipe.low <= recipe.high < old:
            return indices
        low, high = (min(max(bound, -new), new - 1) for bound in (recipe.low, recipe.high))
        return replace(indices, data=replace(recipe, low=low, high=high))
    values = indices.values
    if not values.size or values.min() < -old or values.max() >= old:
        return indices
    if values.min() >= -new and values.max() < new:
        return indices
    folded = (values % old - start) % new - new * (values < 0)
    return replace(indices, data=np.asarray(folded, values.dtype))


def free_axes(program: Program) -> list[tuple[str, int]]:
    """Every axis of every input, but for those of shapes, pads and the like, and those that follow others."""
    settings, bound = roles.setting_inputs(program), bound_axes(program)
    return [
        (name, axis)
        for name, tensor in program.inputs.items()
        if name not in settings
        for axis in range(len(tensor.shape))
        if (name, axis) not in bound
    ]


def _numbers(program: Program) -> Iterator[tuple[Number, int]]:
    for index, node in enumerate(program.nodes):
        for key, arg in node.args.items():
            items = enumerate(arg) if isinstance(arg, tuple) else [(None, arg)]
            if key not in _NO_EXTENTS:
                yield from ((Number(index, key, item), value) for item, value in items if type(value) is int)
    settings = roles.setting_inputs(program)
    listed = ((slot, name) for node in program.nodes for slot, name in roles.slots(node) if name in settings)
    for name in dict.fromkeys(name for slot, name in listed if slot not in _NO_EXTENTS):
        if program.inputs[name].dtype.startswith("int"):
            values = program.inputs[name].values.ravel().tolist()
            yield from ((Number(None, name, item), value) for item, value in enumerate(values))


def ties(program: Program, name: str, axis: int) -> Iterator[FreeExtent]:
    """The groups that this axis of this input may belong to, the likeliest first."""
    extent = program.inputs[name].shape[axis]
    seen = set()
    numbers = _number_ties(program, name, axis)
    for axes in _axis_ties(program, name, axis):
        for tied in numbers:
            variable = FreeExtent(extent, tuple(sorted(axes)), tied)
            if variable not in seen:
                seen.add(variable)
                yield variable
        if len(seen) >= _MOST_TIES:
            return


def _axis_ties(program: Program, name: str, axis: int) -> Iterator[Sequence[tuple[str, int]]]:
    shapes = {key: tensor.shape for key, tensor in program.inputs.items()}
    own, rank = (name, axis), len(shapes[name])
    extent = shapes[name][axis]
    everything = free_axes(program)
    equal = [(key, at) for key, at in everything if shapes[key][at] == extent]
    trailing = [(key, at) for key, at in equal if len(shapes[key]) - at == rank - axis]
    yield [(key, at) for key, at in trailing if shapes[key] == shapes[name]]
    if extent > 1:
        yield trailing
    yield [own]
    yield trailing
    yield [(key, at) for key, at in equal if at == axis]
    yield from _one_from_each(own, equal)
    yield equal
    if extent:
        yield from _one_from_each(own, [(key, at) for key, at in everything if shapes[key][at] % extent == 0])


def _one_from_each(own: tuple[str, int], axes: Sequence[tuple[str, int]]) -> Iterator[list[tuple[str, int]]]:
    """`own` with at most one axis of each other input, the fewest first."""
    groups = [list(group) for key, group in itertools.groupby(axes, lambda pair: pair[0]) if key != own[0]]
    for count in range(1, min(len(groups), 5) + 1):
        for chosen in itertools.combinations(groups, count):
            yield from ([own, *others] for others in itertools.product(*chosen))


def _number_ties(program: Program, name: str, axis: int) -> list[tuple[Number, ...]]:
    shape = program.inputs[name].shape
    extent = shape[axis]
    numbers = list(_numbers(program))
    equal = [number for number, value in numbers if value == extent]
    lengths = {(number.node, number.key): (number.item or 0) + 1 for number, _ in numbers}
    aligned = [
        number
        for number in equal
        if number.item is not None and lengths[number.node, number.key] - number.item == len(shape) - axis
    ]
    by_argument = [tuple(number for number in aligned if number.key == other.key) for other in aligned]
    counts = [number for number in equal if number.key in _COUNTS]
    choices = [(), tuple(counts), *by_argument, tuple(aligned)]
    if extent > 1:
        multiples = [number for number, value in numbers if value > extent and value % extent == 0]
        choices += [tuple(equal), *((number,) for number in (*equal[:3], *multiples[:2]))]
    return list(dict.fromkeys(choices))


def resized(program: Program, name: str, axis: int, extent: int) -> Iterator[Program]:
    """Proposals in which this axis of this input has this extent. Take the first that is valid."""
    return (resize(program, variable, extent) for variable in ties(program, name, axis))


def variables(program: Program, valid: Callable[[Program], bool], apart: bool = False) -> list[FreeExtent]:
    """The extents that can change independently: for each axis, the first tie that `valid` lets grow.

    With `apart`, prefer the tie of the fewest axes, so that operands of one shape may get different ones.
    """
    found: list[FreeExtent] = []
    for name, axis in free_axes(program):
        if not any((name, axis) in variable.axes for variable in found):
            extent = program.inputs[name].shape[axis]
            larger = 2 * extent + 1 if extent < 64 else extent + 1
            options = sorted(ties(program, name, axis), key=lambda tie: apart and len(tie.axes))
            growing = (tie for tie in options if valid(resize(program, tie, larger)))
            found.extend(itertools.islice(growing, 1))
    return found
