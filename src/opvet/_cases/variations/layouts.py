"""The ways in which an operand can lie in memory."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from ..._dialects import Tag, has_tag
from ..._program import Layout, Program, Tensor, edits
from . import preconditions

CONTIGUOUS = "contiguous"
_ALSO_OFFSET = 0.25  # of the views in another order, as a part of a larger tensor is
_WHOLLY_BROADCAST = 0.25  # of the broadcast gradients, as that of a sum is
_HEADS_INSIDE = (0, 2, 1, 3)  # as attention gets its operands from a projection


def possible(shape: tuple[int, ...]) -> Mapping[str, float]:
    """The kinds of layout that make a difference at this shape, each with a chance for the design."""
    return _possible(tuple(extent > 1 for extent in shape))


@cache
def _possible(long: tuple[bool, ...]) -> dict[str, float]:
    chances = {
        CONTIGUOUS: 1,
        "transposed": 1.5 * (len(long) > 1 and long[-1] and long[-2]),
        "channels-last": 1.5 * (len(long) in (4, 5) and long[1] and any(long[2:])),
        "permuted": 0.4 * (len(long) > 2 and sum(long) > 1),
        "stepped": 0.8 * any(long),
        "sliced": 0.5 * (sum(long) > 1),
        "offset": 0.6,
        "broadcast": 0.5 * any(long),
    }
    return {kind: float(chance) for kind, chance in chances.items() if chance}


def laid_out(name: str | None, kind: str, program: Program, rng: random.Random) -> Program | None:
    """Give an input a layout of this kind. No name means the last input: an `out=`, or a gradient."""
    is_result, name = name is None, name or list(program.inputs)[-1]
    tensor = program.inputs.get(name)
    if tensor is None or kind not in possible(tensor.shape) or has_tag(program, Tag.ADDRESSES_STORAGE):
        return None
    if kind == "broadcast" and (
        name not in preconditions.free_inputs(program) or preconditions.written_inputs(program)
    ):
        return None
    layout = layout_of(kind, tensor.shape, rng)
    if is_result and layout.broadcast and rng.random() < _WHOLLY_BROADCAST:
        layout = Layout(broadcast=tuple(axis for axis, extent in enumerate(tensor.shape) if extent > 1))
    if layout.order and rng.random() < _ALSO_OFFSET:
        layout = replace(layout, offset=layout_of("offset", tensor.shape, rng).offset)
    if has_tag(program, Tag.LIE_ALIKE):
        alike = [key for key, other in program.inputs.items() if other.shape == tensor.shape]
        return None if layout.gaps else edits.with_fields(program, alike, layout=layout)
    return edits.with_fields(program, [name], layout=layout)


def any_layout(tensor: Tensor, rng: random.Random, overlapping: bool) -> Layout:
    """A layout that is not contiguous. Only an `overlapping` one may hold an element in several places."""
    chances = {
        kind: chance
        for kind, chance in possible(tensor.shape).items()
        if kind != CONTIGUOUS and (overlapping or kind != "broadcast")
    }
    return layout_of(rng.choices(list(chances), list(chances.values()))[0], tensor.shape, rng)


def layout_of(kind: str, shape: tuple[int, ...], rng: random.Random) -> Layout:
    """A random layout of a kind that is `possible`."""
    rank, long = len(shape), [axis for axis, extent in enumerate(shape) if extent > 1]
    if kind == "transposed":
        return Layout.transposed(rank)
    if kind == "channels-last":
        return Layout.channels_last(rank)
    if kind == "permuted":
        if rank == len(_HEADS_INSIDE) and rng.random() < 0.7 and {1, 2} <= set(long):
            return Layout(_HEADS_INSIDE)
        order = rng.sample(range(rank), rank)
        in_order = [axis for axis in order if axis in long] == long
        return Layout(tuple(order[::-1] if in_order else order))
    if kind == "stepped":
        return Layout(gaps=(0,) * (rank - 1) + (1,))
    if kind == "sliced":
        outer = rng.choice(long[:-1])
        return Layout(gaps=tuple(3 * (axis == outer) for axis in range(rank)), offset=rng.choice((0, 2)))
    if kind == "offset":
        return Layout(offset=rng.choice((1, 3, 5)))
    return Layout(broadcast=(rng.choice(long),)) if kind == "broadcast" else Layout()
