"""Values given by a rule, so that a tensor can take any shape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from . import dtypes


@dataclass(frozen=True)
class Recipe:
    kind: str = "normal"  # a key of KINDS
    seed: int = 0
    low: float = 0
    high: float = 1

    def build(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        return dtypes.convert(np.asarray(KINDS[self.kind](self, shape, dtype)), dtype)


def _integers(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Whole numbers from `low` to `high` inclusive, as far as the type has them."""
    low, high = int(recipe.low), int(recipe.high)
    if not dtypes.is_float(dtype):
        least, most = dtypes.integer_range(dtype)
        low, high = min(max(low, least), most), max(min(high, most), least)
    wide = np.uint64 if dtype == "uint64" else np.int64
    return np.random.default_rng(recipe.seed).integers(low, high, shape, wide, endpoint=True)


def _normal(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Ordinary data: standard normal floats, or integers of one digit."""
    if not dtypes.is_float(dtype):
        return _integers(Recipe("integers", recipe.seed, -9, 9), shape, dtype)
    random = np.random.default_rng(recipe.seed)
    values = random.standard_normal(shape)
    return values + 1j * random.standard_normal(shape) if dtype.startswith("complex") else values


def _uniform(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    if not dtypes.is_float(dtype):
        return _integers(recipe, shape, dtype)
    return np.random.default_rng(recipe.seed).uniform(recipe.low, recipe.high, shape)


def _signs(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """±1, whose sums are exact in any order; 0 and 1 for types without a sign."""
    bits = np.random.default_rng(recipe.seed).integers(0, 2, shape, np.int8)
    return bits if dtype == "bool" or dtype.startswith("uint") else 2 * bits - 1


def _full(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """`high` everywhere."""
    return np.full(shape, recipe.high)


KINDS: dict[str, Callable[[Recipe, tuple[int, ...], str], np.ndarray]] = {
    "normal": _normal,
    "uniform": _uniform,
    "integers": _integers,
    "signs": _signs,
    "full": _full,
}
