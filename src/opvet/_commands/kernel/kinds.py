"""What a tensor of the example holds, so that other values of the same kind can be drawn."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..._program import Recipe, Tensor, dtypes
from ..._program.recipes import value_classes
from .example import Slot

Projection = Callable[[np.ndarray], np.ndarray]
"""Turns any values into those of a kind, and leaves values of that kind as they are."""

USUAL, UNUSED = "usual", "NaN where unused"  # `CaseMaker` puts those in
_EVIDENCE = 6  # elements, below which a property may well be chance
_SAMPLE = 64  # rows
_PROBABILITY = re.compile(r"(?i)prob|decay|^(p|q|targets?|labels?)$")
FORWARD_CLASSES = (UNUSED, "nan", "infinities")  # with these, no gradient is agreed on
_SPECIAL_CLASSES = ("masked", "masked start", *FORWARD_CLASSES)
_FLOAT_CLASSES = (  # the likeliest to meet a fault come first
    *(
        "normal",
        "large",
        "all negative",
        "large mean",
        "ties",
        "tiny",
        "masked",
        "masked start",
        UNUSED,
        "nan",
    ),
    *("hundreds", "far below zero", "zeros", "constant", "rising", "outlier", "tens", "zero row", "halves"),
    *("all positive", "infinities"),
)


def _rows_of(values: np.ndarray, size: np.ndarray) -> np.ndarray:
    return np.where(size > 0, values / np.where(size > 0, size, 1), np.nan)


def _log_probabilities(values: np.ndarray) -> np.ndarray:
    shifted = values - values.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _repeated(values: np.ndarray, paired: bool) -> np.ndarray:
    """Rotary embeddings store each angle twice."""
    places = np.arange(values.shape[-1])
    return values[..., places - places % 2 if paired else places % max(len(places) // 2, 1)]


def _symmetric(values: np.ndarray) -> np.ndarray:
    if values.shape[-1] != values.shape[-2]:
        return np.full(values.shape, np.nan)
    return np.triu(values) + np.triu(values, 1).swapaxes(-1, -2)


_OF_ROWS: tuple[Projection, ...] = (
    lambda values: _rows_of(abs(values), abs(values).sum(-1, keepdims=True)),
    _log_probabilities,
    lambda values: _rows_of(values, np.linalg.norm(values, axis=-1, keepdims=True)),
    partial(_repeated, paired=False),
    partial(_repeated, paired=True),
)
_OF_MATRICES: tuple[Projection, ...] = (lambda values: np.triu(np.tril(values)), np.triu, np.tril, _symmetric)


def _unit(values: np.ndarray) -> np.ndarray:
    return np.where((values >= 0) & (values <= 1), values, 0.5 + np.arctan(values) / np.pi)


def _sorted(values: np.ndarray) -> np.ndarray:
    return np.sort(values)


def _negative(values: np.ndarray) -> np.ndarray:
    return -abs(values)


def _two_valued(low: float, high: float, values: np.ndarray) -> np.ndarray:
    return np.where(values > (low + high) / 2 if low >= -1 else values > -0.5, high, low)


def _keeps(project: Projection, values: np.ndarray, dtype: str) -> bool:
    near = max(8 * dtypes.float_format(dtype).roundoff, 1e-5)
    with np.errstate(all="ignore"):
        projected = dtypes.widen(dtypes.convert(project(values), dtype))
        return bool(np.allclose(projected, values, near, near * (project is _log_probabilities)))


@dataclass(frozen=True)
class Floats:
    """The kind of a tensor of floats."""

    usual: Recipe  # values like the example's
    projections: tuple[Projection, ...] = ()
    is_mask: bool = False
    tiled: np.ndarray | None = None  # if the reference accepts no drawn values: the example's own

    @staticmethod
    def of(name: str, tensor: Tensor, beside_signed: bool, alone: bool) -> Floats:
        """`beside_signed`: another input has negative values, so the lack of them here was chosen."""
        if tensor.dtype.startswith("complex") or not tensor.size:
            return Floats(Recipe())
        rows = dtypes.widen(tensor.values.reshape(-1, *tensor.shape[-1:])[:_SAMPLE])
        present, finite = np.unique(rows), rows[np.isfinite(rows)]
        low, high = float(present[0]), float(present[-1])
        if len(present) == 1 and "mask" in name.lower():
            low, high = (0.0, 1.0) if high else (-np.inf, 0.0)
        if (len(present) == 2 or low != present[0]) and (
            (low, high) in ((0, 1), (-1, 1)) or low < high - 999 < 0
        ):
            return Floats(Recipe("mask", 0, low, high), (partial(_two_valued, low, high),), is_mask=True)
        if len(present) == 1 or not finite.size:  # weights of ones hide faults, and promise nothing
            around = Recipe("uniform", 0, *sorted((high / 2, high * 1.5)))
            if not high or not np.isfinite(high):
                return Floats(Recipe())
            return Floats(around, () if tensor.size > 1 else (np.abs if high > 0 else _negative,))
        found: list[Projection] = []
        low, high = float(finite.min()), float(finite.max())
        if high <= 0 and finite.size >= _EVIDENCE:
            found.append(_negative)
        elif low >= 0 and ((beside_signed and finite.size >= 3) or (high <= 1 and _PROBABILITY.search(name))):
            found.append(_unit if high <= 1 else np.abs)
        if tensor.size >= _EVIDENCE and tensor.shape[-1] > 1:
            tests = [(each, rows) for each in _OF_ROWS] + [(_sorted, rows)] * (not alone)
            if len(tensor.shape) > 1 and tensor.shape[-2] > 2:
                corner = tensor.values.reshape(-1, *tensor.shape[-2:])[:4, :_SAMPLE, :_SAMPLE]
                tests += [(each, dtypes.widen(corner)) for each in _OF_MATRICES]
            found += [each for each, values in tests if _keeps(each, values, tensor.dtype)][:1]
        if low < 0 < high:
            return Floats(Recipe("scaled", 0, float(finite.mean()), float(finite.std())), tuple(found))
        return Floats(Recipe("uniform", 0, low, high), tuple(found))

    @property
    def classes(self) -> tuple[str, ...]:
        """The unusual values that it may hold."""
        if self.tiled is not None:
            return ()
        if self.is_mask:
            return ("all negative", "all positive", "rising")
        return tuple(each for each in _FLOAT_CLASSES if not (self.projections and each in _SPECIAL_CLASSES))

    def draw(self, tensor: Tensor, sizes: Mapping[Slot, int], chosen: str, seed: int) -> np.ndarray:
        shape, dtype = tensor.shape, tensor.dtype
        if self.tiled is not None:
            places = np.ix_(*(np.arange(new) % old for new, old in zip(shape, self.tiled.shape, strict=True)))
            return dtypes.convert(np.asarray(self.tiled[places]), dtype)
        if dtype.startswith("complex"):
            return Recipe("normal", seed).build(shape, dtype)
        usual = replace(self.usual, seed=seed).build(shape or (1,), "float64")
        values = _drawn(chosen if chosen in self.classes else USUAL, usual, dtype, seed)
        with np.errstate(all="ignore"):
            for project in self.projections:
                values = project(values)
        if dtypes.float_format(dtype).digits < 8:  # a type without infinities
            values = np.clip(values, -dtypes.float_format(dtype).largest, dtypes.float_format(dtype).largest)
        return dtypes.convert(np.ascontiguousarray(values).reshape(shape), dtype)

    def holds(self, tensor: Tensor, sizes: Mapping[Slot, int]) -> bool:
        if self.tiled is not None:
            return np.array_equal(tensor.values, self.draw(tensor, sizes, USUAL, 0))
        values = np.atleast_1d(dtypes.widen(tensor.values)) if self.projections else np.zeros(0)
        return all(_keeps(project, values, tensor.dtype) for project in self.projections)


def _drawn(chosen: str, usual: np.ndarray, dtype: str, seed: int) -> np.ndarray:
    shape, random = usual.shape, np.random.default_rng([seed, 1])
    normal, places = random.standard_normal(shape), np.arange(shape[-1]) / shape[-1]
    if chosen in (scales := {"normal": 1, "tens": 10, "hundreds": 300}):
        return normal * scales[chosen]
    if chosen == "masked start":  # left padding, which can cover a whole block
        return np.where(places < random.uniform(0.5, 1, (*shape[:-1], 1)) - 1 / shape[-1], -np.inf, usual)
    if chosen == "rising":  # a running maximum changes in every block
        return normal + 60 * (places - 0.5)
    if chosen == "outlier":
        usual.flat[random.integers(usual.size)] = 200.0
    elif chosen == "zero row":
        usual.reshape(-1, shape[-1])[random.integers(usual.size // shape[-1])] = 0
    elif chosen not in (USUAL, UNUSED):
        recipe = value_classes(dtype)[chosen]
        rare = {"high": min(recipe.high, 1 / shape[-1])} if chosen in ("nan", "infinities") else {}
        return replace(recipe, seed=seed, **rare).build(shape, "float64")
    return usual


@dataclass(frozen=True)
class Integers:
    """The kind of a tensor of integers or booleans."""

    low: int
    high: int
    limits: tuple[Slot, ...] = ()  # sizes that its values must not pass
    is_index: bool = False  # its values are places, and so stay below its limit
    grows: bool = False  # its values go up to its limit, and not only to `high`
    is_offsets: bool = False  # its values cut the limit into runs
    is_data: bool = False  # it may hold any value
    is_sorted: bool = False
    is_unique: bool = False
    sentinels: tuple[int, ...] = ()  # values out of range that have a meaning, as -100 has for a label

    @property
    def classes(self) -> tuple[str, ...]:
        if self.is_data:
            return ("large", "ties", "all negative", "highest")
        return () if self.is_offsets or self.is_unique else ("ties", "highest", "lowest", "sparse")

    def bounds(self, sizes: Mapping[Slot, int]) -> tuple[int, int]:
        limits = [sizes[slot] - self.is_index for slot in self.limits]
        high = min(limits if self.grows else [self.high, *limits])
        return min(self.low, high), high

    def draw(self, tensor: Tensor, sizes: Mapping[Slot, int], chosen: str, seed: int) -> np.ndarray:
        shape, random = tensor.shape, np.random.default_rng(seed)
        (low, high), chosen = self.bounds(sizes), chosen if chosen in self.classes else USUAL
        high = min(high, dtypes.integer_range(tensor.dtype)[1])
        values = random.integers(low, high, shape, endpoint=True)
        if self.is_offsets:
            cuts = random.permutation(max(high - 1, 0))[: max(tensor.size - 2, 0)] + 1
            values = np.resize(np.array([0, *sorted(cuts), high]), shape)
        elif self.is_unique:
            values = Recipe("permutation", seed, low, high).build(shape, "int64")
        elif self.is_data and chosen in ("large", "all negative"):
            recipe = value_classes(tensor.dtype).get(chosen, Recipe())
            values = replace(recipe, seed=seed).build(shape, tensor.dtype)
        elif chosen == "ties":
            values = random.choice(np.atleast_1d(values).ravel()[:2], shape)
        elif chosen == "sparse":
            values = np.where(random.random(shape) < 0.1, high, low)
        elif chosen != USUAL:
            values = np.full(shape, high if chosen == "highest" else low)
        if self.sentinels and (chosen != USUAL or seed % 4):
            values = np.where(random.random(shape) < 0.25, random.choice(self.sentinels, shape), values)
        values = np.sort(values) if self.is_sorted else values
        return dtypes.convert(np.asarray(values), tensor.dtype)

    def holds(self, tensor: Tensor, sizes: Mapping[Slot, int]) -> bool:
        values, (low, high) = np.atleast_1d(tensor.values).astype(np.int64), self.bounds(sizes)
        if self.is_offsets:
            return bool(values[0] == 0 and values[-1] == high and (np.diff(values) > 0).all())
        inside = values[~np.isin(values, self.sentinels)]
        return self.is_data or bool(
            ((low <= inside) & (inside <= high)).all()
            and not (self.is_sorted and (np.diff(values) < 0).any())
            and not (self.is_unique and len(np.unique(inside)) < inside.size)
        )


def offsets_kind(tensor: Tensor, extents: Mapping[Slot, int]) -> Integers | None:
    """Its kind if it is like `cu_seqlens`: rising from 0 to one of these extents of other tensors."""
    values = tensor.values
    if not dtypes.is_integer(tensor.dtype) or values.ndim != 1 or values.size < 2 or values[0]:
        return None
    limit = next((slot for slot, extent in extents.items() if extent == values[-1] >= values.size), None)
    rises = (np.diff(values.astype(np.int64)) >= 0).all()
    return Integers(0, int(values[-1]), (limit,), grows=True, is_offsets=True) if limit and rises else None
