"""Remedies that express a reduction, product, window or gather by simpler operators."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from ..._dialects import Tag
from ..._dialects.onnx import tagged
from ..._dialects.onnx.definitions import definition
from ..._program import Tensor, dtypes
from .draft import NodeDraft, Term, Unfit, by_operator, remedy, require, rounding_once
from .padding import SlidingWindow, counted_cells, cropped, lowest, stated_window, transposed_crop, window_of
from .values import coordinates, indices_along_axis, normalised_axes, softmax_axes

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


def _gemm(draft: NodeDraft) -> Term:
    a, b, c = draft.inputs
    alpha, beta = draft.attribute("alpha"), draft.attribute("beta")
    require("float" in a.dtype or alpha == beta == 1)
    a, b = (x.then("Transpose") if draft.attribute(key) else x for x, key in ((a, "transA"), (b, "transB")))
    product = a.then("MatMul", b)
    product = product if alpha == 1 else product * alpha
    return product + (c if beta == 1 else c * beta) if c and beta else product


def _matmul_swapped(draft: NodeDraft) -> Term:
    def transposed(x: Term, rank: int) -> Term:
        return x.then("Transpose", perm=[*range(rank - 2), rank - 1, rank - 2])

    a, b = draft.inputs
    require(min(a.rank, b.rank) > 1)
    return transposed(draft.again(transposed(b, b.rank), transposed(a, a.rank)), max(a.rank, b.rank))


def _matmul_summed(draft: NodeDraft) -> Term:
    a, b = draft.inputs
    require(min(a.rank, b.rank) > 1)
    products = a.then("Unsqueeze", axes=(a.rank,)) * b.then("Unsqueeze", axes=(b.rank - 2,))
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


def _max_pool(draft: NodeDraft) -> Term:
    (x,), window = draft.inputs, window_of(draft)
    return draft.op("Max", *(seen for _, seen in _taps(window.pad(x, lowest(x.dtype)), window)))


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


def _reduced(draft: NodeDraft, op: str, x: Term, **changed: int) -> Term:
    """Reduce `x` by another operator, along the same axes as the node."""
    _, *given = draft.inputs
    axes = given[0] if given and given[0] else draft.attribute("axes")
    require(not draft.attribute("noop_with_empty_axes"))
    return x.then(op, axes=axes, **{"keepdims": draft.attribute("keepdims"), **changed})


def _reduction(draft: NodeDraft) -> Term:
    x, op = draft.inputs[0], draft.node.op
    require("float" in x.dtype)
    if op in ("ReduceMax", "ReduceMin"):
        return -_reduced(draft, "ReduceMin" if op == "ReduceMax" else "ReduceMax", -x)
    if op == "ReduceLogSumExp":
        top = _reduced(draft, "ReduceMax", x, keepdims=1)
        shift = (abs(top) < math.inf).choose(top, 0)
        total = _reduced(draft, "ReduceSum", (x - shift).then("Exp"))
        return total.then("Log") + shift.shaped_as(total)
    terms = {"ReduceL1": abs(x), "ReduceL2": x * x, "ReduceSumSquare": x * x}.get(op, x)
    total = _reduced(draft, "ReduceSum", terms)
    count = x.then("Size").cast(x.dtype) / total.then("Size").cast(x.dtype)
    results = {"ReduceMean": total / count, "ReduceL2": total.then("Sqrt"), "ReduceLogSum": total.then("Log")}
    return results.get(op, total)


def _gather_elements(draft: NodeDraft) -> Term:
    data, indices = draft.inputs
    along, flat = draft.attribute("axis") % data.rank, draft.constant(0, "int64")
    for axis in range(data.rank):
        if axis == along:
            place = indices_along_axis(draft).cast("int64")
        else:
            if (extent := indices.shape[axis]) is None:
                steps = draft.op("Range", 0, indices.then("Shape").then("Gather", axis), 1)
            else:
                steps = draft.constant(np.arange(extent), "int64")
            place = steps.then("Reshape", (-1, *(1,) * (data.rank - 1 - axis)))
        flat = flat * data.then("Shape").then("Gather", axis) + place
    return data.then("Reshape", (-1,)).then("Gather", flat)


def _gather_nd(draft: NodeDraft) -> Term:
    data, indices = draft.inputs
    require(not draft.attribute("batch_dims"))
    depth, places, flat = indices.fixed(-1), coordinates(draft), draft.constant(0, "int64")
    for axis in range(depth):
        place = places.then("Gather", axis, axis=indices.rank - 1)
        flat = flat * data.then("Shape").then("Gather", axis) + place
    shape = draft.constant((-1,), "int64").then("Concat", data.then("Shape").slice(0, depth, None), axis=0)
    return data.then("Reshape", shape if depth < data.rank else (-1,)).then("Gather", flat)


def _by_definition(draft: NodeDraft) -> list[Term]:
    operands = {}
    for x in filter(None, draft.inputs):
        dynamic = tuple(axis for axis, extent in enumerate(x.shape) if extent is None)
        operands[x.name] = Tensor(tuple(extent or 0 for extent in x.shape), x.dtype, dynamic=dynamic)
    body = definition(draft.node, operands, draft.program.opsets)
    if body is None:
        raise Unfit
    names = {name: name for name in operands}
    names |= {name: draft.constant(x, dtypes.name_of(x.dtype)).name for name, x in body.constants.items()}
    names |= {name: draft.names.fresh(inner.op) for inner in body.nodes for name in inner.outputs}
    draft.nodes += (inner.renamed(names.__getitem__) for inner in body.nodes)
    return [Term(draft, names.get(name, ""), "") for name in draft.node.outputs]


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
            "Gemm": _gemm,
            "GlobalAveragePool GlobalMaxPool": _global_pool,
            " ".join(tagged(Tag.REDUCTION) - {"ReduceSum", "ReduceProd"}): _reduction,
            "GatherElements": _gather_elements,
            "GatherND": _gather_nd,
            "ConvTranspose": _convolution_transposed,
        },
        widen=True,
    ),
    remedy("use ONNX's own definition", 17, rounding_once(_by_definition)),
    by_operator(
        "take the kernel a tap at a time",
        45,
        {"Conv": _convolution, "MaxPool": _max_pool, "AveragePool": _average_pool},
        widen=True,
    ),
    remedy("multiply elementwise and sum", 80, rounding_once(_matmul_summed), ["MatMul"]),
)
