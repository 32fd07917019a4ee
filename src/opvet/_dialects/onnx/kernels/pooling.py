"""Pools."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np

from ...._program import dtypes
from ...._program.operators import Tag
from ... import named_extents
from ...choices import Picker, gap, one_index, one_of, one_write, same, take
from ...contract import Trait
from .choices import Seen, allow_readings, choose, tolerate
from .indexing import in_range, scatter
from .registry import OnnxCall, claim, kernel, largest, require, shaped, sized, vector
from .windows import WindowAxis, geometry, in_chunks, per_axis, unfold


def _axes(call: OnnxCall, x: np.ndarray) -> list[WindowAxis]:
    axes = geometry(call, x.shape[2:], call["kernel_shape"])
    sized((*x.shape[:2], *(axis.count for axis in axes)))
    call.leave_open(lambda: _inside(axes) == 0)
    return axes


def _outer(counts: Iterable[np.ndarray]) -> np.ndarray:
    return reduce(np.multiply.outer, counts)


def _inside(axes: list[WindowAxis]) -> np.ndarray:
    """How many taps of each window are in the input."""
    return _outer(axis.covered(0, axis.extent) for axis in axes)


def _pool(operation: np.ufunc, x: np.ndarray, axes: list[WindowAxis], fill: Any) -> np.ndarray:
    windows = unfold(x, axes, fill)
    taps = windows.shape[2 : x.ndim]
    if math.prod(taps) > 64:
        return np.asarray(operation.reduce(windows, tuple(range(2, x.ndim))))
    return reduce(operation, (windows[(slice(None), slice(None), *tap)] for tap in np.ndindex(*taps)))


@kernel("AveragePool", Trait.SUMS, Tag.POOL, averages=True, roles=named_extents.image("X"))
def average_pool(call: OnnxCall, x: np.ndarray) -> Any:
    axes = _axes(call, x)
    taps = math.prod(call["kernel_shape"])
    call.sums(taps)
    total = _pool(np.add, x, axes, 0)
    if not call.flag("count_include_pad"):
        return total / _inside(axes)
    result = total / _outer(axis.covered(-axis.before, axis.extent + axis.after) for axis in axes)
    if call[
        "ceil_mode"
    ]:  # the text does not say whether cells beyond the padding count; ONNX's tests count them
        allow_readings(call, lambda: [[result], [total / taps]])
    return result


def _open_at_extreme_powers(call: OnnxCall, total: np.ndarray) -> None:
    tiny = dtypes.float_format(call.dtype).smallest_normal
    tolerate(call, lambda: total > largest(call.dtype), np.isposinf)
    tolerate(
        call,
        lambda: (total > 0) & (total < tiny),
        lambda actual: (actual >= 0) & (actual <= (2 * total) ** (1 / call["p"])),
    )


@kernel("LpPool", tags=Tag.POOL)
def lp_pool(call: OnnxCall, x: np.ndarray) -> Any:
    require(call["p"] > 0, "p must be positive")
    axes = _axes(call, x)
    call.sums(math.prod(call["kernel_shape"]))
    total = _pool(np.add, np.abs(x) ** call["p"], axes, 0)
    _open_at_extreme_powers(call, total)
    return total ** (1 / call["p"])


@kernel("MaxPool", Trait.EXACT, Tag.POOL, roles=named_extents.image("X"))
def max_pool(call: OnnxCall, x: np.ndarray) -> Any:
    axes = _axes(call, x)
    lowest = -np.inf if call.floats else dtypes.integer_range(call.dtype)[0]
    result = _pool(np.maximum, x, axes, lowest)
    column_major = call.flag("storage_order")

    def skipping_nan() -> list[np.ndarray]:
        return (
            [_pool(np.maximum, np.where(x != x, lowest, x), axes, lowest)] if (result != result).any() else []
        )

    if not call.wants(1):
        call.allow(skipping_nan)
        return result
    plane = math.prod(x.shape[2:])
    places = np.arange(plane).reshape(x.shape[2:], order="F" if column_major else "C")
    places = places + plane * np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(axes))
    taps = math.prod(call["kernel_shape"])

    def flat(values: np.ndarray, fill: Any) -> np.ndarray:
        parts = in_chunks(unfold(values, axes, fill))
        whole = np.concatenate([p.reshape(*x.shape[:2], taps, *p.shape[x.ndim :]) for p in parts], 3)
        return np.moveaxis(whole, 2, -1)

    sized((taps, *result.shape))
    indices, windows = flat(places, -1), flat(x, lowest)

    def holding(values: np.ndarray) -> np.ndarray:
        return np.asarray(same(windows, values[..., None]) & (indices >= 0))

    def at(table: np.ndarray, tap: np.ndarray) -> np.ndarray:
        return take(table, tap[..., None])[..., 0]

    def make(picker: Picker, seen: Seen) -> dict[int, np.ndarray]:
        """The index may be that of any element in the window that has the value."""
        others = skipping_nan()
        named = None if seen[1] is None else indices == seen[1][..., None]
        tap = None if named is None else np.where(named.any(-1), named.argmax(-1), -1)
        shown = at(windows, tap) if seen[0] is None and tap is not None else seen[0]
        values = one_of(picker, result, others, shown)
        allowed = holding(values)
        allowed = np.where(allowed.any(-1, keepdims=True), allowed, holding(result))  # all of it is NaN
        return {0: values, 1: at(indices, one_index(picker, allowed.argmax(-1), allowed, tap))}

    call.leave_open(lambda: _inside(axes) == 0, 1)
    choose(call, make)
    return [result, at(indices, holding(result).argmax(-1))]


def _spatial(call: OnnxCall, x: np.ndarray) -> tuple[int, ...]:
    require(x.ndim >= 3, "the input must have rank 3 or more")
    claim(math.prod(x.shape[2:]), "a pool over nothing")
    return tuple(range(2, x.ndim))


@kernel("GlobalAveragePool", Trait.SUMS, Tag.POOL, averages=True)
def global_average_pool(call: OnnxCall, x: np.ndarray) -> Any:
    call.sums(math.prod(x.shape[2:]))
    return x.mean(_spatial(call, x), keepdims=True)


@kernel("GlobalLpPool", tags=Tag.POOL)
def global_lp_pool(call: OnnxCall, x: np.ndarray) -> Any:
    require(call["p"] > 0, "p must be positive")
    call.sums(math.prod(x.shape[2:]))
    total = (np.abs(x) ** call["p"]).sum(_spatial(call, x), keepdims=True)
    _open_at_extreme_powers(call, total)
    return total ** (1 / call["p"])


@kernel("GlobalMaxPool", Trait.EXACT, Tag.POOL)
def global_max_pool(call: OnnxCall, x: np.ndarray) -> Any:
    axes = _spatial(call, x)
    call.allow(lambda: [np.fmax.reduce(x, axes, keepdims=True, initial=-np.inf)])
    return x.max(axes, keepdims=True)


@kernel("MaxUnpool", Trait.EXACT, Tag.MOVES | Tag.RIGID)
def max_unpool(call: OnnxCall, x: np.ndarray, indices: np.ndarray, wanted: Any) -> Any:
    rank = x.ndim - 2
    require(rank > 0 and (indices >= 0).all(), "the input must have rank 3 or more, and no index be negative")
    shaped(indices, x.shape, "I")
    taps, strides = per_axis(call, "kernel_shape", rank, 1), per_axis(call, "strides", rank, 1)
    pads = per_axis(call, "pads", 2 * rank, 0)
    extents = ((x.shape[2 + i] - 1) * strides[i] + taps[i] - pads[i] - pads[i + rank] for i in range(rank))
    natural = sized((*x.shape[:2], *extents))
    shape = natural if wanted is None else sized(vector(wanted, "output_shape"))
    require(len(shape) == x.ndim and shape[:2] == x.shape[:2], "output_shape does not fit the input")
    places = in_range(indices, math.prod(shape))
    claim(all(map(int.__ge__, shape, natural)), "an output_shape smaller than the windows")

    def placed(places: np.ndarray) -> np.ndarray:
        result = np.zeros(math.prod(shape), x.dtype)
        result[places] = x
        return result.reshape(shape)

    if shape == natural or places.max(initial=0) >= math.prod(natural):
        return scatter(call, np.zeros(shape, x.dtype), np.unravel_index(places, shape), x)
    # ONNX's tests count the indices in the natural shape; MaxPool, which makes them, in the full one.
    readings = np.ravel_multi_index(np.unravel_index(places, natural), shape), places

    def make(picker: Picker, seen: Seen) -> dict[int, np.ndarray]:
        actual = seen[0]
        results = [one_write(picker, placed(targets), targets, x, actual) for targets in readings]
        if actual is None:
            return {0: results[int(picker.among(np.asarray(len(results))))]}
        return {0: min(results, key=lambda result: np.count_nonzero(gap(result, actual)))}

    choose(call, make)
    return placed(readings[0])
