"""Choosing among the results that a specification allows.

If the backend's result is visible as `actual`, a function makes the same choice where that is allowed. If
`actual` is None, a Picker chooses. Every function returns an allowed result, whatever `actual` holds.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


class Picker:
    """Makes the choices for one run of the reference: option number `turn` everywhere, or random ones."""

    def __init__(self, turn: int | None = 0, seed: int = 0) -> None:
        self.options: float = 1  # the most that any element had
        self.picks = 0
        self.tolerated = False  # a pick was one that proves nothing right, though it is no fault
        self.leaned = False
        self.seed = seed
        self._turn = turn
        self._alike = seed % 2 == 1  # a kernel mostly decides all of its elements in the same way
        self._random = np.random.default_rng(seed)

    def among(self, counts: np.ndarray) -> np.ndarray:
        """Pick an option for each element: a number below its count."""
        self.options = max(self.options, int(counts.max(initial=1)))
        self.picks += bool((counts > 1).any())
        turn: Any = self._turn
        if turn is None:
            turn = self._random.integers(1 << 30, size=None if self._alike else counts.shape)
        return np.asarray(turn % np.maximum(counts, 1))

    def random(self) -> np.random.Generator:
        """A generator, for a choice that has too many options to try them all."""
        self.options = math.inf
        self.picks += 1
        return self._random

    def lean(self) -> int:
        """Pick −1 or 1, for a choice that may also lie anywhere between two extremes."""
        self.options = max(self.options, 2)
        self.leaned = self.tolerated = True
        return -1 if self.seed % 2 else 1

    def ranks(self, shape: tuple[int, ...]) -> np.ndarray:
        """Keys that put each row in another order: backward at first, then at random."""
        keys = self.random().random(shape)
        return np.broadcast_to(-np.arange(shape[-1]), shape) if self._turn == 0 else keys


def same(left: Any, right: Any) -> np.ndarray:
    """Mask the equal elements. NaN equals NaN."""
    return np.asarray((left == right) | ((left != left) & (right != right)))


def gap(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """|left − right|, which is infinite between NaN and a number."""
    if left.dtype.kind in "fc":
        size = np.abs(left - right)
    elif left.dtype.kind in "OUS":
        size = np.ones(())
    else:
        size = np.fmax(np.abs(left.astype(np.float64) - right.astype(np.float64)), 1)
    return np.where(same(left, right), 0, np.where(np.isnan(size), np.inf, size))


def one_of(
    picker: Picker, reference: np.ndarray, others: Iterable[np.ndarray], actual: np.ndarray | None
) -> np.ndarray:
    """Each element from the reference, or from one of the `others`."""
    result = reference
    if actual is not None:
        for other in others:
            result = np.where(gap(other, actual) < gap(result, actual), other, result)
        return result
    options = [other for other in others if not same(other, reference).all()]
    picked = picker.among(np.full(reference.shape, len(options) + 1))
    for number, other in enumerate(options, 1):
        result = np.where(picked == number, other, result)
    return result


def one_reading(
    picker: Picker, readings: Sequence[Sequence[np.ndarray]], actual: np.ndarray | None
) -> np.ndarray:
    """Choose one interpretation of the specification for the whole result, and within it for each element."""
    if actual is None:
        if all(same(other, readings[0][0]).all() for reading in readings for other in reading):
            return readings[0][0]
        first, *others = readings[int(picker.among(np.asarray(len(readings))))]
        return one_of(picker, first, others, None)
    results = [one_of(picker, first, others, actual) for first, *others in readings]
    gaps = np.stack([gap(result, actual).reshape(-1) for result in results])
    return results[int((gaps == gaps.min(0)).sum(1).argmax())]


def one_write(
    picker: Picker, reference: np.ndarray, targets: np.ndarray, values: np.ndarray, actual: np.ndarray | None
) -> np.ndarray:
    """Of the `values` that are written to one of the flat `targets`, any may be the last."""
    targets, values = targets.reshape(-1), np.broadcast_to(values, targets.shape).reshape(-1)
    keys = np.arange(targets.size) if actual is None else gap(values, actual.reshape(-1)[targets])
    order = np.lexsort((keys, targets))
    places, starts, counts = np.unique(targets[order], return_index=True, return_counts=True)
    result = reference.copy()
    result.flat[places] = values[order[starts + (picker.among(counts) if actual is None else 0)]]
    return result


def one_index(
    picker: Picker, reference: np.ndarray, allowed: np.ndarray, actual: np.ndarray | None
) -> np.ndarray:
    """For each row of `allowed`, a place at which it is true."""
    if actual is None:
        counts = allowed.sum(-1)
        picked = (allowed.cumsum(-1) > picker.among(counts)[..., None]).argmax(-1)
        return np.where(counts > 1, picked, reference)
    inside = (actual >= 0) & (actual < allowed.shape[-1])
    return np.where(inside & take(allowed, np.asarray(actual)[..., None])[..., 0], actual, reference)


def take(rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Along the last axis. A backend's index may be out of range, and then gives the nearest end."""
    return np.take_along_axis(rows, np.clip(indices, 0, rows.shape[-1] - 1), -1)


def selects(rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """For each row, whether its indices are in range and none comes twice."""
    inside = ((indices >= 0) & (indices < rows.shape[-1])).all(-1, keepdims=True)
    return np.asarray(inside & (np.diff(np.sort(indices)) != 0).all(-1, keepdims=True))


def among_equals(picker: Picker, rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Indices of the same values, with the ties broken in another way."""
    order = np.argsort(rows, kind="stable")
    ordered = take(rows, order)
    if not same(ordered[..., 1:], ordered[..., :-1]).any():
        return indices
    return take(take(np.lexsort((picker.ranks(rows.shape), rows)), np.argsort(order)), indices)


def any_order(picker: Picker, rows: np.ndarray, indices: np.ndarray, actual: np.ndarray | None) -> np.ndarray:
    """Each row's indices in another order. `actual` holds the values that they select."""
    if actual is None:
        return take(indices, np.argsort(picker.ranks(indices.shape))) if indices.shape[-1] > 1 else indices
    ascending = take(indices, np.argsort(take(rows, indices), kind="stable"))
    return take(ascending, np.argsort(np.argsort(actual, kind="stable")))
