"""Remedies that express a norm, product or window by simpler operators."""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from ..._dialects import Tag
from ..._dialects.onnx import tagged
from ..._program import dtypes
from .draft import MOST_ELEMENTS, NodeDraft, Term, by_operator, remedy, require
from .padding import SlidingWindow, counted_cells, cropped, lowest, stated_window, transposed_crop, window_of
from .values import normalised_axes, softmax_axes

_MOST_TAPS = 128


def _rows(draft: NodeDraft) -> Term:
    """A softmax along the last axis of a matrix, which means the same in every opset."""
    (x,), axes = draft.inputs, softmax_axes(draft)
    require(x.rank != 2 or axes != (1,))
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    moved = x if order == sorted(order) else x.then("Transpose", perm=order)
    result = draft.again(moved.then("Flatten", axis=x.rank - len(axes)), axis=1).shaped_as(moved)
    return result if moved is x else result.then("Transpose", perm=np.argsort(order).tolist())


def _broadcast(draft: NodeDraft) -> Term:
    inputs = draft.inputs
    require(draft.node.op != "Clip" and len(inputs) > 1)
    require(len({x.shape for x in inputs}) > 1 or None in inputs[0].shape)
    shape = reduce(lambda first, other: first.then("Expand", other.then("Shape")), inputs).then("Shape")
    return draft.again(*(x.then("Expand", shape) for x in inputs))


def _softmax(draft: NodeDraft) -> Term:
    (x,), axes = draft.inputs, softmax_axes(draft)
    shifted = x - x.then("ReduceMax", axes=axes)
    powers = shifted.then("Exp")
    total = powers.then("ReduceSum", axes=axes)
    return powers / total if draft.node.op == "Softmax" else shifted - total.then("Log")


def _normalised(draft: NodeDraft) -> Term:
    (x, scale, bias), axes = draft.inputs, normalised_axes(draft)
    centred = x - x.then("ReduceMean", axes=axes)
    variance = (centred * centred).then("ReduceMean", axes=axes)
    unit = centred * (variance + draft.attribute("epsilon")).then("Sqrt").then("Reciprocal")
    if draft.node.op == "InstanceNormalization":
        scale, bias = scale.by_channel(x.rank), bias.by_channel(x.rank)
    return unit * scale + bias if bias else unit * scale


def _batch_norm(draft: NodeDraft) -> Term:
    require(not draft.attribute("training_mode"))
    x, *others = draft.inputs
    scale, bias, mean, variance = (other.cast(x.dtype).by_channel(x.rank) for other in others)
    return (x - mean) * (scale / (variance + draft.attribute("epsilon")).then("Sqrt")) + bias


def _lp_normalised(draft: NodeDraft) -> Term:
    (x,), axes = draft.inputs, (draft.attribute("axis") % draft.inputs[0].rank,)
    norm = x.then("ReduceL1" if draft.attribute("p") == 1 else "ReduceL2", axes=axes)
    return norm.equals(0).choose(0, x / norm)


