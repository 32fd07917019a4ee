"""Operators that gather, scatter, select and sort."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...._errors import InvalidProgram
from ...._program import Node, dtypes
from ...._program.operators import Tag
from ...choices import Picker, among_equals, any_order, one_index, one_write, same, selects, take
from ...contract import Trait
from .choices import Seen, choose
from .movement import alike, mover
from .registry import OnnxCall, axis_of, claim, kernel, require, scalar, shaped, sized, vector

_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "mean": np.add}


def in_range(indices: np.ndarray, extent: int) -> np.ndarray:
    """Indices from the front, given some that may count from the back."""
    if indices.size and not -extent <= int(indices.min()) <= int(indices.max()) < extent:
        worst = indices.max() if int(indices.max()) >= extent else indices.min()
        raise InvalidProgram(f"index {worst} is out of range for an extent of {extent}")
    indices = indices.astype(np.int64)
    return np.where(indices < 0, indices + extent, indices)


@mover("Gather", Tag.MOVES, gathers=True, passes_indices=True)
def gather(call: OnnxCall, data: np.ndarray, indices: np.ndarray) -> Any:
    axis = axis_of(call["axis"], data.ndim)
    shape = sized(data.shape[:axis] + indices.shape + data.shape[axis + 1 :])
    return np.take(data, in_range(indices, data.shape[axis]).reshape(-1), axis).reshape(shape)


def _element_index(call: OnnxCall, data: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, ...]:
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


@mover("GatherElements", Tag.MOVES, gathers=True)
def gather_elements(call: OnnxCall, data: np.ndarray, indices: np.ndarray) -> Any:
    return data[_element_index(call, data, indices)]


@mover("GatherND", Tag.MOVES, gathers=True)
def gather_nd(call: OnnxCall, data: np.ndarray, indices: np.ndarray) -> Any:
    index = _tuple_index(data, indices, call["batch_dims"] or 0)
    shape = sized(indices.shape[:-1] + data.shape[len(index) :])
    return data[index].reshape(shape)


def _scatter_traits(node: Node) -> Trait:
    return Trait.SCATTERED if node.args.get("reduction") in ("add", "mul", "mean") else Trait.EXACT


def scatter(call: OnnxCall, data: np.ndarray, index: tuple[np.ndarray, ...], updates: np.ndarray) -> Any:
    known = ["add", "mul"] + ["max", "min"] * (call.version >= 18) + ["mean"] * (call.version >= 29)
    reduction = call.choice("reduction", "none", *known)
    result = data.copy()

    def hits(weights: Any = 1) -> np.ndarray:
        counts = np.zeros(data.shape, np.int64)
        np.add.at(counts, index, weights)
        return counts

    if reduction == "none":
        result[index] = updates

        def make(picker: Picker, seen: Seen) -> dict[int, np.ndarray]:
            targets = np.arange(data.size).reshape(data.shape)[index]
            return {0: one_write(picker, result, targets, updates, seen[0])}

        choose(call, make)
        return result
    claim(call.dtype != "string" and not call.dtype.startswith("complex"), f"a reduction of {call.dtype}")
    _REDUCTIONS[reduction].at(result, index, updates)
    if reduction in ("max", "min"):

        def skipping_nan() -> list[np.ndarray]:
            other = data.copy()
            (np.fmax if reduction == "max" else np.fmin).at(other, index, updates)
            return [other]

        call.allow(skipping_nan)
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


@kernel("ScatterElements", _scatter_traits, Tag.MOVES | Tag.WRAPS)
@kernel("Scatter", _scatter_traits)
def scatter_elements(call: OnnxCall, data: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> Any:
    shaped(updates, indices.shape, "updates")
    return scatter(call, data, _element_index(call, data, indices), updates)


@kernel("ScatterND", _scatter_traits, Tag.MOVES | Tag.WRAPS)
def scatter_nd(call: OnnxCall, data: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> Any:
    index = _tuple_index(data, indices, 0)
    shaped(updates, indices.shape[:-1] + data.shape[len(index) :], "updates")
    return scatter(call, data, index, updates[None])


@mover("TensorScatter")
def tensor_scatter(call: OnnxCall, cache: np.ndarray, update: np.ndarray, starts: Any) -> Any:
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


@mover("Compress", Tag.MOVES | Tag.SIZED_BY_VALUES, restricted=("condition",))
def compress(call: OnnxCall, x: np.ndarray, condition: np.ndarray) -> Any:
    require(x.ndim >= 1 and condition.ndim == 1, "the input needs an axis, and condition must have rank 1")
    x, axis = (x.reshape(-1), 0) if call["axis"] is None else (x, axis_of(call["axis"], x.ndim))
    require(len(condition) <= x.shape[axis], "condition is longer than the axis")
    return np.compress(condition, x, axis)


@kernel("NonZero", Trait.EXACT, Tag.TESTS_ZERO | Tag.SIZED_BY_VALUES)
def non_zero(call: OnnxCall, x: np.ndarray) -> Any:
    claim(x.ndim, "the shape of the indices of a scalar")
    return np.array(np.nonzero(x))


@mover("OneHot", Tag.MOVES, axes_of_result=True, sized_by_settings=True)
def one_hot(call: OnnxCall, indices: np.ndarray, depth: np.ndarray, values: np.ndarray) -> Any:
    shaped(values, (2,), "values")
    classes = int(scalar(depth, "depth"))
    require(classes > 0, "depth must be positive")
    axis = axis_of(call["axis"], indices.ndim + 1)
    sized((*indices.shape, classes))
    wide = np.expand_dims(indices.astype(np.float64), axis)
    call.leave_open(lambda: ~(np.abs(wide) < 2.0**63))
    whole = np.trunc(wide)
    places = np.arange(classes).reshape(-1, *[1] * (indices.ndim - axis))

    def marked(hot: np.ndarray) -> np.ndarray:
        return np.asarray(values[hot.astype(np.intp).reshape(-1)].reshape(hot.shape))

    if call.version < 11:  # an index must not be negative, and yet one out of range is said to mark nothing
        call.allow(lambda: [marked(whole == places)])
    return marked((whole == places) | (whole + classes == places))


@kernel("ArgMax ArgMin", Trait.EXACT)
def arg_extreme(call: OnnxCall, x: np.ndarray) -> Any:
    axis, keep = axis_of(call["axis"], x.ndim), call.flag("keepdims")
    require(x.shape[axis], "the axis is empty")
    rows, last = np.moveaxis(x, axis, -1), call.flag("select_last_index")
    largest = call.node.op == "ArgMax"

    def place(values: np.ndarray, find: Any = np.argmax) -> np.ndarray:
        return np.asarray(rows.shape[-1] - 1 - find(values[..., ::-1], -1) if last else find(values, -1))

    result = place(rows, np.argmax if largest else np.argmin)
    shape = np.expand_dims(result, axis).shape if keep else result.shape

    def make(picker: Picker, seen: Seen) -> dict[int, np.ndarray]:
        """The index of a NaN, or that of the extreme if NaN is skipped."""
        best = place(rows == (np.fmax if largest else np.fmin).reduce(rows, -1, keepdims=True))
        allowed = np.isnan(rows) | (np.arange(rows.shape[-1]) == best[..., None])
        actual = None if seen[0] is None else seen[0].reshape(result.shape)
        return {0: one_index(picker, result, allowed, actual).reshape(shape)}

    if call.floats:
        choose(call, make)
    return result.reshape(shape)


def _top(picker: Picker, keys: np.ndarray, k: int, ordered: bool, shown: Any, named: Any) -> np.ndarray:
    """Indices of each row's `k` least keys, given the backend's keys and indices where they are known.

    A NaN may stand anywhere among them, and the numbers beside it are still the least. The tie-breaker is a
    rule for the order, and so holds only if they are `ordered`.
    """
    order = np.argsort(keys, kind="stable")  # with NaN last
    lost = np.asarray(keys != keys).sum(-1, keepdims=True)
    if named is not None or shown is not None:
        gaps = np.asarray(shown != shown if named is None else take(keys != keys, named))
    else:
        gaps = np.arange(k) < lost * picker.among((lost > 0) + 1)
    numbers = keys.shape[-1] - lost
    count = gaps.sum(-1, keepdims=True)
    gaps = np.where((count <= lost) & (k - count <= numbers), gaps, np.arange(k) >= numbers)
    indices = take(order, np.where(gaps, numbers + gaps.cumsum(-1), (~gaps).cumsum(-1)) - 1)
    if named is None:
        return indices if ordered else any_order(picker, keys, among_equals(picker, keys, indices), shown)
    if ordered:
        right = (named == indices) | gaps
    else:
        right = same(np.sort(take(keys, named)), np.sort(take(keys, indices)))
    return np.where(selects(keys, named) & right.all(-1, keepdims=True), named, indices)


@kernel("TopK", Trait.EXACT, default_axis=-1)
def top_k(call: OnnxCall, x: np.ndarray, count: Any = None) -> Any:
    axis = axis_of(call["axis"], x.ndim)
    shaped(count, (1,), "K")
    k = call["k"] if count is None else vector(count, "K")[0]
    require(0 <= k <= x.shape[axis], f"cannot take {k} of {x.shape[axis]} elements")
    descending = call.version < 11 or call.flag("largest")
    ordered = call.version < 11 or call.flag("sorted")

    def keys(values: np.ndarray) -> np.ndarray:
        return np.moveaxis((-values if call.floats else ~values) if descending else values, axis, -1)

    def results(indices: np.ndarray) -> list[np.ndarray]:
        indices = np.moveaxis(indices, -1, axis)
        return [np.take_along_axis(x, indices, axis), indices]

    def make(picker: Picker, seen: Seen) -> dict[int, np.ndarray]:
        shown = None if seen[0] is None else keys(seen[0])
        named = None if seen[1] is None else np.moveaxis(seen[1], axis, -1)
        return dict(enumerate(results(_top(picker, keys(x), k, ordered, shown, named))))

    if k:
        choose(call, make)
    return results(np.argsort(keys(x), kind="stable")[..., :k])


@kernel("Unique", Trait.EXACT, Tag.SIZED_BY_VALUES)
def unique(call: OnnxCall, x: np.ndarray) -> Any:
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
