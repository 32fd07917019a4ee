"""Where a tensor is wrong, as a map and as a strip for each axis. Neither shows any of its values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from ..._diagnose.finding import Finding
from ..._judge import Mismatch
from ..._judge.outcome import StrayRows

_COLUMNS, _ROWS, _STRIP = 128, 64, 128  # cells, at most
_ONE_ROW = 32
_MOST_RUNS = 4
_RIGHT, _OPEN, _SOME, _ALL, _LOST = range(5)
STATES = {_OPEN: "open", _SOME: "some", _ALL: "all", _LOST: "lost"}  # as the page's style names them


@dataclass(frozen=True)
class Grid:
    """Coloured cells, ready to draw."""

    columns: int
    rows: int
    paths: Mapping[str, str]  # SVG, by state


@dataclass(frozen=True)
class Axis:
    """Where a tensor is off along one axis."""

    number: int
    extent: int
    off: str  # the indices at which something is off, such as "4–191"
    strip: Grid


@dataclass(frozen=True)
class Picture:
    """One figure on the page."""

    tensor: str  # its type and shape
    off: str  # how much of it
    grid: Grid | None
    reading: str  # how the grid lies in the tensor
    axes: tuple[Axis, ...]


_drawn: WeakKeyDictionary[Mismatch, Picture] = WeakKeyDictionary()  # the page is written after each finding


def pictures_of(finding: Finding) -> dict[str, Picture]:
    """A finding's pictures, by caption. The smallest case is often one element, so the first is drawn too."""
    if stray := finding.outcome.stray:
        return {"The giant case": _of_rows(stray)}
    first, smallest = finding.first_mismatch, finding.outcome.mismatch
    if first and smallest and first.bad.shape == smallest.bad.shape:
        first = None
    if first and smallest and smallest.bad.size == 1:
        smallest = None
    shown = {"The case first seen": first, "The smallest case" if finding.shrunk else "The case": smallest}
    for mismatch in filter(None, shown.values()):
        if mismatch not in _drawn:
            _drawn[mismatch] = picture(mismatch)
    return {caption: _drawn[mismatch] for caption, mismatch in shown.items() if mismatch}


def picture(mismatch: Mismatch) -> Picture:
    """Draw where a result is off."""
    bad, shape = mismatch.bad, mismatch.bad.shape
    states = np.where(bad, np.uint8(_ALL), np.uint8(_RIGHT))
    states[~bad & np.isinf(mismatch.allowance)] = _OPEN
    if mismatch.actual.dtype.kind in "fc":
        states[bad & ~np.isfinite(mismatch.actual)] = _LOST
    long = [number for number, extent in enumerate(shape) if extent > 1]
    plane, reading = _plane(states, long)
    grid = _grid(_pooled(_pooled(plane, 1, _COLUMNS), 0, _ROWS), plane.size - bad.size)
    if (merged := plane.size / (grid.rows * grid.columns)) > 1:
        reading += f" A cell holds about {math.ceil(merged):,} elements."
    axes = []
    for number in long:
        others = tuple(other for other in range(bad.ndim) if other != number)
        some = np.asarray(bad.any(others))
        line = np.where(bad.all(others), _ALL, np.where(some, _SOME, _RIGHT))[None]
        axes.append(Axis(number, shape[number], _indices(some), _grid(_pooled(line, 1, _STRIP))))
    off = f"{np.count_nonzero(bad):,} of {bad.size:,} off"
    return Picture(f"{mismatch.dtype}{list(shape)}", off, grid, reading.strip(), tuple(axes))


def _of_rows(stray: StrayRows) -> Picture:
    line = np.zeros((1, _STRIP), np.uint8)
    whole = stray.count == stray.last - stray.first + 1
    line[0, stray.first * _STRIP // stray.extent : stray.last * _STRIP // stray.extent + 1] = (
        _ALL if whole else _SOME
    )
    axis = Axis(stray.axis, stray.extent, _run(stray.first, stray.last), _grid(line))
    return Picture(f"{stray.extent * stray.size:,} elements", f"{stray.count:,} rows off", None, "", (axis,))


def _plane(states: np.ndarray, long: list[int]) -> tuple[np.ndarray, str]:
    """The tensor in rows and columns, and how to read them."""
    if len(long) > 1:
        # The squarest plane that keeps the order of memory: images lie side by side, not in one long column.
        def skew(split: int) -> float:
            return abs(math.log(math.prod(states.shape[split:]) ** 2 / states.size / 2))

        split = min(long[1:], key=skew)
        rows, columns = ([axis for axis in long if (axis < split) == down] for down in (True, False))
        reading = f"Down: {_axes(rows)}. Across: {_axes(columns)}."
        return states.reshape(-1, math.prod(states.shape[split:])), reading
    if states.size <= _ONE_ROW:
        return states.reshape(1, -1), f"Across: {_axes(long)}." if long else ""
    width = 1 << (2 * states.size).bit_length() // 2
    padded = np.pad(states.reshape(-1), (0, -states.size % width))
    return padded.reshape(-1, width), f"Axis {long[0]}, in rows of {width:,}."


def _axes(numbers: list[int]) -> str:
    return f"{'axes' if numbers[1:] else 'axis'} {', '.join(map(str, numbers))}"


def _pooled(states: np.ndarray, axis: int, most: int) -> np.ndarray:
    """Merged along an axis so that no wrong element is lost."""
    extent = states.shape[axis]
    if extent <= most:
        return states
    starts = np.arange(0, extent, math.ceil(extent / most))
    worst, best = (merge.reduceat(states, starts, axis) for merge in (np.maximum, np.minimum))
    return np.where((worst == _ALL) & (best < _ALL), _SOME, worst)


def _grid(cells: np.ndarray, padding: int = 0) -> Grid:
    rows, columns = cells.shape
    paths = dict.fromkeys(STATES.values(), "")
    for down, row in enumerate(cells.tolist()):
        across = 0
        for state, run in itertools.groupby(row):
            length = len(list(run))
            if state != _RIGHT:
                paths[STATES[state]] += f"M{across} {down}h{length}v1h-{length}z"
            across += length
    if padding and columns < _COLUMNS and rows < _ROWS:  # the end of a last row that is not full
        paths["none"] = f"M{columns - padding} {rows - 1}h{padding}v1h-{padding}z"
    return Grid(columns, rows, {state: path for state, path in paths.items() if path})


def _indices(off: np.ndarray) -> str:
    if off.all():
        return "all"
    places = np.flatnonzero(off)
    steps = np.diff(places)
    if len(places) > _MOST_RUNS and steps[0] > 1 and (steps == steps[0]).all():
        return f"{_run(places[0], places[-1])} in steps of {steps[0]:,}"
    starts, ends = places[np.r_[True, steps > 1]], places[np.r_[steps > 1, True]]
    if len(starts) > _MOST_RUNS:
        return f"{len(places):,} within {_run(places[0], places[-1])}"
    return "; ".join(map(_run, starts, ends))


def _run(first: int, last: int) -> str:
    return f"{first:,}" if first == last else f"{first:,}–{last:,}"