def _response_normalised(draft: NodeDraft) -> Term:
    (x,), size = draft.inputs, draft.attribute("size")
    require(size <= _MOST_TAPS)
    before, after = ((0, amount, *(0,) * (x.rank - 2)) for amount in ((size - 1) // 2, size // 2))
    squares = (x * x).padded(before, after)
    total = reduce(Term.__add__, (squares.slice(1, start, start + 1 - size or None) for start in range(size)))
    level = total * (draft.attribute("alpha") / size) + draft.attribute("bias")
    return x / level.then("Pow", draft.constant(draft.attribute("beta"), x.dtype))


def _einsum(draft: NodeDraft) -> Term:
    """Give each operand an axis for every index, multiply them, and sum."""
    left, arrow, right = draft.attribute("equation").replace(" ", "").partition("->")
    pairs = list(zip(left.split(","), draft.inputs, strict=True))
    batch = string.digits[: max(x.rank + 3 - len(term) if "..." in term else 0 for term, x in pairs)]
    once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
    kept = right.replace("...", batch) if arrow else batch + "".join(once)
    order = list(dict.fromkeys(kept + left.replace(",", "").replace("...", batch)))
    factors = []
    extents: dict[str, int | None] = {}
    for term, x in pairs:
        letters = list(term.replace("...", batch))
        require(len(letters) == x.rank)
        extents |= dict(zip(letters, x.shape, strict=True))
        for axis in reversed(range(len(letters))):  # a repeated index takes the diagonal
            if (first := letters.index(letters[axis])) < axis:
                places = draft.places(x.then("Shape").then("Gather", axis))
                on = places.along(axis, len(letters)).equals(places.along(first, len(letters)))
                x = on.choose(x, 0).then("ReduceSum", axes=(axis,), keepdims=0)
                del letters[axis]
        if letters != sorted(letters, key=order.index):
            x = x.then("Transpose", perm=[letters.index(letter) for letter in order if letter in letters])
        missing = [axis for axis, letter in enumerate(order) if letter not in letters]
        factors.append(x.then("Unsqueeze", axes=missing) if missing else x)
    require(math.prod(extent or 1 for extent in extents.values()) <= MOST_ELEMENTS)
    product, summed = reduce(Term.__mul__, factors), range(len(kept), len(order))
    return product.then("ReduceSum", axes=summed, keepdims=0) if summed else product


def _matmul_swapped(draft: NodeDraft) -> Term:
    a, b = draft.inputs
    require(min(a.rank, b.rank) > 1)
    return draft.again(b.swapped(-1, -2, b.rank), a.swapped(-1, -2, a.rank)).swapped(
        -1, -2, max(a.rank, b.rank)
    )


def _matmul_summed(draft: NodeDraft) -> Term:
    a, b = draft.inputs
    if b.rank == 1:
        return (a * b).then("ReduceSum", axes=(a.rank - 1,), keepdims=0)
    require(draft.recorded_size(a) * (b.shape[-1] or 1) <= MOST_ELEMENTS)
    left = a.then("Unsqueeze", axes=(a.rank,))
    if a.rank == 1:
        return (left * b).then("ReduceSum", axes=(b.rank - 2,), keepdims=0)
    products = left * b.then("Unsqueeze", axes=(b.rank - 2,))
    return products.then("ReduceSum", axes=(max(a.rank, b.rank) - 1,), keepdims=0)


def _taps(padded: Term, window: SlidingWindow) -> Iterator[tuple[Sequence[int], Term]]:
    """For each position in the kernel, the elements that it is multiplied with as the window slides."""
    require(math.prod(window.kernel) <= _MOST_TAPS)
    for place in itertools.product(*map(range, window.kernel)):
        seen = padded
        for axis, index in enumerate(place):
            start = index * window.dilations[axis]
            seen = seen.slice(2 + axis, start, start + 1 - window.spans[axis] or None, window.strides[axis])
        yield place, seen


def _convolution(draft: NodeDraft) -> Term:
    (x, w, bias), window, groups = draft.inputs, window_of(draft), draft.attribute("group")
    depthwise = w.fixed(0) == groups and w.fixed(1) == 1
    require(depthwise or math.prod(window.kernel) > 1 or max(window.strides) > 1)
    terms = []
    for place, seen in _taps(window.pad(x), window):
        tap = w
        for axis, index in enumerate(place):
            tap = tap.slice(2 + axis, index, index + 1)
        terms.append(seen * tap.by_channel(x.rank) if depthwise else seen.then("Conv", tap, group=groups))
    return reduce(Term.__add__, [*terms, bias.by_channel(x.rank)] if bias else terms)


def _convolution_transposed(draft: NodeDraft) -> Term:
    """A plain convolution, by the flipped kernel, of the input with zeros between its elements."""
    (x, w, bias), groups, window = draft.inputs, draft.attribute("group"), stated_window(draft)
    spread, flipped, kernel = x, w, window.kernel
    for axis, stride in enumerate(window.strides, 2):
        flipped = flipped.then("Gather", np.arange(kernel[axis - 2])[::-1], axis=axis)
        if stride > 1:
            zeros = [(stride - 1) * (each == axis + 1) for each in range(x.rank + 1)]
            shape = spread.then("Shape") * [stride if each == axis else 1 for each in range(x.rank)]
            spread = spread.then("Unsqueeze", axes=(axis + 1,)).padded((0,) * len(zeros), zeros)
            spread = spread.then("Reshape", shape).slice(axis, 0, 1 - stride)
    by_group = flipped.then("Reshape", (groups, w.fixed(0) // groups, w.fixed(1), -1))
    weight = by_group.then("Transpose", perm=(0, 2, 1, 3)).then("Reshape", (groups * w.fixed(1), -1, *kernel))
    reach = [span - 1 for span in window.spans]
    full = spread.then("Conv", weight, group=groups, dilations=window.dilations, pads=reach * 2)
    return cropped(full, *transposed_crop(draft), bias)


def _max_pool(draft: NodeDraft) -> list[Term]:
    (x,), window = draft.inputs, window_of(draft)
    values = [seen for _, seen in _taps(window.pad(x, lowest(x.dtype)), window)]
    if draft.wanted == 1:
        return [draft.op("Max", *values)]
    within, plane = draft.constant(0), draft.constant(1)
    for axis in range(2, x.rank)[:: 1 if draft.attribute("storage_order") else -1]:
        within, plane = within + draft.places_along(x, axis) * plane, plane * draft.count(x, axis)
    places = [seen for _, seen in _taps(window.pad(within.then("Unsqueeze", axes=(0, 1)), -1), window)]
    best, index = values[0], places[0].then("Expand", values[0].then("Shape"))
    for value, place in zip(values[1:], places[1:], strict=True):
        better = (value > best) | value.then("IsNaN") if dtypes.is_float(x.dtype) else value > best
        wins = (better | (index < 0)) & (place > -1)
        best, index = wins.choose(value, best), wins.choose(place, index)
    return [best, index + (draft.places_along(x, 0) * draft.count(x, 1) + draft.places_along(x, 1)) * plane]


def _norm_pool(draft: NodeDraft) -> Term:
    (x,), p = draft.inputs, draft.attribute("p")
    powers = abs(x).then("Pow", draft.constant(p, x.dtype))
    if draft.node.op == "GlobalLpPool":
        total = powers.then("ReduceSum", axes=range(2, x.rank))
    else:
        window = window_of(draft)
        total = reduce(Term.__add__, (seen for _, seen in _taps(window.pad(powers), window)))
    return total.then("Pow", draft.constant(1 / p, x.dtype))


def _average_pool(draft: NodeDraft) -> Term:
    (x,), window = draft.inputs, window_of(draft)
    total, count = (
        reduce(Term.__add__, (seen for _, seen in _taps(padded, window)))
        for padded in (window.pad(x), counted_cells(draft))
    )
    return total / count


def _global_pool(draft: NodeDraft) -> Term:
    (x,) = draft.inputs
    return x.then("ReduceMax" if "Max" in draft.node.op else "ReduceMean", axes=range(2, x.rank))


REMEDIES = (
    remedy("work on the rows of a matrix, where all opsets agree", 4, _rows, tagged(Tag.SOFTMAX)),
    remedy("broadcast explicitly", 7, _broadcast, tagged(Tag.ELEMENTWISE)),
    remedy("multiply the transposes", 14, _matmul_swapped, ["MatMul"]),
    by_operator(
        "decompose into simpler operators",
        16,
        {
            "Softmax LogSoftmax": _softmax,
            "LayerNormalization InstanceNormalization": _normalised,
            "BatchNormalization": _batch_norm,
            "LpNormalization": _lp_normalised,
            "LRN": _response_normalised,
            "LpPool GlobalLpPool": _norm_pool,
            "GlobalAveragePool GlobalMaxPool": _global_pool,
            "ConvTranspose": _convolution_transposed,
        },
        widen=True,
    ),
    by_operator(
        "take the kernel a tap at a time",
        45,
        {"Conv": _convolution, "MaxPool": _max_pool, "AveragePool": _average_pool},
        widen=True,
    ),
    by_operator(
        "multiply elementwise and sum", 50, {"MatMul": _matmul_summed, "Einsum": _einsum}, widen=True
    ),
)
