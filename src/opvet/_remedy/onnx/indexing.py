"""Remedies that express an operator which moves elements by computed places, a plain `Gather` and masks."""

from __future__ import annotations

from ..._program import Symbol, dtypes
from .draft import MOST_ELEMENTS, NodeDraft, Term, by_operator, remedy, require, rounding_once
from .values import coordinates, indices_along_axis, wrapped

_FAR = 2**30  # beyond every extent, and safe in a runtime that holds indices in 32 bits


def _flat_places(draft: NodeDraft) -> Term:
    """For a gather or scatter of elements: where each one is in the flattened data."""
    data, indices, *_ = draft.inputs
    along, flat = draft.attribute("axis") % data.rank, draft.constant(0)
    for axis in range(data.rank):
        place = (
            indices_along_axis(draft).cast("int64") if axis == along else draft.places_along(indices, axis)
        )
        flat = flat * draft.count(data, axis) + place
    return flat


def _gathered_slices(draft: NodeDraft, source: Term) -> Term:
    """What GatherND takes from `source`, which has the shape of the node's data."""
    data, indices, *_ = draft.inputs
    batch, places, flat = draft.attribute("batch_dims", 0), coordinates(draft), draft.constant(0)
    depth = batch + indices.fixed(-1)
    for axis in range(depth):
        if axis < batch:
            place = draft.places(draft.count(data, axis)).along(axis, indices.rank - 1)
        else:
            place = places.then("Gather", axis - batch, axis=indices.rank - 1)
        flat = flat * draft.count(data, axis) + place
    shape = draft.constant((-1,)).then("Concat", data.then("Shape").slice(0, depth, None), axis=0)
    return source.then("Reshape", shape).then("Gather", flat)


def _scatter(draft: NodeDraft) -> Term:
    """Compare each element's place with each update's target."""
    data, _, updates = draft.inputs
    require(draft.recorded_size(data) * draft.recorded_size(updates) <= MOST_ELEMENTS)
    places, reduction = draft.places(data.then("Size")), draft.attribute("reduction", "none")
    targets = _gathered_slices(draft, places) if draft.node.op == "ScatterND" else _flat_places(draft)
    hits = places.along(0, 2).equals(targets.then("Reshape", (-1,)))
    old, new = data.then("Reshape", (-1, 1)), updates.then("Reshape", (-1,))
    if reduction == "none":
        numbers = hits.choose(draft.places(updates.then("Size")) + data.then("Size"), 0)
        last = places.along(0, 2).then("Concat", numbers, axis=1).then("ReduceMax", axes=(1,))
        return data.then("Reshape", (-1,)).then("Concat", new, axis=0).then("Gather", last).shaped_as(data)
    op = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}.get(reduction)
    require(op)
    terms = hits.choose(new, {"add": 0, "mul": 1}.get(reduction, old))
    return old.then("Concat", terms, axis=1).then(str(op), axes=(1,)).shaped_as(data)


def _axes(draft: NodeDraft, count: int) -> list[int]:
    given = draft.setting("axes")
    return [axis % draft.inputs[0].rank for axis in (draft.listed(given) if given else range(count))]


def _pad(draft: NodeDraft) -> Term:
    x, pads, mode = draft.inputs[0], draft.setting("pads"), draft.attribute("mode")
    value = draft.inputs[2] if len(draft.inputs) > 2 else draft.constant(draft.attribute("value"), x.dtype)
    require(pads and x.dtype != "string")
    assert pads
    result: Term = x
    axes = _axes(draft, x.rank)
    for index, axis in enumerate(axes):
        before, after = (pads.then("Gather", place) for place in (index, index + len(axes)))
        if draft.known(before) == 0 and draft.known(after) == 0:
            continue
        count = draft.count(x, axis)
        at = draft.places(count + before + after) - before
        low, high = (-before).clamped(0, None), count - 1 + after.clamped(None, 0)
        if mode == "constant":  # the value becomes one more element of the axis
            own = draft.constant([each == axis for each in range(x.rank)], "bool")
            slab = (value or draft.constant(0, x.dtype)).then("Expand", own.choose(1, result.then("Shape")))
            result, at = result.then("Concat", slab, axis=axis), ((at < low) | (at > high)).choose(count, at)
        elif mode == "reflect":
            at = high - abs(high - low - abs(at - low))
        else:
            at = at.then("Mod", count) if mode == "wrap" else at.clamped(low, high)
        result = result.then("Gather", at, axis=axis)
    return result


