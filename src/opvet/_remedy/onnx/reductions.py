"""Remedies that express a reduction, a scan or a search for extremes by simpler operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from ..._dialects import Tag
from ..._dialects.onnx import tagged
from ..._program import dtypes
from .draft import MOST_ELEMENTS, NodeDraft, Term, by_operator, remedy, require, rounding_once
from .padding import lowest
from .values import softmax_axes

_PAIRWISE = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
_SCANS = {"CumSum": ("Add", 0), "CumProd": ("Mul", 1)}  # the step, and the value that it starts from
_SHORT_ROW = 256  # in which every element may be compared with every other
_MOST_ROUNDS = 128


def reduced_axes(draft: NodeDraft) -> list[int]:
    """The axes that a reduction reduces, in rising order. Raises Unfit if they arrive at run time."""
    rank, given = draft.inputs[0].rank, draft.setting("axes")
    axes = draft.listed(given) if given and given.shape != (0,) else []
    return sorted(
        axis % rank for axis in axes or range(0 if draft.attribute("noop_with_empty_axes") else rank)
    )


def _reduced(draft: NodeDraft, op: str, x: Term, **changed: int) -> Term:
    """Reduce `x` by another operator, along the same axes as the node."""
    given = draft.setting("axes")
    axes = given if given and draft.known(given) is None and given.fixed(0) else reduced_axes(draft)
    return x.then(op, axes=axes, **{"keepdims": draft.attribute("keepdims"), **changed}) if axes else x


def _reduction(draft: NodeDraft) -> Term:
    x, op = draft.inputs[0], draft.node.op
    if op in _PAIRWISE:  # with its axes spelt out
        return _reduced(draft, op, x)
    if op == "ReduceLogSumExp":
        top = _reduced(draft, "ReduceMax", x, keepdims=1)
        shift = (abs(top) < math.inf).choose(top, 0)
        total = _reduced(draft, "ReduceSum", (x - shift).then("Exp"))
        return total.then("Log") + shift.shaped_as(total)
    terms = abs(x) if op == "ReduceL1" else x * x if op in ("ReduceL2", "ReduceSumSquare") else x
    total = _reduced(draft, "ReduceSum", terms)
    if op == "ReduceMean":
        return total / (x.then("Size") / total.then("Size").clamped(1, None)).cast(x.dtype)
    last = {"ReduceL2": "Sqrt", "ReduceLogSum": "Log"}.get(op)
    return (
        total.cast(x.dtype if dtypes.is_float(x.dtype) else "float32").then(last).cast(x.dtype)
        if last
        else total
    )


def _by_axis(draft: NodeDraft, reduce_axis: Callable[[NodeDraft, Term, int], Term]) -> Term:
    x, axes = draft.inputs[0], reduced_axes(draft)
    for axis in axes:
        x = reduce_axis(draft, x, axis)
    result: Term = x.then("Squeeze", axes=axes) if axes and not draft.attribute("keepdims") else x
    return result


def _halving(draft: NodeDraft, x: Term, axis: int) -> Term:
    extent = draft.inputs[0].fixed(axis)
    require(extent)
    while extent > 1:
        half = extent // 2
        pairs = x.slice(axis, 0, half).then(_PAIRWISE[draft.node.op], x.slice(axis, half, 2 * half))
        x = pairs.then("Concat", x.slice(axis, 2 * half, None), axis=axis) if extent % 2 else pairs
        extent -= half
    return x


def _times_ones(draft: NodeDraft, x: Term, axis: int) -> Term:
    first = draft.inputs[0]
    ones = draft.constant(1, x.dtype).then("Expand", first.extent(axis).then("Concat", (1,), axis=0))
    return x.swapped(axis, -1, first.rank).then("MatMul", ones).swapped(axis, -1, first.rank)


def _scan(draft: NodeDraft, doubling: bool) -> Term:
    """Flip and shift round a plain scan, which is the kernel's or made of elementwise steps."""
    (x, given), (step, start) = draft.inputs, _SCANS[draft.node.op]
    require(doubling or draft.attribute("reverse") or draft.attribute("exclusive"))
    rank, axis = x.rank, draft.listed(given)[0] % x.rank
    count = draft.count(x, axis)

    def flipped(y: Term) -> Term:
        return (
            y.then("Gather", count - 1 - draft.places(count), axis=axis) if draft.attribute("reverse") else y
        )

    def shifted(y: Term, by: int) -> Term:
        return y.padded([by * (each == axis) for each in range(rank)], [0] * rank, start).slice(axis, 0, -by)

    y = shifted(flipped(x), 1) if draft.attribute("exclusive") else flipped(x)
    if not doubling:
        return flipped(draft.again(y, given, reverse=None, exclusive=None))
    for power in range(max(x.fixed(axis) - 1, 0).bit_length()):
        y = y.then(step, shifted(y, 2**power))
    return flipped(y)


