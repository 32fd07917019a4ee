"""Rounding errors of the size that correct arithmetic may make, for the reference to try."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .._program import dtypes
from .contract import Trait

APPROXIMATION_FLOOR = 16 * 2.0**-24
_POOL = 131_071  # a prime, so that no row length lines up with it
_REPEATS = 24
_SHIFT = 11  # between the rows of a large matrix


@dataclass(frozen=True)
class Precision:
    """The narrower types that a backend says it computes in, by declared dtype."""

    everywhere: Mapping[str, str] = field(default_factory=dict)  # any value may be held in it
    matrix: Mapping[str, str] = field(default_factory=dict)  # only on matrix units, as TF32 is

    def of(self, dtype: str, traits: Trait) -> str:
        if Trait.MATRIX in traits and dtype in self.matrix:
            return self.matrix[dtype]
        return self.everywhere.get(dtype, dtype)


@cache
def _pool() -> np.ndarray:
    random = np.random.default_rng(0)
    return random.uniform(0.5, 1.0, _POOL) * random.choice([-1.0, 1.0], _POOL)


@lru_cache(maxsize=2)
def _tiled(centre: float, scale: float, repeats: int) -> np.ndarray:
    """Shared by the large tensors of a run, which take slices of it and never write to them."""
    return np.tile(centre + _pool() * scale, repeats)


class Noise:
    """One run's errors, of `gain` unit roundoffs at most. The opposite gain gives the opposite errors.

    If it is `stepping`, every quantiser also gives a neighbouring number.
    """

    def __init__(self, seed: int, gain: float, precision: Precision, stepping: bool = False) -> None:
        self.stepping = stepping
        self._position = seed * 7919
        self._gain = gain
        self._precision = precision

    def factors(self, shape: tuple[int, ...], dtype: str, traits: Trait) -> np.ndarray | None:
        """What to scale a float value by, at a node with these traits. None leaves it exact."""
        held = self._precision.of(dtype, traits)
        if Trait.EXACT in traits and held == dtype:
            return None
        return self._draw(shape, dtypes.float_format(held).roundoff, 1.0)

    def offsets(self, shape: tuple[int, ...], traits: Trait) -> np.ndarray | None:
        """What to add to a float result of a node with these traits."""
        return self._draw(shape, APPROXIMATION_FLOOR / 2, 0.0) if Trait.APPROXIMATED in traits else None

    def steps(self, shape: tuple[int, ...]) -> np.ndarray | float:
        """What to add to a quantiser's quotients."""
        return np.sign(self._draw(shape, 1.0, 0.0)) if self.stepping else 0.0

    def _draw(self, shape: tuple[int, ...], amplitude: float, centre: float) -> np.ndarray:
        size = math.prod(shape)
        start = self._position % _POOL
        self._position += size + 4099
        scale = self._gain * amplitude
        if size <= _POOL // 8:
            units = _pool()[start : start + size] if start + size <= _POOL else _pool()[-size - 1 : -1]
            return np.asarray(centre + units * scale).reshape(shape)
        if len(shape) == 2 and shape[0] * _SHIFT + shape[1] < _POOL * (_REPEATS - 1) < size:
            # A large matrix of weights gets rows that overlap, and so takes no memory.
            units = _tiled(centre, scale, _REPEATS)[start:]
            return as_strided(units, shape, (_SHIFT * units.itemsize, units.itemsize))
        repeats = max((start + size) // _POOL + 1, _REPEATS)
        tiled = _tiled if repeats == _REPEATS else _tiled.__wrapped__
        return tiled(centre, scale, repeats)[start : start + size].reshape(shape)
