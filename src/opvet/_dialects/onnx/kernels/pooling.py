"""Pools."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np

from ...._program import dtypes
from ...contract import Trait
from .indexing import in_range, open_along_nan, scatter
from .registry import Call, claim, kernel, largest, require, shaped, sized, vector
from .windows import Axis, geometry, in_chunks, per_axis, unfold


def _axes(call: Call, x: np.ndarray) -> list[Axis]:
    axes = geometry(call, x.shape[2:], call["kernel_shape"])
    sized((*x.shape[:2], *(axis.count for axis in axes)))
    call.leave_open(lambda: _inside(axes) == 0)
    return axes


def _outer(counts: Iterable[np.ndarray]) -> np.ndarray:
    return reduce(np.multiply.outer, counts)


def _inside(axes: list[Axis]) -> np.ndarray:
    """How many taps of each window are in the input."""
    return _outer(axis.covered(0, axis.extent) for axis in axes)


def _pool(operation: np.ufunc, x: np.ndarray, axes: list[Axis], fill: Any) -> np.ndarray:
    windows = unfold(x, axes, fill)
    taps = windows.shape[2 : x.ndim]
    if math.prod(taps) > 64:
        return np.asarray(operation.reduce(windows, tuple(range(2, x.ndim))))
    return reduce(operation, (windows[(slice(None), slice(None), *tap)] for tap in np.ndindex(*taps)))


@kernel("AveragePool", Trait.SUMS)
def average_pool(call: Call, x: np.ndarray) -> Any:
    axes = _axes(call, x)
    taps = math.prod(call["kernel_shape"])
    call.sums(taps)
    total = _pool(np.add, x, axes, 0)
    if not call.flag("count_include_pad"):
        return total / _inside(axes)
    if call["ceil_mode"]:  # nothing says whether the cells beyond the declared padding count
        call.allow(lambda: [total / taps])
    return total / _outer(axis.covered(-axis.before, axis.extent + axis.after) for axis in axes)


def _open_at_extreme_powers(call: Call, total: np.ndarray) -> None:
    tiny = dtypes.float_format(call.dtype).smallest_normal
    call.leave_open(lambda: (total > largest(call.dtype)) | ((total > 0) & (total < tiny)))


@kernel("LpPool")
def lp_pool(call: Call, x: np.ndarray) -> Any:
    require(call["p"] > 0, "p must be positive")
    axes = _axes(call, x)
    call.sums(math.prod(call["kernel_shape"]))
    total = _pool(np.add, np.abs(x) ** call["p"], axes, 0)
    _open_at_extreme_powers(call, total)
    return total ** (1 / call["p"])


@kernel("MaxPool", Trait.EXACT)
def max_pool(call: Call, x: np.ndarray) -> Any:
    axes = _axes(call, x)
    lowest = -np.inf if call.floats else dtypes.integer_range(call.dtype)[0]
    result = _pool(np.maximum, x, axes, lowest)
    call.leave_open(lambda: result != result)
    column_major = call.flag("storage_order")
    if not call.wants(1):
        return result
    plane = math.prod(x.shape[2:])
    places = np.arange(plane).reshape(x.shape[2:], order="F" if column_major else "C")
    places = places + plane * np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(axes))
    taps = math.prod(call["kernel_shape"])

    def flat(values: np.ndarray, fill: Any) -> np.ndarray:
        parts = in_chunks(unfold(values, axes, fill))
        return np.concatenate([p.reshape(*x.shape[:2], taps, *p.shape[x.ndim :]) for p in parts], 3)

    sized((taps, *result.shape))
    indices = flat(places, -1)
    best = (flat(x, lowest) == result[:, :, None]) & (indices >= 0)
    first = np.take_along_axis(indices, best.argmax(2)[:, :, None], 2)[:, :, 0]
    call.leave_open(lambda: ~best.any(2), 1)
    call.allow(lambda: (np.where(best[:, :, tap], indices[:, :, tap], first) for tap in range(taps)), 1)
    return [result, first]


def _spatial(call: Call, x: np.ndarray) -> tuple[int, ...]:
    require(x.ndim >= 3, "the input must have rank 3 or more")
    claim(math.prod(x.shape[2:]), "a pool over nothing")
    return tuple(range(2, x.ndim))


@kernel("GlobalAveragePool", Trait.SUMS)
def global_average_pool(call: Call, x: np.ndarray) -> Any:
    call.sums(math.prod(x.shape[2:]))
    return x.mean(_spatial(call, x), keepdims=True)


@kernel("GlobalLpPool")
def global_lp_pool(call: Call, x: np.ndarray) -> Any:
    require(call["p"] > 0, "p must be positive")
    call.sums(math.prod(x.shape[2:]))
    total = (np.abs(x) ** call["p"]).sum(_spatial(call, x), keepdims=True)
    _open_at_extreme_powers(call, total)
    return total ** (1 / call["p"])


@kernel("GlobalMaxPool", Trait.EXACT)
def global_max_pool(call: Call, x: np.ndarray) -> Any:
    axes = _spatial(call, x)
    open_along_nan(call, x, axes)
    return x.max(axes, keepdims=True)


@kernel("MaxUnpool", Trait.EXACT)
def max_unpool(call: Call, x: np.ndarray, indices: np.ndarray, wanted: Any) -> Any:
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
    call.allow(lambda: [placed(places)])
    call.leave_open(lambda: len(np.unique(places)) < places.size)
    return placed(np.ravel_multi_index(np.unravel_index(places, natural), shape))
