"""Remedies that keep awkward values from a kernel: negative indices, large offsets, infinities and NaN."""

from __future__ import annotations

import math

from ..._dialects import Tag
from ..._dialects.onnx import tagged
from ..._dialects.onnx.definitions import counts_axes_in_result
from ..._program import dtypes
from .draft import HALVES, NodeDraft, Term, by_operator, remedy, require, rounding_once

_FLOATS = (*HALVES, "float32", "float64")


def softmax_axes(draft: NodeDraft) -> tuple[int, ...]:
    """The axes that a softmax normalises. Before opset 13, those are all from `axis` on."""
    rank = draft.inputs[0].rank
    require(rank)
    axis = draft.attribute("axis") % rank
    return (axis,) if draft.opset >= 13 else tuple(range(axis, rank))


def normalised_axes(draft: NodeDraft) -> tuple[int, ...]:
    """The axes over which a layer or instance normalisation takes its statistics."""
    rank = draft.inputs[0].rank
    return tuple(range(draft.attribute("axis", 2) % rank, rank))


def _less_maximum(draft: NodeDraft) -> Term:
    (x,) = draft.inputs
    return draft.again(x - x.then("ReduceMax", axes=softmax_axes(draft)))


def _centred(draft: NodeDraft) -> Term:
    x, *others = draft.inputs
    return draft.again(x - x.then("ReduceMean", axes=normalised_axes(draft)), *others)


def _wrap(indices: Term, extents: Term) -> Term:
    return indices + (indices < 0).cast(indices.dtype) * extents.cast(indices.dtype)


def indices_along_axis(draft: NodeDraft) -> Term:
    """The indices of a gather or scatter along one axis, counted from the front."""
    data, indices, *_ = draft.inputs
    return _wrap(indices, data.then("Shape").then("Gather", draft.attribute("axis") % data.rank))


def coordinates(draft: NodeDraft) -> Term:
    """The indices of a GatherND or ScatterND, counted from the front."""
    data, indices, *_ = draft.inputs
    first = draft.attribute("batch_dims", 0)
    return _wrap(indices, data.then("Shape").slice(0, first, first + indices.fixed(-1)))


def _with_indices(draft: NodeDraft, indices: Term) -> Term:
    data, _, *others = draft.inputs
    return draft.again(data, indices, *others)


def _axes_from_the_front(draft: NodeDraft) -> list[Term]:
    require(not counts_axes_in_result(draft.node))
    axis, axes = draft.attribute("axis", 0), draft.attribute("axes", ())
    require(axis < 0 or any(each < 0 for each in axes))
    rank = draft.inputs[0].rank
    require(rank)
    changed = {"axes": [each % rank for each in axes]} if axes else {"axis": axis + rank}
    return draft.again_all(*draft.inputs, **changed)


def _finite_apart(draft: NodeDraft) -> Term:
    """Move finite values and a code for the others apart, for a kernel that selects by multiplying."""
    require(draft.attribute("reduction", "none") == "none")
    finite, codes = draft.inputs, draft.inputs
    for index, x in draft.carried.items():
        require(x.dtype in _FLOATS)
        largest = dtypes.float_format(x.dtype).largest
        kinds = (x > largest, x < -largest, x.then("IsNaN"))
        codes[index] = kinds[0].cast(x.dtype) + 2 * kinds[1].cast(x.dtype) + 3 * kinds[2].cast(x.dtype)
        finite[index] = (codes[index] > 0).choose(0, x)
    result, code = draft.again(*finite), draft.again(*codes)
    for number, value in enumerate((math.inf, -math.inf, math.nan)):
        result = (code > number).choose(value, result)
    return result


def _nan_apart(draft: NodeDraft) -> Term:
    """Find the NaN results by running the operator on a mask of the NaN operands."""
    inputs, op = draft.inputs, draft.node.op
    require(inputs[0].dtype in _FLOATS)
    sign = -1 if op.endswith("Min") else 1
    data = len(inputs) if op in ("Max", "Min") else 1
    marks = [x.then("IsNaN").cast(x.dtype) * sign for x in inputs[:data]]
    found = marks[0] if op == "Clip" else draft.again(*marks, *inputs[data:])
    return (found * sign > 0).choose(math.nan, draft.again(*inputs))


REMEDIES = (
    remedy("count axes from the front", 1, _axes_from_the_front),
    by_operator(
        "wrap negative indices",
        2,
        {
            "Gather GatherElements ScatterElements": lambda d: _with_indices(d, indices_along_axis(d)),
            "GatherND ScatterND": lambda d: _with_indices(d, coordinates(d)),
        },
    ),
    remedy("subtract the row's maximum", 6, rounding_once(_less_maximum), ["Softmax", "LogSoftmax"]),
    remedy(
        "subtract the row's mean", 6, rounding_once(_centred), ["LayerNormalization", "InstanceNormalization"]
    ),
    remedy("keep infinities and NaN apart", 18, _finite_apart, tagged(Tag.MOVES) - {"Where"}),
    remedy(
        "carry NaN separately",
        18,
        _nan_apart,
        ["Clip", "GlobalMaxPool", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "Relu"],
    ),
)
