"""Remedies that keep awkward values from a kernel: negative indices and axes, and large offsets."""

from __future__ import annotations

import math

from ..._dialects.onnx.definitions import counts_axes_in_result
from .draft import NodeDraft, Term, by_operator, remedy, require, rounding_once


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


def wrapped(indices: Term, extents: Term) -> Term:
    """Indices counted from the front, given some that may count from the back."""
    return indices + (indices < 0).cast(indices.dtype) * extents.cast(indices.dtype)


def indices_along_axis(draft: NodeDraft) -> Term:
    """The indices of a gather or scatter along one axis, counted from the front."""
    data, indices, *_ = draft.inputs
    return wrapped(indices, draft.count(data, draft.attribute("axis")))


def coordinates(draft: NodeDraft) -> Term:
    """The indices of a GatherND or ScatterND, counted from the front."""
    data, indices, *_ = draft.inputs
    first = draft.attribute("batch_dims", 0)
    return wrapped(indices, data.then("Shape").slice(0, first, first + indices.fixed(-1)))


def _with_indices(draft: NodeDraft, indices: Term) -> Term:
    data, _, *others = draft.inputs
    return draft.again(data, indices, *others)


def _axes_from_the_front(draft: NodeDraft) -> list[Term]:
    key = "axes" if "axes" in (*draft.signature.positions, *draft.signature.attributes) else "axis"
    axes, rank = draft.setting(key), draft.inputs[0].rank if draft.inputs and draft.inputs[0] else 0
    require(axes and (draft.known(axes) is None or min(draft.listed(axes), default=0) < 0))
    assert axes
    if counts_axes_in_result(draft.node):
        rank += math.prod(map(axes.fixed, range(axes.rank)))
    require(rank)
    axes = wrapped(axes, draft.constant(rank))
    if key in draft.signature.positions:
        return draft.again_all(*draft.inputs, **{key: axes})
    listed = draft.listed(axes)
    return draft.again_all(*draft.inputs, **{key: listed if axes.rank else listed[0]})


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
)
