"""Other inputs for a model, made from those that it was given, to meet what an export has baked in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..._program import dtypes

Arrays = Mapping[str, np.ndarray]

_SMALL = 64  # an extent that may be doubled at little cost
_FEW = 8  # different values, as in a mask: no others are made up


def other_sizes(
    inputs: Arrays, dynamic: Mapping[str, Sequence[int]], seed: int
) -> Iterator[Iterator[Arrays]]:
    """Larger inputs, and then smaller ones: each time a few choices, for a model that takes only some.

    Equal extents stay equal, since the model may need that.
    """
    extents = sorted({inputs[name].shape[axis] for name, axes in dynamic.items() for axis in axes} - {0})
    larger = [{n: 2 * n + 1 if n <= _SMALL else n + n // 4 + 1 for n in extents}, {n: 2 * n for n in extents}]
    smaller = [{n: n // 2 for n in extents if n > 1}]
    for changes in (larger, smaller):
        singly = [{old: new} for change in changes for old, new in change.items() if len(change) > 1]
        yield (_resized(inputs, dynamic, change, seed) for change in (*changes, *singly) if change)


def scaled(inputs: Arrays, factor: float) -> Arrays:
    """Inputs that may take the other branch of a test on their values."""
    changed = {name: x for name, x in inputs.items() if _is_float(x) and "mask" not in name.lower()}
    return {**inputs, **{name: np.asarray(x * factor + 0.0).astype(x.dtype) for name, x in changed.items()}}


def disturbed(inputs: Arrays, seed: int) -> Arrays:
    """Inputs without the zeros and the order of these, on which two graphs may agree by chance."""
    random, made = np.random.default_rng(seed), dict(inputs)
    for name, values in ((name, x) for name, x in inputs.items() if "mask" not in name.lower()):
        if _is_float(values):
            made[name] = np.asarray(values + random.standard_normal(values.shape)).astype(values.dtype)
        elif values.ndim:
            made[name] = np.roll(values, 1, -1)
    return made


def _resized(
    inputs: Arrays, dynamic: Mapping[str, Sequence[int]], change: Mapping[int, int], seed: int
) -> Arrays:
    random, resized = np.random.default_rng(seed), {}
    for name, values in inputs.items():
        repeated = values
        for axis in dynamic.get(name, ()):
            extent = values.shape[axis]
            repeated = repeated.take(np.arange(change.get(extent, extent)), axis, mode="wrap")
        # A mask holds its two values in an order that matters.
        anew = repeated.shape != values.shape and _varies(values)
        resized[name] = _drawn(values, repeated.shape, random) if anew else repeated
    return resized


def _is_float(values: np.ndarray) -> bool:
    return dtypes.is_float(dtypes.name_of(values.dtype))


def _varies(values: np.ndarray) -> bool:
    return _is_float(values) and (np.unique(values).size > min(_FEW, max(values.size - 1, 2)))


def _drawn(values: np.ndarray, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Each lies a little way from one of the given values towards another, so that there are no ties."""
    pool = dtypes.widen(values).reshape(-1)
    first, second = random.choice(pool, (2, *shape))
    with np.errstate(invalid="ignore"):
        moved = first + (second - first) * random.uniform(0, 0.1, shape)
    return dtypes.convert(np.where(np.isfinite(moved), moved, first), dtypes.name_of(values.dtype))
