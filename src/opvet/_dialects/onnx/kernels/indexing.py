"""Operators that gather, scatter, select and sort."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...._errors import InvalidProgram
from ...._program import Node, dtypes
from ...contract import Trait
from .movement import alike, mover
from .registry import Call, axis_of, claim, kernel, require, scalar, shaped, sized, vector

_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "mean": np.add}


def in_range(indices: np.ndarray, extent: int) -> np.ndarray:
    """Indices from the front, given some that may count from the back."""
    if indices.size and not -extent <= int(indices.min()) <= int(indices.max()) < extent:
        worst = indices.max() if int(indices.max()) >= extent else indices.min()
        raise InvalidProgram(f"index {worst} is out of range for an extent of {extent}")
    indices = indices.astype(np.int64)
    return np.where(indices < 0, indices + extent, indices)


@mover("Gather")
def gather(call: Call, data: np.ndarray, indices: np.ndarray) -> Any:
    axis = axis_of(call["axis"], data.ndim)
    shape = sized(data.shape[:axis] + indices.shape + data.shape[axis + 1 :])
    return np.take(data, in_range(indices, data.shape[axis]).reshape(-1), axis).reshape(shape)


def _element_index(call: Call, data: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, ...]:
    axis = axis_of(call["axis"], data.ndim)
    require(indices.ndim == data.ndim, "indices must have the rank of the data")
    fits = all(indices.shape[other] <= data.shape[other] for other in range(data.ndim) if other != axis)
    require(fits, "indices is larger than the data off the axis")
    index: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    index[axis] = in_range(indices, data.shape[axis])
    return tuple(index)


def _tuple_index(data: np.ndarray, indices: np.ndarray, batch: int) -> tuple[np.ndarray, ...]:
    require(0 <= batch < min(data.ndim, indices.ndim), "batch_dims must be less than both ranks")
    require(data.shape[:batch] == indices.shape[:batch], "the batch extents differ")
    require(1 <= indices.shape[-1] <= data.ndim - batch, "the index tuples do not fit the data's rank")
    indices = indices[None]  # so that even one tuple selects an array
    leading = np.indices(indices.shape[:-1], sparse=True)[1 : batch + 1]
    parts = (in_range(indices[..., part], data.shape[batch + part]) for part in range(indices.shape[-1]))
    return (*leading, *parts)


@mover("GatherElements")
def gather_elements(call: Call, data: np.ndarray, indices: np.ndarray) -> Any:
    return data[_element_index(call, data, indices)]


@mover("GatherND")
def gather_nd(call: Call, data: np.ndarray, indices: np.ndarray) -> Any:
    index = _tuple_index(data, indices, call["batch_dims"] or 0)
    shape = sized(indices.shape[:-1] + data.shape[len(index) :])
    return data[index].reshape(shape)


def _scatter_traits(node: Node) -> Trait:
    return Trait.SCATTERED if node.args.get("reduction") in ("add", "mul", "mean") else Trait.EXACT


def scatter(call: Call, data: np.ndarray, index: tuple[np.ndarray, ...], updates: np.ndarray) -> Any:
    known = ["add", "mul"] + ["max", "min"] * (call.version >= 18) + ["mean"] * (call.version >= 29)
    reduction = call.choice("reduction", "none", *known)
    result = data.copy()

    def hits(weights: Any = 1) -> np.ndarray:
        counts = np.zeros(data.shape, np.int64)
        np.add.at(counts, index, weights)
        return counts

    if reduction == "none":
        result[index] = updates
        call.leave_open(lambda: hits() > 1)
        return result
    claim(call.dtype != "string" and not call.dtype.startswith("complex"), f"a reduction of {call.dtype}")
    _REDUCTIONS[reduction].at(result, index, updates)
    if reduction in ("max", "min"):
        call.leave_open(lambda: result != result)
        return result
    counts = hits() + 1
    call.sums(int(counts.max(initial=1)))
    if reduction != "mean":
        return result
    require(call.dtype != "bool", "booleans have no mean")
    if call.floats:
        return result / counts
    exact = data.astype(object)
    np.add.at(exact, index, updates.astype(object))
    return (exact // counts).astype(data.dtype)


@kernel("Scatter ScatterElements", _scatter_traits)
def scatter_elements(call: Call, data: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> Any:
    shaped(updates, indices.shape, "updates")
    return scatter(call, data, _element_index(call, data, indices), updates)


@kernel("ScatterND", _scatter_traits)
def scatter_nd(call: Call, data: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> Any:
    index = _tuple_index(data, indices, 0)
    shaped(updates, indices.shape[:-1] + data.shape[len(index) :], "updates")
    return scatter(call, data, index, updates[None])


@mover("TensorScatter")
def tensor_scatter(call: Call, cache: np.ndarray, update: np.ndarray, starts: Any) -> Any:
    axis = axis_of(call["axis"], cache.ndim)
    require(axis > 0 and update.ndim == cache.ndim, "axis cannot be the batch, and the ranks must be equal")
    length, room = update.shape[axis], cache.shape[axis]
    shaped(update, (*cache.shape[:axis], min(length, room), *cache.shape[axis + 1 :]), "update")
    shaped(starts, cache.shape[:1], "write_indices")
    places = (np.zeros(len(cache), np.int64) if starts is None else starts)[:, None] + np.arange(length)
    circular = call.choice("mode", "linear", "circular") == "circular"
    require(((places >= 0) & (circular | (places < room))).all(), "the update does not fit the cache")
    cache, update = alike(cache, update)
    result = cache.copy()
    np.moveaxis(result, axis, 1)[np.arange(len(cache))[:, None], places % max(room, 1)] = np.moveaxis(
        update, axis, 1
    )
    return result


@mover("Compress")
def compress(call: Call, x: np.ndarray, condition: np.ndarray) -> Any:
    require(x.ndim >= 1 and condition.ndim == 1, "the input needs an axis, and condition must have rank 1")
    x, axis = (x.reshape(-1), 0) if call["axis"] is None else (x, axis_of(call["axis"], x.ndim))
    require(len(condition) <= x.shape[axis], "condition is longer than the axis")
    return np.compress(condition, x, axis)


@kernel("NonZero", Trait.EXACT)
def non_zero(call: Call, x: np.ndarray) -> Any:
    claim(x.ndim, "the shape of the indices of a scalar")
    return np.array(np.nonzero(x))


@mover("OneHot")
def one_hot(call: Call, indices: np.ndarray, depth: np.ndarray, values: np.ndarray) -> Any:
    shaped(values, (2,), "values")
    classes = int(scalar(depth, "depth"))
    require(classes > 0, "depth must be positive")
    axis = axis_of(call["axis"], indices.ndim + 1)
    sized((*indices.shape, classes))
    wide = np.expand_dims(indices.astype(np.float64), axis)
    call.leave_open(lambda: ~(np.abs(wide) < 2.0**63) | ((wide < 0) & (call.version < 11)))
    whole = np.trunc(wide)
    places = np.arange(classes).reshape(-1, *[1] * (indices.ndim - axis))
    return values[((whole == places) | (whole + classes == places)).astype(np.intp).reshape(-1)].reshape(
        (*indices.shape[:axis], classes, *indices.shape[axis:])
    )


def open_along_nan(call: Call, x: np.ndarray, axis: Any, keep: bool = True, output: int = 0) -> None:
    """NaN has no place in an order."""
    if call.floats:
        call.leave_open(lambda: np.isnan(x).any(axis, keepdims=keep), output)


@kernel("ArgMax ArgMin", Trait.EXACT)
def arg_extreme(call: Call, x: np.ndarray) -> Any:
    axis, keep = axis_of(call["axis"], x.ndim), call.flag("keepdims")
    require(x.shape[axis], "the axis is empty")
    open_along_nan(call, x, axis, keep)
    find: Any = np.argmax if call.node.op == "ArgMax" else np.argmin
    if call.flag("select_last_index"):
        return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=keep)
    return find(x, axis, keepdims=keep)


def _allow_any_order(call: Call, chosen: np.ndarray, axis: int, output: int) -> None:
    if chosen.size * chosen.shape[axis] > 1 << 24:
        call.leave_open(lambda: True, output)
    else:
        call.allow(lambda: (np.roll(chosen, turn, axis) for turn in range(1, chosen.shape[axis])), output)


@kernel("TopK", Trait.EXACT)
def top_k(call: Call, x: np.ndarray, count: Any = None) -> Any:
    axis = axis_of(call["axis"], x.ndim)
    shaped(count, (1,), "K")
    k = call["k"] if count is None else vector(count, "K")[0]
    require(0 <= k <= x.shape[axis], f"cannot take {k} of {x.shape[axis]} elements")
    descending = call.version < 11 or call.flag("largest")
    keys = (-x if call.floats else ~x) if descending else x
    indices = np.take(np.argsort(keys, axis, kind="stable"), np.arange(k), axis)
    values = np.take_along_axis(x, indices, axis)
    open_along_nan(call, x, axis)
    open_along_nan(call, x, axis, output=1)
    if call.version >= 11 and not call.flag("sorted") and k:
        _allow_any_order(call, values, axis, 0)
        _allow_any_order(call, indices, axis, 1)
        last = np.take(values, [-1], axis)  # the tie-breaker is a rule for the order, which is open here
        tied = (x == last).sum(axis, keepdims=True) > (values == last).sum(axis, keepdims=True)
        call.leave_open(lambda: tied, 1)
    return [values, indices]


@kernel("Unique", Trait.EXACT)
def unique(call: Call, x: np.ndarray) -> Any:
    claim(not (dtypes.is_float(call.dtype) and np.isnan(x).any()), "whether NaNs are equal")
    claim(x.size and not call.dtype.startswith("complex"), "the order of these values")
    x, axis = (x.reshape(-1), 0) if call["axis"] is None else (x, axis_of(call["axis"], x.ndim))
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    rows = np.moveaxis(ranks, axis, 0).reshape(x.shape[axis], math.prod(x.shape) // x.shape[axis])
    _, first, inverse, counts = np.unique(rows, True, True, True, axis=0)
    order = np.arange(len(first)) if call.flag("sorted") else np.argsort(first)
    return [
        np.take(x, first[order], axis),
        first[order],
        np.argsort(order)[inverse.reshape(-1)],
        counts[order],
    ]
