"""Remedies that express resizing, sampling and Fourier transforms as products with computed weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

from ..._program import dtypes
from .draft import FLOATS, NodeDraft, Term, by_operator, require

_REACH = {"linear": 1, "cubic": 2}  # how many elements to each side of a sample have a weight


def _weights(mode: str, distance: Term, a: float) -> Term:
    if mode == "linear":
        return (1 - distance).clamped(0, None)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return (distance < 1).choose(near, (distance < 2).choose(far, 0))


def _scalings(draft: NodeDraft, axes: list[int]) -> Iterator[tuple[Term, Term, Term]]:
    """For each axis, in float32: the extent of the result, and the scale as a numerator and a denominator."""
    x = draft.inputs[0]
    others: list[Any] = [each if each and each.shape != (0,) else None for each in draft.inputs[1:]]
    scales: Any
    sizes: Any
    scales, sizes = others[1:] or (
        others[0] if others else draft.constant(draft.attribute("scales"), "float32"),
        None,
    )
    extents = [draft.count(x, axis).cast("float32") for axis in axes]
    given = [(scales or sizes).cast("float32").then("Gather", index) for index in range(len(axes))]
    policy = draft.attribute("keep_aspect_ratio_policy", "stretch")
    top, bottom = given[0], extents[0]
    for size, extent in zip(given, extents, strict=True) if sizes and policy != "stretch" else ():
        wins = size * bottom < top * extent if policy == "not_larger" else size * bottom > top * extent
        top, bottom = wins.choose(size, top), wins.choose(extent, bottom)
    for own, extent in zip(given, extents, strict=True):
        if scales:
            yield (extent * own).then("Floor"), own, draft.constant(1, "float32")
        elif policy == "stretch":
            yield own, own, extent
        else:
            yield (extent * top / bottom + 0.5).then("Floor"), top, bottom


def _coordinates(transform: str, at: Term, extent: Term, count: Term, top: Term, bottom: Term) -> Term:
    """Where the results at these places lie in the input. One division keeps ties exact."""
    if transform in ("align_corners", "tf_crop_and_resize"):
        return at * (extent - 1) / (count - 1).clamped(1, None)
    if transform in ("asymmetric", "tf_half_pixel_for_nn"):
        return (at if transform == "asymmetric" else at + 0.5) * bottom / top
    centre = (at + 0.5) * bottom / top - 0.5
    if transform == "half_pixel_symmetric":
        return centre + (extent - count * bottom / top) * 0.5
    return (count > 1).choose(centre, 0) if transform == "pytorch_half_pixel" else centre


def _nearest(draft: NodeDraft, at: Term) -> Term:
    rounding = draft.attribute("nearest_mode", "floor")
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    return (at + shift).then("Ceil" if rounding in ("round_prefer_floor", "ceil") else "Floor")


def _taps(draft: NodeDraft, at: Term, extent: Term, scale: Term) -> tuple[Term, Term]:
    """The places that each result reads, with their weights: two matrices with a row for each result."""
    mode, antialias = draft.attribute("mode"), draft.attribute("antialias")
    squeeze = scale.clamped(None, 1) if antialias else draft.constant(1, "float32")
    reach, at = (_REACH[mode] / squeeze).then("Ceil"), at.along(0, 2)
    taps = at.then("Floor") + (draft.places((2 * reach).cast("int64")).cast("float32") + 1 - reach)
    weights = _weights(mode, abs(taps - at) * squeeze, draft.attribute("cubic_coeff_a", 0))
    if draft.attribute("exclude_outside"):
        weights = ((taps < 0) | (taps > extent - 1)).choose(0, weights)
    if antialias or draft.attribute("exclude_outside"):
        total = weights.then("ReduceSum", axes=(1,))
        weights = weights / total.equals(0).choose(1, total)
    # A tap without weight must not bring in an infinity from elsewhere.
    return (abs(weights) > 0).choose(taps, at.then("Floor")), weights


def _resize(draft: NodeDraft) -> Term:
    x, nearest = draft.inputs[0], draft.attribute("mode") == "nearest"
    transform = draft.attribute("coordinate_transformation_mode", "asymmetric")
    axes = [axis % x.rank for axis in draft.attribute("axes", range(x.rank))]
    y: Term = x if nearest or x.dtype in FLOATS else x.cast("float32")
    outside = []
    for index, (axis, (count, top, bottom)) in enumerate(zip(axes, _scalings(draft, axes), strict=True)):
        if draft.known(top - bottom) == 0 and not transform.startswith("tf_"):
            continue
        extent = draft.count(x, axis).cast("float32")
        at = _coordinates(
            transform, draft.places(count.cast("int64")).cast("float32"), extent, count, top, bottom
        )
        if transform == "tf_crop_and_resize":
            start, end = (
                draft.inputs[1].cast("float32").then("Gather", each) for each in (index, index + len(axes))
            )
            at = start * (extent - 1) + (count > 1).choose(at, (extent - 1) * 0.5) * (end - start)
            outside.append(((at < 0) | (at > extent - 1)).along(axis, x.rank))
        places, weights = (_nearest(draft, at), None) if nearest else _taps(draft, at, extent, top / bottom)
        y = y.then("Gather", places.clamped(0, extent - 1).cast("int64"), axis=axis)
        if weights:
            weights = weights.then("Reshape", (0, 0, *(1,) * (x.rank - 1 - axis))).cast(y.dtype)
            y = (y * weights).then("ReduceSum", axes=(axis + 1,), keepdims=0)
    for mask in outside:
        y = mask.choose(draft.attribute("extrapolation_value"), y)
    return y if y.dtype == x.dtype else y.then("Round").clamped(*dtypes.integer_range(x.dtype)).cast(x.dtype)


def _grid_taps(draft: NodeDraft, unit: Term, extent: Term) -> list[tuple[Term, Term]]:
    """The places along one axis that each sample reads, with their weights. `unit` runs from 0 to 1."""
    mode, padding = draft.attribute("mode").removeprefix("bi"), draft.attribute("padding_mode")
    margin = 0 if draft.attribute("align_corners") else 0.5
    span = extent - 1 + 2 * margin

    def bounded(at: Term) -> Term:
        if padding == "reflection":
            period, at = 2 * span.clamped(1, None), at + margin
            at = abs(at - (at / period).then("Round") * period) - margin
        return at if padding == "zeros" else at.clamped(0, extent - 1)

    at = unit * span - margin
    at = at if mode == "cubic" else bounded(at)
    if mode == "nearest":
        taps = [(at.then("Round"), draft.constant(1, at.dtype))]
    else:
        places = [at.then("Floor") + step for step in range(1 - _REACH[mode], 1 + _REACH[mode])]
        taps = [(bounded(p) if mode == "cubic" else p, _weights(mode, abs(p - at), -0.75)) for p in places]
    return [
        (p.clamped(0, extent - 1).cast("int64"), ((p < 0) | (p > extent - 1)).choose(0, w)) for p, w in taps
    ]


def _grid_sample(draft: NodeDraft) -> Term:
    x, grid = draft.inputs
    require(x.dtype in FLOATS)
    rank, planes = x.rank - 2, x.then("Shape").slice(0, 0, 2)
    units = (grid.cast(x.dtype).then("Reshape", (0, 1, -1, rank)) + 1) * 0.5
    counts = [draft.count(x, 2 + axis) for axis in range(rank)]
    axes = [
        _grid_taps(draft, units.then("Gather", rank - 1 - axis, axis=3), count.cast(x.dtype))
        for axis, count in enumerate(counts)
    ]
    image, each_channel, terms = x.then("Reshape", (0, 0, -1)), planes.then("Concat", (1,), axis=0), []
    for taps in itertools.product(*axes):
        flat, weight = taps[0]
        for (place, factor), count in zip(taps[1:], counts[1:], strict=True):
            flat, weight = flat * count + place, weight * factor
        terms.append(image.then("GatherElements", flat.then("Expand", each_channel), axis=2) * weight)
    shape = planes.then("Concat", grid.then("Shape").slice(0, 1, -1), axis=0)
    return reduce(Term.__add__, terms).then("Reshape", shape)  # type: ignore[no-any-return]


def _transformed(draft: NodeDraft, parts: list[Term], rank: int, count: Term, points: Term) -> Term:
    """The transform along the last axis, of extent `count`, of a real part and perhaps an imaginary one."""
    inverse, onesided, dtype = draft.attribute("inverse"), draft.attribute("onesided"), parts[0].dtype
    rows = draft.places(count).along(0, 2)
    turns = (rows * draft.places(points / 2 + 1 if onesided and not inverse else points)).then("Mod", points)
    real = dtype if draft.known(turns) is None else "float64"
    angles = turns.cast(real) * (2 * math.pi if inverse else -2 * math.pi) / points.cast(real)
    weights = (rows < points).cast(real) / (points.cast(real) if inverse else 1)
    if inverse and onesided:  # each bin between the ends stands for its mirror image too
        weights = ((rows > 0) & (2 * rows < points)).choose(2 * weights, weights)
    cosine, sine = ((angles.then(op) * weights).cast(dtype) for op in ("Cos", "Sin"))
    results = [parts[0].then("MatMul", cosine), parts[0].then("MatMul", sine)]
    if len(parts) == 2:
        results = [results[0] - parts[1].then("MatMul", sine), results[1] + parts[1].then("MatMul", cosine)]
    kept = results[: 1 if inverse and onesided else 2]
    return draft.op("Concat", *(each.then("Unsqueeze", axes=(rank,)) for each in kept), axis=rank)


def _fourier(draft: NodeDraft) -> Term:
    (x, length, *_), given = draft.inputs, draft.setting("axis")
    axis, last = (draft.listed(given)[0] if given else -2) % x.rank, x.rank - 1
    count, moved = draft.count(x, axis), x.swapped(axis, -2, x.rank)
    usual = 2 * (count - 1) if draft.attribute("inverse") and draft.attribute("onesided") else count
    parts = [moved.then("Gather", part, axis=last) for part in range(x.fixed(last))]
    points = length.cast("int64").then("Reshape", ()) if length else usual
    return _transformed(draft, parts, last, count, points).swapped(axis, -2, x.rank)


def _short_time_fourier(draft: NodeDraft) -> Term:
    x, step, window, length = draft.inputs
    step, count = step.cast("int64").then("Reshape", ()), draft.count(x, 1)
    points = (
        length.cast("int64").then("Reshape", ()) if length else draft.count(window, 0) if window else count
    )
    places = (draft.places((count - points) / step + 1) * step).along(0, 2) + draft.places(points)
    parts = [x.then("Gather", part, axis=2) for part in range(x.fixed(2))] if x.rank == 3 else [x]
    frames = [part.then("Gather", places, axis=1) for part in parts]
    return _transformed(draft, [each * window if window else each for each in frames], 3, points, points)


REMEDIES = (
    by_operator(
        "multiply by computed weights",
        20,
        {
            "Resize Upsample": _resize,
            "GridSample": _grid_sample,
            "DFT": _fourier,
            "STFT": _short_time_fourier,
        },
        widen=True,
    ),
)
