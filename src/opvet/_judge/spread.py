"""How far each element of the reference's results moves under noise."""

from __future__ import annotations

import math

import numpy as np

from .._dialects import Value
from .._program import dtypes
from .distance import distance, finite_size, sample

_POOLED = 1 << 12  # elements of a result for which more runs are dear


class Spread:
    """One result, over the runs so far. Nothing here makes an element's figures depend on a larger one's."""

    def __init__(self, expected: Value) -> None:
        self._expected = expected
        self._is_float = dtypes.is_float(expected.dtype)
        self._squares: np.ndarray | float = 0.0
        self._scale: np.ndarray | float = 1.0  # that keeps the squares of float64 within its range
        self.runs = 0
        self.largest = np.zeros(expected.data.shape)  # change
        self.lost: np.ndarray | bool = False  # where a number became NaN or infinite
        self.changes: list[np.ndarray] = []  # of each run, with their signs, at the places of `sample`
        # For a result of whole numbers: the first other value that each took, and whether it took a third.
        self.other = expected.data
        self.many: np.ndarray | bool = False

    def add(self, moved: np.ndarray) -> None:
        data, dtype = self._expected.data, self._expected.dtype
        if moved.shape != data.shape:
            moved, change = data, np.full(data.shape, math.inf)
        else:
            change = distance(data, moved, dtype)
        if self._is_float:
            self.changes.append(sample(moved) - sample(data))
            if not change.max(initial=0) < (largest := dtypes.float_format(dtype).largest) / 2:
                at_the_end = (np.abs(data) >= largest / 2) & (change < math.inf)
                lost = ~at_the_end & ~(np.abs(moved) <= largest) & (change > 0)
                self.lost, change = self.lost | lost, np.where(lost, 0, change)
            if not self.runs and dtype in ("float64", "complex128"):
                self._scale = np.fmax(np.fmax(finite_size(change), finite_size(data) * 2**-52), 2.0**-1022)
        elif change.any():
            self.many = self.many | ((moved != data) & (moved != self.other) & (self.other != data))
            self.other = np.where(self.other == data, moved, self.other)
        self.runs += 1
        np.fmax(self.largest, change, out=self.largest)
        change = change / self._scale
        self._squares = self._squares + change * change

    def deviation(self, pooled: bool = False) -> np.ndarray:
        """The root mean square of each element's changes.

        After few runs, some of a large result's elements have drawn only small ones. If `pooled`, those
        are raised to what the quiet elements of their row and column show, as far as chance explains.
        """
        own = np.asarray(np.sqrt(self._squares / self.runs) * self._scale)
        if not pooled or own.size < _POOLED or self.runs < 2 or not self._is_float:
            return own
        size = finite_size(self._expected.data)
        typical = np.fmax(_quiet(own), size * _quiet(own / size))
        return np.asarray(np.fmax(own, np.fmin(typical, own * own.size ** (1 / self.runs))))


def _quiet(sizes: np.ndarray) -> np.ndarray:
    """The harmonic mean, which large values do not raise, along the last two axes: the lesser of both."""
    moves = sizes > 0
    inverse = np.divide(1, sizes, out=np.zeros(sizes.shape), where=moves)
    axes = [axis for axis, extent in enumerate(sizes.shape) if extent > 1][-2:]
    means = [moves.sum(axis, keepdims=True) / inverse.sum(axis, keepdims=True) for axis in axes]
    return np.asarray(np.nan_to_num(np.fmin(means[0], means[-1]), posinf=0))
