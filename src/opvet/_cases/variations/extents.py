"""Variations of shape. Each predicts a case's size before building it, so that the reference stays quick."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from ..._dialects import Tag, Trait, dialect, has_tag
from ..._dialects.contract import Outline
from ..._program import Program, edits, resize
from . import preconditions
from .outline import outline_of

MOST_ELEMENTS = 1 << 19  # of the inputs, and of the results
_MOST_PRODUCTS = 1 << 25
_LARGEST_MATRIX = 130  # factorisations take cubic time
_MOST_PIECES = 2100
_MOST_TIES = 24
_TILES = (4, 8, 8, 16, 16, 32, 32, 64, 128, 256)
_LIMITS = (2**10, 2**10, 2**11, 2**11, 2**12, 2**15, 2**16, 2**16)


def _load(program: Program, outline: Outline) -> float:
    """A case's size, as a share of the largest that a variation may make."""
    results = sum(map(math.prod, outline.shapes.values()))
    traits = dialect(program.dialect).traits
    multiplies = any(Trait.MATRIX in traits(node) for node in program.nodes)
    products = results * outline.terms if multiplies else 0
    return max(1, program.elements, results, products * MOST_ELEMENTS / _MOST_PRODUCTS) / MOST_ELEMENTS


@dataclass(frozen=True)
class Growth:
    """The axes that must grow together with one axis, and how fast the case's size then grows."""

    variable: resize.FreeExtent
    extent: int  # that was tried
    load: float  # at that extent
    power: float  # of the extent, to which the load is proportional

    def fits(self, extent: int) -> bool:
        return bool(self.load * max(extent / self.extent, 1) ** self.power <= 1)


def _at(program: Program, variable: resize.FreeExtent, extent: int) -> Program:
    resized = resize.resize(program, variable, extent)
    return preconditions.conditioned(resized, extent) if has_tag(program, Tag.CONDITIONED) else resized


_GROWTHS: WeakKeyDictionary[Program, dict[tuple[str, int], Growth | None]] = WeakKeyDictionary()
_SLIMMED: WeakKeyDictionary[Program, dict[tuple[str, int], Program]] = WeakKeyDictionary()


def growth(program: Program, name: str, axis: int) -> Growth | None:
    """How this axis of this input can grow, if it can."""
    known = _GROWTHS.setdefault(program, {})
    if (name, axis) not in known:
        known[name, axis] = _find_growth(program, name, axis)
    return known[name, axis]


def _find_growth(program: Program, name: str, axis: int) -> Growth | None:
    extent = program.inputs[name].shape[axis]
    before = outline_of(program)
    if before is None or not extent or _load(program, before) > 1:
        return None
    ordered = preconditions.ordered_inputs(program)
    larger = 2 * extent + 1
    for _, variable in zip(range(_MOST_TIES), resize.ties(program, name, axis), strict=False):
        if not ordered.isdisjoint(key for key, _ in variable.axes):
            continue
        grown = _at(program, variable, larger)
        after = outline_of(grown) if grown.elements <= 4 * MOST_ELEMENTS else None
        if after is not None:
            # Each size on its own: one that is still small may be the one that grows fastest.
            ratios = [grown.inputs[key].size / max(program.inputs[key].size, 1) for key in program.inputs]
            ratios += [_load(grown, after) / _load(program, before)]
            ratios += [
                math.prod(new) / max(math.prod(old), 1)
                for old, new in zip(before.shapes.values(), after.shapes.values(), strict=False)
            ]
            return Growth(
                variable, larger, _load(grown, after), max(math.log(max(ratios), larger / extent), 1)
            )
    return None


def axes(program: Program) -> list[tuple[str, int]]:
    """The axes whose extent a variation may change."""
    if preconditions.is_rigid(program) or program.earlier or not all(t.size for t in program.inputs.values()):
        return []
    return resize.free_axes(program)


def slimmed(program: Program, name: str, axis: int) -> Program:
    """The case with all extents that are not tied to this axis reduced to 2 or 3, where that is valid."""
    known = _SLIMMED.setdefault(program, {})
    if (name, axis) not in known:
        slim = program
        for place, (key, at) in enumerate(axes(program)):
            found = growth(slim, key, at) if slim.inputs[key].shape[at] > 3 else None
            if found and (name, axis) not in found.variable.axes:
                smaller = _at(slim, found.variable, 2 + place % 2)
                slim = smaller if outline_of(smaller) else slim
        known[name, axis] = replace(slim)  # a copy, since a weak key must not be held by its own value
    return known[name, axis]


def with_extent(program: Program, name: str, axis: int, extent: int, rng: random.Random) -> Program | None:
    """This axis at this extent, with the others made smaller if the case would be too large."""
    found = growth(program, name, axis)
    if found and not found.fits(4 * extent):
        program = slimmed(program, name, axis)
        found = growth(program, name, axis)
    if found is None or not found.fits(extent) or (extent > _MOST_PIECES and has_tag(program, Tag.SPLITS)):
        return None
    if has_tag(program, Tag.CONDITIONED) and extent > _LARGEST_MATRIX:
        matrix_axes = (at >= len(program.inputs[key].shape) - 2 for key, at in found.variable.axes)
        if any(matrix_axes):
            return None
    return _at(preconditions.refilled(program, rng), found.variable, extent)


def with_any_extent(program: Program, extent: int, rng: random.Random) -> Program | None:
    """A random axis at this extent."""
    choices = axes(program)
    for name, axis in rng.sample(choices, min(len(choices), 3)):
        if (resized := with_extent(program, name, axis, extent, rng)) is not None:
            return resized
    return None


def product_past_a_limit(program: Program, rng: random.Random) -> Program | None:
    """Two extents that are each modest, and whose product is not."""
    limit = rng.choice(_LIMITS)
    first = math.isqrt(limit) + rng.choice((-3, 1, 5))
    half = with_any_extent(program, first, rng)
    if half is None:
        return None
    others = [(name, axis) for name, axis in axes(half) if half.inputs[name].shape[axis] != first]
    return with_extent(half, *rng.choice(others), limit // first + 1, rng) if others else None


def with_a_remainder(program: Program, rng: random.Random) -> Program | None:
    """One extent near a multiple of a tile or vector."""
    return with_any_extent(program, rng.choice(_TILES) * rng.choice((1, 1, 1, 3)) + rng.randint(-1, 3), rng)


def emptied(program: Program, rng: random.Random) -> Program | None:
    return with_any_extent(program, 0, rng)


def of_higher_rank(program: Program, rng: random.Random) -> Program | None:
    """With more leading axes: many kernels handle four, and fold or forget the rest."""
    if not axes(program) or preconditions.ordered_inputs(program) or has_tag(program, Tag.CONDITIONED):
        return None
    higher = preconditions.refilled(program, rng)
    for _ in range(max(rng.choice((4, 5, 5, 6, 7)) - edits.highest_rank(program), 1)):
        deeper = next(filter(outline_of, edits.with_axis(higher, 0)), None)
        if deeper is None:
            break
        name = max(deeper.inputs, key=lambda key: len(deeper.inputs[key].shape))
        found = growth(deeper, name, 0)
        higher = _at(deeper, found.variable, 2) if found and found.fits(64) else deeper
    return higher if edits.highest_rank(higher) > edits.highest_rank(program) else None