def _keys(x: Term, largest: bool) -> Term:
    """Values without NaN whose greatest is at the place of the largest, or of the smallest, of `x`."""
    if dtypes.is_float(x.dtype):
        return x.then("IsNaN").choose(math.inf, x if largest else -x)
    return x if largest else sum(dtypes.integer_range(x.dtype)) - x


def _first_greatest(keys: Term, places: Term, axis: int, free: Term | None = None) -> Term:
    """The least of `places` at which a row's keys are greatest, among those that are `free`."""
    best = (free.choose(keys, lowest(keys.dtype)) if free else keys).then("ReduceMax", axes=(axis,))
    beaten = (keys < best) | ~free if free else keys < best
    return beaten.choose(places.then("Size"), places).then("ReduceMin", axes=(axis,))


def _arg_extreme(draft: NodeDraft) -> Term:
    (x,) = draft.inputs
    axis, keys = draft.attribute("axis") % x.rank, _keys(x, draft.node.op == "ArgMax")
    places = draft.places_along(x, axis)
    if draft.attribute("select_last_index"):
        index = -_first_greatest(keys, -places, axis)
    else:
        index = _first_greatest(keys, places, axis)
    return index if draft.attribute("keepdims") else index.then("Squeeze", axes=(axis,))


def _hardmax(draft: NodeDraft) -> Term:
    (x,), axes = draft.inputs, softmax_axes(draft)
    require(len(axes) == 1)
    places = draft.places_along(x, axes[0])
    return places.equals(_first_greatest(_keys(x, True), places, axes[0])).cast(x.dtype)


def _top(draft: NodeDraft) -> list[Term]:
    """Count the elements that come before each one. In long rows, take the greatest one at a time."""
    x, k = draft.inputs[0], draft.setting("k") or draft.inputs[1]
    axis, rank, keys = draft.attribute("axis") % x.rank, x.rank, _keys(x, draft.attribute("largest", 1))
    extent, rounds = x.shape[axis], draft.known(k)
    if rounds is not None and 0 < rounds.item() <= _MOST_ROUNDS and (extent is None or extent > _SHORT_ROW):
        places, found, free = draft.places_along(x, axis), [], None
        for _ in range(rounds.item()):
            found.append(_first_greatest(keys, places, axis, free))
            free = free & ~places.equals(found[-1]) if free else ~places.equals(found[-1])
        indices = draft.op("Concat", *found, axis=axis)
    else:
        require(draft.recorded_size(x) * (extent or _SHORT_ROW) <= MOST_ELEMENTS)
        places, keys = draft.places(draft.count(x, axis)), keys.swapped(axis, -1, rank)
        own, other = (keys.then("Unsqueeze", axes=(each,)) for each in (rank - 1, rank))
        before = (other > own) | (~(other < own) & (places.along(0, 2) < places))
        ranks = before.cast("int64").then("ReduceSum", axes=(rank - 1,))
        wanted = draft.places(k.then("Reshape", ())).along(0, 2)
        indices = ranks.equals(wanted).choose(places, 0).then("ReduceSum", axes=(rank,), keepdims=0)
        indices = indices.swapped(axis, -1, rank)
    return [x.then("GatherElements", indices, axis=axis), indices]


REMEDIES = (
    remedy("reduce by a plainer reduction", 12, rounding_once(_reduction), tagged(Tag.REDUCTION)),
    remedy(
        "sum as a product with ones",
        19,
        rounding_once(partial(_by_axis, reduce_axis=_times_ones)),
        ["ReduceSum"],
    ),
    remedy("reduce by halves", 25, rounding_once(partial(_by_axis, reduce_axis=_halving)), _PAIRWISE),
    remedy("flip and shift explicitly", 5, partial(_scan, doubling=False), _SCANS),
    remedy("scan by elementwise steps", 25, rounding_once(partial(_scan, doubling=True)), _SCANS),
    by_operator(
        "find the extremes by comparing",
        24,
        {"ArgMax ArgMin": _arg_extreme, "Hardmax": _hardmax, "TopK": _top},
    ),
)
