"""Make a giant case: a small call (the tile), repeated along one axis until a 32-bit index overflows."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from .._dialects import Tag, Trait, has_tag
from .._errors import InvalidProgram, NoReference
from .._judge.giant import Tiling
from .._program import Layout, Program, Recipe, dtypes, edits, giant, resize, roles
from .variations import extents, main_input, outline, preconditions

_MOST_TERMS = 4096


@dataclass(frozen=True)
class Limit:
    """A size at which a 32-bit index or offset overflows."""

    count: int
    unit: str  # "elements" or "bytes"

    def __str__(self) -> str:
        return f"past 2^{self.count.bit_length() - 1} {self.unit}"


@dataclass(frozen=True)
class GiantAim:
    """What a giant case should be like. If the call does not allow an axis or a width, another is taken."""

    limit: Limit
    width: int  # of a row
    axis: str  # the one that repeats: "leading", "middle" or "last"
    backward: bool
    channels_last: bool
    every_tensor: bool  # whether all large tensors pass the limit, and not only the largest

    def __str__(self) -> str:
        flags = {"backward": self.backward, "channels-last": self.channels_last}
        return ", ".join((str(self.limit), f"{self.axis} axis", *(name for name, on in flags.items() if on)))


def enlarged(small: Program, aim: GiantAim, rng: random.Random) -> Program | None:
    """A giant case of this call. None if its rows depend on one another along every axis."""
    tiles = (_differentiated(tile, rng) if aim.backward else tile for tile in _tiles(small, aim, rng))
    return next(filter(None, (_repeated_past(tile, aim) for tile in tiles)), None)


def _tiles(small: Program, aim: GiantAim, rng: random.Random) -> Iterator[Program]:
    """Candidate tiles. An axis of the main operand has `giant.PERIOD` rows, and another is the width."""
    name = main_input(small)
    if name is None or has_tag(small, Tag.CONDITIONED) or not extents.axes(small):
        return
    rank = len(small.inputs[name].shape)
    small = edits.with_fields(small, small.inputs, layout=Layout())
    axes, width = list(range(rank)), aim.width
    axes = {"leading": axes, "middle": [*axes[1:], *axes[:1]], "last": axes[::-1]}[aim.axis]
    for axis in axes[:3]:
        tile = _grown(small, name, axis, giant.PERIOD)
        if tile is None:
            continue
        across = [other for other in reversed(range(rank)) if other != axis]
        if aim.axis != "leading" and rng.random() < 0.3:
            rng.shuffle(across)
        for slim in (False, True):
            start = _grown(extents.slimmed(small, name, axis), name, axis, giant.PERIOD) if slim else tile
            tries = product((width, width // 8 or 1) if slim else (width,), across[:2])
            wider = (_grown(start, name, other, extent) for extent, other in tries) if start else ()
            if wide := next(filter(None, wider), None):
                tile = wide
                break
        if aim.channels_last and rank > 3:
            tile = edits.with_fields(tile, [name], layout=Layout.channels_last(rank))
        yield _with_distinct_rows(tile, rng)
        # An index may be shorter than what it indexes, but must be as long if the rows are to be alike.
        beside = {
            key: resize.with_extent(tensor, axis, giant.PERIOD)
            for key, tensor in tile.inputs.items()
            if len(tensor.shape) == rank and giant.PERIOD not in tensor.shape
        }
        if beside and roles.index_inputs(tile):
            yield _with_distinct_rows(edits.with_inputs(tile, beside), rng)


def _grown(program: Program, name: str, axis: int, extent: int) -> Program | None:
    found = extents.growth(program, name, axis)
    if found is None or not found.fits(extent):
        return None
    grown = resize.resize(program, found.variable, extent)
    return grown if outline.outline_of(grown) else None


def _with_distinct_rows(tile: Program, rng: random.Random) -> Program:
    """Use normal values. Equal rows would hide a misplaced one, and NaNs an unwritten one."""
    if preconditions.all_have(tile, Trait.SUMS):
        return tile
    plain = {
        name: edits.with_values(tensor, Recipe("normal", rng.getrandbits(24)))
        for name in preconditions.free_inputs(tile)
        if getattr((tensor := tile.inputs[name]).data, "kind", "") == "assorted"
    }
    return edits.with_inputs(tile, plain)


def _differentiated(tile: Program, rng: random.Random) -> Program | None:
    """The tile's backward pass, for the repeated operands only: their gradients repeat too."""
    from .variations.aten_forms import gradients

    return gradients(
        tile, rng, [name for name, tensor in tile.inputs.items() if giant.PERIOD in tensor.shape]
    )


def _repeated_past(tile: Program | None, aim: GiantAim) -> Program | None:
    """Repeat the tile until its largest tensor, or every large one, is past the limit."""
    limit = aim.limit
    program = tile and giant.repeating(tile, giant.PERIOD)
    if program is None:
        return None
    try:
        tiling = Tiling.of(program)
    except (InvalidProgram, NoReference):
        return None
    if (
        len(program.nodes) == 1
        and preconditions.all_have(program, Trait.MATRIX)
        and tiling.expected.terms > _MOST_TERMS
    ):
        return None
    rows = [
        (tensor.size // giant.PERIOD, tensor.dtype) for tensor in program.inputs.values() if tensor.repeat
    ]
    sizes = [
        size * (dtypes.numpy_dtype(dtype).itemsize if limit.unit == "bytes" else 1)
        for size, dtype in (*rows, *tiling.row_sizes())
    ]
    row = min(size for size in sizes if 4 * size >= max(sizes)) if aim.every_tensor else max(sizes)
    return giant.with_extent(program, limit.count // row * 129 // 128 + giant.PERIOD)