def _slice(draft: NodeDraft) -> Term:
    x, starts, ends, steps = draft.inputs[0], *map(draft.setting, ("starts", "ends", "steps"))
    assert starts and ends
    result: Term = x
    for index, axis in enumerate(_axes(draft, starts.fixed(0))):
        count = draft.count(x, axis)
        start, end, step = (
            given.then("Gather", index).cast("int64").clamped(-_FAR, _FAR) if given else draft.constant(1)
            for given in (starts, ends, steps)
        )
        back = (step < 0).cast("int64")
        start, end = (wrapped(each, count).clamped(-back, count - back) for each in (start, end))
        result = result.then("Gather", draft.op("Range", start, end, step), axis=axis)
    return result


def _diagonals(draft: NodeDraft) -> Term:
    """The diagonal that each element of a matrix is on, with 0 for the main one."""
    x = draft.inputs[0]
    return draft.places_along(x, -1) - draft.places_along(x, -2)


def _triangle(draft: NodeDraft) -> Term:
    (x, k), diagonals = draft.inputs, _diagonals(draft)
    k = k.clamped(-_FAR, _FAR) if k else 0
    return (diagonals < k if draft.attribute("upper") else diagonals > k).choose(0, x)


def _eye(draft: NodeDraft) -> Term:
    dtype = draft.attribute("dtype", Symbol("dtype", draft.inputs[0].dtype)).name
    return _diagonals(draft).equals(draft.attribute("k")).cast(dtype)


def _one_hot(draft: NodeDraft) -> Term:
    indices, depth, values = draft.inputs
    axis, count = draft.attribute("axis") % (indices.rank + 1), depth.cast("int64").then("Reshape", ())
    wanted = wrapped(indices.cast("int64"), count).then("Unsqueeze", axes=(axis,))
    return values.then(
        "Gather", wanted.equals(draft.places(count).along(axis, indices.rank + 1)).cast("int64")
    )  # type: ignore[no-any-return]


def _reversed_sequences(draft: NodeDraft) -> Term:
    (x, lengths), axis = draft.inputs, draft.attribute("time_axis")
    time, ends = draft.places_along(x, axis), lengths.along(1 - axis, x.rank)
    places = (time < ends).choose(ends - 1 - time, time).then("Expand", x.then("Shape"))
    return draft.op("GatherElements", x, places, axis=axis)


def _compress(draft: NodeDraft) -> Term:
    (x, condition), axis = draft.inputs, draft.attribute("axis")
    places = condition.then("NonZero").then("Reshape", (-1,))
    return draft.op("Gather", x.then("Reshape", (-1,)) if axis is None else x, places, axis=axis)


def _range(draft: NodeDraft) -> Term:
    start, limit, delta = (x.then("Reshape", ()) for x in draft.inputs)
    if dtypes.is_float(start.dtype):
        count = ((limit - start) / delta).then("Ceil")
    else:
        count = (limit - start + delta - (delta > 0).cast(delta.dtype) * 2 + 1) / delta
    return draft.places(count.cast("int64").clamped(0, None)).cast(start.dtype) * delta + start


def _shape(draft: NodeDraft) -> Term:
    (x,), start, end = draft.inputs, draft.attribute("start", 0), draft.attribute("end")
    require(start or end is not None)
    return draft.op("Shape", x).slice(0, *slice(start, end).indices(x.rank)[:2])


REMEDIES = (
    by_operator(
        "gather by computed places",
        16,
        {
            "GatherElements": lambda d: d.inputs[0].then("Reshape", (-1,)).then("Gather", _flat_places(d)),
            "GatherND": lambda draft: _gathered_slices(draft, draft.inputs[0]),
            "Pad": _pad,
            "Slice": _slice,
            "OneHot": _one_hot,
            "ReverseSequence": _reversed_sequences,
            "Compress": _compress,
            "Shape": _shape,
        },
    ),
    by_operator("compute from the places", 16, {"Trilu": _triangle, "EyeLike": _eye, "Range": _range}),
    remedy("scatter by comparing places", 50, rounding_once(_scatter), ["ScatterElements", "ScatterND"]),
)
