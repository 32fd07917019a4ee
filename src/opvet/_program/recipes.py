"""Values given by a rule, so that a tensor can take any shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from numpy.typing import ArrayLike

from . import dtypes


@dataclass(frozen=True)
class Recipe:
    kind: str = "normal"  # a key of KINDS
    seed: int = 0
    low: float = 0
    high: float = 1

    def build(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        return dtypes.convert(np.asarray(KINDS[self.kind](self, shape, dtype)), dtype)


def _cycled(values: np.ndarray, size: int) -> np.ndarray:
    """As `np.resize`, which joins its copies one by one, and is slow if they are short."""
    return values[np.arange(size) % values.size] if values.size else np.zeros(size, values.dtype)


def _either_sign(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return 2 * random.integers(0, 2, shape) - 1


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


def _scaled(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Ordinary data with mean `low` and deviation `high`."""
    return _normal(recipe, shape, dtype) * recipe.high + recipe.low


def _spread(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Both signs, with magnitudes from `low` to `high`, as many in each decade."""
    random = np.random.default_rng(recipe.seed)
    magnitudes = np.exp(random.uniform(math.log(recipe.low), math.log(recipe.high), shape))
    return magnitudes if dtype.startswith("uint") else magnitudes * _either_sign(random, shape)


def _halves(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Midway between whole numbers, where rules for rounding differ."""
    return _integers(recipe, shape, dtype) + 0.5


def _distinct(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Shuffled steps from `low` to `high`: no ties, as far as the type can tell them apart, and no zero."""
    size = math.prod(shape)
    random = np.random.default_rng(recipe.seed)
    ranks = random.permutation(size).reshape(shape)
    if not dtypes.is_float(dtype):
        return ranks if dtype.startswith("uint") else ranks - size // 2
    # A shift of its own keeps a tensor's steps off those of any other, and off round numbers.
    return recipe.low + (recipe.high - recipe.low) * (ranks + random.uniform(0.15, 0.35)) / max(size, 1)


def _growing(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Ordinary data in the order of its magnitude, so that each axis has both extremes near its end."""
    values = np.asarray(_normal(recipe, shape, dtype)).reshape(-1)
    return values[np.argsort(np.abs(values), kind="stable")].reshape(shape)


def _ramp(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """From `low` upwards, in steps of `high`."""
    return (recipe.low + recipe.high * np.arange(math.prod(shape))).reshape(shape)


def _permutation(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Indices from `low` to `high` inclusive, none repeated until all were used."""
    order = np.random.default_rng(recipe.seed).permutation(int(recipe.high - recipe.low) + 1)
    return _cycled(order + int(recipe.low), math.prod(shape)).reshape(shape)


def _latin(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Indices from `low` to `high` inclusive, none repeated along any axis that is short enough."""
    order = _permutation(recipe, (int(recipe.high - recipe.low) + 1,), dtype)
    return np.asarray(order[sum(np.indices(shape, sparse=True)) % order.size])


def _mask(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """`low` or `high` at random, with a `high` in every row."""
    draws = np.random.default_rng(recipe.seed).random(shape)
    highest = draws.max(axis=-1, keepdims=True, initial=0) if shape else draws
    return np.where((draws > 0.4) | (draws == highest), recipe.high, recipe.low)


def _among_ordinary(recipe: Recipe, shape: tuple[int, ...], dtype: str, special: np.ndarray) -> np.ndarray:
    """Ordinary data in which a share `high` of the elements, and at least one, is `special`."""
    values = np.array(_normal(recipe, shape, dtype), special.dtype).reshape(-1)
    random = np.random.default_rng([recipe.seed, 1])
    places = random.permutation(values.size)[: math.ceil(values.size * recipe.high)]
    values[places] = _cycled(random.permutation(special), places.size)
    return values.reshape(shape)


def _among_floats(special: ArrayLike, recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    wide = np.complex128 if dtype.startswith("complex") else np.float64
    return _among_ordinary(recipe, shape, dtype, np.asarray(special, wide))


def _with(*special: float) -> Callable[[Recipe, tuple[int, ...], str], np.ndarray]:
    return partial(_among_floats, special)


_LANDMARKS = (0.0, 1e-3, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 6.0, 12.0, 25.0, 100.0)


def _assorted(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Ordinary data among the finite numbers at which functions turn, round or saturate."""
    if not dtypes.is_float(dtype):
        return _normal(recipe, shape, dtype)
    return _with(*_LANDMARKS, *(-number for number in _LANDMARKS))(recipe, shape, dtype)


def _magnitudes(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Every order of magnitude that the type has, with ordinary data in a share 1 − `high` of the places."""
    size = max(math.prod(shape), 1)
    if dtypes.is_float(dtype):
        form = dtypes.float_format(dtype)
        wide = _spread(
            Recipe("spread", recipe.seed, form.smallest_normal**0.3, form.largest / 4), (size,), dtype
        )
        return _among_floats(wide[:4096], recipe, shape, dtype)
    # Half of these have nothing in their low bits, so that cutting off the high ones leaves 0.
    least, most = dtypes.integer_range(dtype)
    random = np.random.default_rng([recipe.seed, 2])
    count, kind = min(size, 4096), np.uint64 if dtype == "uint64" else np.int64
    powers = np.left_shift(kind(1), random.integers(0, most.bit_length(), count).astype(kind))
    wide = powers + random.integers(0, powers, dtype=kind) * random.integers(0, 2, count).astype(kind)
    return _among_ordinary(recipe, shape, dtype, wide * _either_sign(random, (count,)) if least else wide)


def _every_kind(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Non-finite numbers, zeros, landmarks and every magnitude, side by side."""
    kinds = ("non-finite", "assorted", "magnitudes")
    first, second, third = [
        KINDS[kind](Recipe(kind, recipe.seed + place, 0, 0.8), shape, dtype)
        for place, kind in enumerate(kinds)
    ]
    chosen = np.random.default_rng([recipe.seed, 3]).integers(0, len(kinds), shape)
    return np.where(chosen == 0, first, np.where(chosen == 1, second, third))


def _subnormal(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    smallest = dtypes.float_format(dtype if dtypes.is_float(dtype) else "float32").smallest_normal
    return _spread(Recipe("spread", recipe.seed, 1 / 16, 7 / 8), shape, dtype) * smallest


def _extremes(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Ordinary data with the ends of the type's range among it."""
    if dtypes.is_float(dtype):
        form = dtypes.float_format(dtype)
        ends = (form.largest, -form.largest, form.smallest_normal, -form.smallest_normal)
        return _among_floats(ends, recipe, shape, dtype)
    least, most = dtypes.integer_range(dtype)
    wide = np.uint64 if dtype == "uint64" else np.int64
    special = np.array([least, least + 1, most // 2 + 1, most - 1, most], wide)
    return _among_ordinary(recipe, shape, dtype, special)


KINDS: dict[str, Callable[[Recipe, tuple[int, ...], str], np.ndarray]] = {
    "normal": _normal,
    "uniform": _uniform,
    "integers": _integers,
    "signs": _signs,
    "full": _full,
    "scaled": _scaled,
    "spread": _spread,
    "halves": _halves,
    "distinct": _distinct,
    "growing": _growing,
    "ramp": _ramp,
    "permutation": _permutation,
    "latin": _latin,
    "mask": _mask,
    "zeros": _with(0.0, -0.0),
    "infinities": _with(math.inf, -math.inf),
    "masked": _with(-math.inf),
    "overflowed": _with(math.inf),
    "nan": _with(math.nan),
    "non-finite": _with(math.nan, math.inf, -math.inf, 0.0, -0.0),
    "assorted": _assorted,
    "magnitudes": _magnitudes,
    "every kind": _every_kind,
    "subnormal": _subnormal,
    "extremes": _extremes,
}

DISTINCT = Recipe("distinct", 0, -2, 2)
"""For backward cases, and whatever else must meet no tie."""


@cache
def value_classes(dtype: str) -> Mapping[str, Recipe]:
    """The unusual data that a type can hold, by name, likeliest to meet a fault first.

    Squares stay finite in every class but those of OVERFLOWING.
    """
    if dtype == "bool":
        return {"all true": Recipe("full", 0, 0, 1), "all false": Recipe("full", 0, 0, 0)}
    return _float_classes(dtype) if dtypes.is_float(dtype) else _integer_classes(dtype)


OVERFLOWING = frozenset(
    {"huge", "extremes", "all magnitudes", "every kind", "large squares"}
    | {"all widths", "past 2^24", "past 2^31", "past 2^53"}
)
"""Value classes for operators that move, compare or map elements, not for those that sum them."""


def _float_classes(dtype: str) -> dict[str, Recipe]:
    form = dtypes.float_format(dtype)
    roomy = form.largest > 1e30
    mean = 2.0 ** min(form.digits // 2, 10)  # the deviation keeps half of the digits
    return {
        "non-finite": Recipe("non-finite", 0, 0, 0.5),
        "far below zero": Recipe("uniform", 0, -1200, -800) if roomy else Recipe("uniform", 0, -130, -110),
        "large": Recipe("spread", 0, 10, 1e5 if roomy else 120),
        "nan": Recipe("nan", 0, 0, 0.1),
        "infinities": Recipe("infinities", 0, 0, 0.15),
        "all negative": Recipe("uniform", 0, -4, -0.25),
        "ties": Recipe("integers", 0, -2, 2),
        "halves": Recipe("halves", 0, -6, 5),
        "large mean": Recipe("scaled", 0, mean, 1),
        "zeros": Recipe("zeros", 0, 0, 0.5),
        "tiny": Recipe("spread", 0, 1e-9, 1e-4) if roomy else Recipe("spread", 0, 1e-3, 1e-2),
        "masked": Recipe("masked", 0, 0, 0.4),
        "all positive": Recipe("uniform", 0, 0.25, 4),
        "constant": Recipe("full", 0, 0, 3),
        "all magnitudes": Recipe("magnitudes", 0, 0, 0.6),
        "huge": Recipe("spread", 0, form.largest**0.4, form.largest / 4),
        "subnormal": Recipe("subnormal"),
        "extremes": Recipe("extremes", 0, 0, 0.5),
        # Whole rows and windows of these show a running maximum or minimum that starts at a finite number.
        "mostly -inf": Recipe("masked", 0, 0, 0.9),
        "mostly +inf": Recipe("overflowed", 0, 0, 0.9),
        "every kind": Recipe("every kind"),
        # A search for an extreme that skips the last tile is right on nearly all other data.
        "growing": Recipe("growing"),
        # Activations of real models reach these, and float16 cannot hold their squares.
        **({"large squares": Recipe("spread", 0, 200, 900)} if dtype == "float16" else {}),
    }


def _integer_classes(dtype: str) -> dict[str, Recipe]:
    least, most = dtypes.integer_range(dtype)
    classes = {"all widths": Recipe("magnitudes", 0, 0, 0.8), "extremes": Recipe("extremes", 0, 0, 0.6)}
    if least < 0:
        classes["all negative"] = Recipe("integers", 0, -100, -1)
    for power in (24, 53, 31):  # where float32, float64 and int32 stop holding them
        if most > 2 ** (power + 1):
            classes[f"past 2^{power}"] = Recipe("integers", 0, 2**power + 1, 2**power + 9)
    classes["huge"] = Recipe("integers", 0, least, most)
    classes["large"] = Recipe("integers", 0, -min(most, 3000), min(most, 3000))
    classes["ties"] = Recipe("integers", 0, -1, 1)
    return classes
