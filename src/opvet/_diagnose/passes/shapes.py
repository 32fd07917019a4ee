"""Shrinking passes that reduce extents and remove axes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import numpy as np

from ..._program import Program, Recipe, dtypes, edits
from ..._program.fitting import fitted, with_extent
from ..._program.resize import FreeExtent, free_axes, resize, ties
from ..search import Search

_TIES_TRIED = 3


def _literal(program: Program) -> Program:
    """Replace recipes by their values. At another shape a recipe would not give the failing values."""
    built = {
        name: replace(tensor, data=tensor.values)
        for name, tensor in program.inputs.items()
        if isinstance(tensor.data, Recipe) and tensor.data.kind != "full"
    }
    return edits.with_inputs(program, built)


def _wrong_place(search: Search) -> list[tuple[int, int]]:
    """The extent and the index, on each axis, of the element that is furthest off."""
    mismatch = search.outcome.mismatch
    if mismatch is None or not mismatch.bad.any():
        return []
    errors = np.where(mismatch.bad, 1.0, -1.0)
    if mismatch.expected.dtype.kind in "fc":
        with np.errstate(all="ignore"):
            errors[mismatch.bad] = np.nan_to_num(abs(mismatch.actual - mismatch.expected), nan=np.inf)[
                mismatch.bad
            ]
    place = np.unravel_index(errors.argmax(), errors.shape)
    return [(extent, int(index)) for extent, index in zip(errors.shape, place, strict=True)]


def _places(search: Search, name: str, axis: int) -> list[int]:
    """Where along an input's axis the values that matter may lie, the likeliest first."""
    tensor = search.best.inputs[name]
    extent, wrong = tensor.shape[axis], _wrong_place(search)
    from_end = axis - len(tensor.shape)
    places = []
    if -from_end <= len(wrong):
        places.append(wrong[from_end][1] * extent // wrong[from_end][0])
    places += [index for length, index in wrong if length == extent][:1]
    if tensor.dtype != "string" and tensor.size:
        sizes = np.nan_to_num(abs(dtypes.widen(tensor.values)).astype(np.float64), nan=np.inf)
        places.append(int(np.unravel_index(sizes.argmax(), sizes.shape)[axis]))
    return places


def all_extents_to_one(search: Search) -> None:
    """Set every extent to 1 at once. That is enough for most faults that no extent triggers."""
    program = _literal(search.best)
    inputs = dict(program.inputs)
    wrong = _wrong_place(search)
    for name, axis in free_axes(program):
        shape = program.inputs[name].shape
        place = wrong[axis - len(shape)] if len(shape) - axis <= len(wrong) else (0, 0)
        if shape[axis] > 1:
            inputs[name] = with_extent(inputs[name], axis, 1, place[1] if place[0] == shape[axis] else 0)
    search.attempt(fitted(replace(program, inputs=inputs)))


def _each_variable(
    search: Search, shrink: Callable[[Search, FreeExtent, Callable[[int], bool]], None]
) -> None:
    """Let `shrink` work on each axis, the longest first, under the ties that the reference accepts."""
    done: set[tuple[str, int]] = set()
    for name, axis in sorted(free_axes(search.best), key=lambda at: -search.best.inputs[at[0]].shape[at[1]]):
        before = search.best
        extent = before.inputs[name].shape[axis]
        if extent < 2 or (name, axis) in done:
            continue
        base, places = _literal(before), _places(search, name, axis)
        tried = 0
        for variable in ties(base, name, axis):
            probes = dict.fromkeys((1, min(extent // 2, 32), extent - 1))
            if not any(search.valid(resize(base, variable, probe)) for probe in probes):
                continue
            shrink(search, variable, _reacher(search, base, variable, places))
            tried += 1
            if search.best is not before or tried == (1 if search.cached.slow else _TIES_TRIED):
                done.update(variable.axes if search.best is not before or search.cached.slow else ())
                break


def _reacher(search: Search, base: Program, variable: FreeExtent, places: list[int]) -> Callable[[int], bool]:
    def reaches(extent: int) -> bool:
        room = variable.extent - extent
        starts = [min(max(place - extent // 2, 0), room) for place in places]
        starts = list(dict.fromkeys([*starts[:1], 0, *starts[1:], room]))[: 2 if search.cached.slow else None]
        first = resize(base, variable, extent, starts[0])
        if search.attempt(first):
            return True
        others = (resize(base, variable, extent, start) for start in starts[1:])
        return search.valid(first) and search.attempt_any(others)

    return reaches


def crop_extents(search: Search) -> None:
    """Try each extent at 1 and at 2."""

    def shrink(_: Search, variable: FreeExtent, reaches: Callable[[int], bool]) -> None:
        any(reaches(extent) for extent in (1, 2) if extent < variable.extent)

    _each_variable(search, shrink)


def bisect_extents(search: Search) -> None:
    """Lower each extent to the least that fails, whether the trigger is a threshold or a remainder."""
    _each_variable(search, _bisect)


def _bisect(search: Search, variable: FreeExtent, reaches: Callable[[int], bool]) -> None:
    least = variable.extent

    def lowers(extent: int) -> bool:
        nonlocal least
        if not (0 < extent < least and reaches(extent)):
            return False
        least = extent
        return True

    powers = [1 << power for power in range(least.bit_length())]
    if any(map(lowers, (1, 2, 3, 4))):
        return
    search.descend([power + 1 for power in powers if 4 <= power < least - 1], lowers)
    residues = sorted({least % power + extra for power in powers[2:9] for extra in (0, power)})
    any(map(lowers, residues[: 4 if search.cached.slow else None]))
    floor = max(power for power in powers if power < least)
    if lowers(least - 1):
        (search.descend if least - floor <= 64 else search.bisect)(range(floor, least), lowers)


def drop_axes(search: Search) -> None:
    """Remove axes of extent 1, but keep one axis: kernels treat a scalar in other ways."""
    while proposals := edits.without_unit_axis(_literal(search.best)):
        if not search.attempt_any(chain.from_iterable(proposals)):
            return
