"""Remedies that pad in a node of its own, or pad extents up to a multiple of a kernel's tile size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from ..._dialects import Tag
from ..._dialects.onnx import tagged
from ..._program import dtypes
from .draft import NodeDraft, Term, by_operator, remedy, require

_NO_PADS = {"pads": None, "auto_pad": None}


@dataclass(frozen=True)
class SlidingWindow:
    """How a convolution or a pool slides, with an item for each spatial axis."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Any]  # an int, or a Term of one element where it depends on a dynamic extent
    after: Sequence[Any]  # with enough extra that rounding down gives the result of `ceil_mode`

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * step + 1 for size, step in zip(self.kernel, self.dilations, strict=True)]

    def pad(self, x: Term, fill: float = 0) -> Term:
        amounts = (0, 0, *self.before, 0, 0, *self.after)
        if any(isinstance(amount, Term) for amount in amounts):
            parts = (amount if isinstance(amount, Term) else (amount,) for amount in amounts)
            return x.then("Pad", pads=x.builder.op("Concat", *parts, axis=0), constant_value=fill)
        return x.padded((0, 0, *self.before), (0, 0, *self.after), fill)


def stated_window(draft: NodeDraft) -> SlidingWindow:
    """The window as the attributes state it, without `auto_pad` and `ceil_mode`."""
    x = draft.inputs[0]
    count = x.rank - 2
    kernel = draft.attribute("kernel_shape") or [draft.inputs[1].fixed(2 + axis) for axis in range(count)]
    pads = draft.attribute("pads", (0,) * 2 * count)
    strides, dilations = (draft.attribute(key, (1,) * count) for key in ("strides", "dilations"))
    return SlidingWindow(kernel, strides, dilations, pads[:count], pads[count:])


def _halved(totals: Sequence[Any], more_after: bool) -> tuple[list[Any], list[Any]]:
    less = [total / 2 if isinstance(total, Term) else total // 2 for total in totals]
    more = [total - half for total, half in zip(totals, less, strict=True)]
    return (less, more) if more_after else (more, less)


def _same_total(x: Term, axis: int, span: int, stride: int) -> int | Term:
    """How much SAME padding adds to an axis."""
    if x.shape[axis] is None and min(span, stride) > 1:
        return (span - 1 - (x.extent(axis) - 1).then("Mod", stride)).clamped(0, None)
    return max(span - 1 - ((x.shape[axis] or 1) - 1) % stride, 0)


def window_of(draft: NodeDraft, ceil: bool = True) -> SlidingWindow:
    """The window of a convolution or pool, with `auto_pad` and `ceil_mode` turned into explicit padding."""
    stated, mode, x = stated_window(draft), draft.attribute("auto_pad"), draft.inputs[0]
    before, after = stated.before, stated.after
    axes = list(enumerate(zip(stated.spans, stated.strides, strict=True)))
    if mode.startswith("SAME"):
        totals = [_same_total(x, 2 + axis, span, stride) for axis, (span, stride) in axes]
        before, after = _halved(totals, mode == "SAME_UPPER")
    elif ceil and draft.attribute("ceil_mode"):
        # No window starts in the padding behind.
        after = [min(after[axis] + stride - 1, span - 1) for axis, (span, stride) in axes]
    return SlidingWindow(stated.kernel, stated.strides, stated.dilations, before, after)


def _convolution(draft: NodeDraft) -> Term:
    x, *others = draft.inputs
    window = window_of(draft)
    require(any([*window.before, *window.after]) or draft.attribute("auto_pad") != "NOTSET")
    return draft.again(window.pad(x), *others, **_NO_PADS)


def lowest(dtype: str) -> float:
    """The value that never wins a maximum."""
    return -math.inf if dtypes.is_float(dtype) else dtypes.integer_range(dtype)[0]


def _pool(draft: NodeDraft) -> Term:
    (x,), window = draft.inputs, window_of(draft)
    require(any([*window.before, *window.after]))
    fill = lowest(x.dtype) if draft.node.op == "MaxPool" else 0
    return draft.again(window.pad(x, fill), ceil_mode=None, **_NO_PADS)


def counted_cells(draft: NodeDraft) -> Term:
    """A mask for one channel of an AveragePool's padded input: 1 where a cell counts in the divisor."""
    (x,), window, declared = draft.inputs, window_of(draft), window_of(draft, ceil=False)
    one_plane = draft.constant((1, 1), "int64").then("Concat", x.then("Shape").slice(0, 2, None), axis=0)
    ones = draft.constant(1, x.dtype).then("Expand", one_plane)
    if not draft.attribute("count_include_pad"):
        return window.pad(ones)
    if not draft.attribute("ceil_mode") or draft.attribute("auto_pad").startswith("SAME"):
        return window.pad(ones, 1)
    beyond = [whole - part for whole, part in zip(window.after, declared.after, strict=True)]
    require(min(beyond) >= 0)
    return declared.pad(ones, 1).padded((0,) * x.rank, (0, 0, *beyond))


def _average_pool(draft: NodeDraft) -> Term:
    (x,), window = draft.inputs, window_of(draft)
    require(any([*window.before, *window.after]))
    plain = {"ceil_mode": None, "count_include_pad": 1, **_NO_PADS}
    return draft.again(window.pad(x), **plain) / draft.again(counted_cells(draft), **plain)


def transposed_crop(draft: NodeDraft) -> tuple[Sequence[int], Sequence[int]]:
    """How much a ConvTranspose cuts off each end of its full result. A negative amount is padding."""
    stated, mode, x = stated_window(draft), draft.attribute("auto_pad"), draft.inputs[0]
    count = x.rank - 2
    extra, target = draft.attribute("output_padding", (0,) * count), draft.attribute("output_shape")
    before, after = stated.before, stated.after
    if target or mode.startswith("SAME"):
        totals = [extra[axis] + stated.spans[axis] - stated.strides[axis] for axis in range(count)]
        if target:
            sizes = [x.fixed(2 + axis) * stated.strides[axis] for axis in range(count)]
            totals = [
                total + size - to for total, size, to in zip(totals, sizes, target[-count:], strict=True)
            ]
        require(min(totals) >= 0)
        before, after = _halved(totals, mode == "SAME_UPPER")
    return before, [end - more for end, more in zip(after, extra, strict=True)]


def cropped(y: Term, before: Sequence[int], after: Sequence[int], bias: Term | None) -> Term:
    """Cut the full result of a ConvTranspose to size, and add its bias."""
    y = y.padded((0,) * (2 + len(after)), (0, 0, *(max(-end, 0) for end in after)))
    for axis, (start, end) in enumerate(zip(before, after, strict=True)):
        if start or end > 0:
            y = y.slice(2 + axis, start, -end if end > 0 else None)
    return y + bias.by_channel(2 + len(after)) if bias else y


def _transposed(draft: NodeDraft) -> Term:
    x, w, bias = draft.inputs
    before, after = transposed_crop(draft)
    require(any([*before, *after]) or draft.attribute("output_padding") or draft.attribute("output_shape"))
    return cropped(draft.again(x, w, output_padding=None, output_shape=None, **_NO_PADS), before, after, bias)


def _padded_up(x: Term, rank: int, axis: int, multiple: int, fill: float, extent: int | None) -> Term:
    axis %= rank
    more = multiple - 1 if extent is None else -extent % multiple
    padded = x.padded((0,) * rank, [more * (each == axis) for each in range(rank)], fill)
    if extent is None:
        return padded.slice(axis, 0, padded.extent(axis) / multiple * multiple)
    return padded


def _to_multiple(x: Term, axis: int, multiple: int, fill: float = 0) -> Term:
    return _padded_up(x, x.rank, axis, multiple, fill, x.shape[axis])


def _cut_back(y: Term, axis: int, x: Term, x_axis: int) -> Term:
    extent = x.shape[x_axis]
    return y.slice(axis, 0, x.extent(x_axis) if extent is None else extent)


def _flat_elementwise(draft: NodeDraft, multiple: int) -> Term:
    inputs = draft.inputs
    arrays = [operand for operand in inputs if operand and operand.rank]
    require(arrays)
    whole = reduce(lambda first, other: first.then("Expand", other.then("Shape")), arrays)
    for index, operand in enumerate(inputs):
        if operand in arrays:
            spread = operand.then("Expand", whole.then("Shape")) if len(arrays) > 1 else operand
            inputs[index] = _padded_up(spread.then("Reshape", (-1,)), 1, 0, multiple, 1, None)
    count = whole.then("Reshape", (-1,)).then("Shape")
    return draft.again(*inputs).slice(0, 0, count).shaped_as(whole)


def _softmax(draft: NodeDraft, multiple: int) -> Term:
    (x,) = draft.inputs
    axis = draft.attribute("axis") % x.rank if draft.opset >= 13 else x.rank - 1
    padded = _to_multiple(x, axis, multiple, -math.inf)
    require(padded is not x)
    return _cut_back(draft.again(padded), axis, x, axis)


def _matmul(draft: NodeDraft, multiple: int) -> Term:
    a, b = draft.inputs
    require(min(a.rank, b.rank) > 1)
    left, right = a, b
    for axis in (-2, -1):
        left = _padded_up(left, a.rank, axis, multiple, 0, a.shape[axis])
        right = _padded_up(right, b.rank, axis, multiple, 0, b.shape[axis])
    require(left is not a or right is not b)
    rank = max(a.rank, b.rank)
    return _cut_back(_cut_back(draft.again(left, right), rank - 2, a, -2), rank - 1, b, -1)


def _channels(draft: NodeDraft, multiple: int) -> Term:
    x, w, bias = draft.inputs
    require(draft.attribute("group") == 1 and (w.fixed(0) % multiple or w.fixed(1) % multiple))
    weight = _padded_up(_to_multiple(w, 0, multiple), w.rank, 1, multiple, 0, w.fixed(1))
    padded = _padded_up(x, x.rank, 1, multiple, 0, w.fixed(1))
    return draft.again(padded, weight, bias and _to_multiple(bias, 0, multiple)).slice(1, 0, w.fixed(0))


def _never_empty(draft: NodeDraft) -> Term:
    """Gather one element more than was asked for, and cut it off."""
    data, indices = draft.inputs
    require(indices.rank == 1 and indices.shape[0] in (0, None))
    more = draft.again(data, indices.then("Concat", (0,), axis=0))
    return more.slice(draft.attribute("axis") % data.rank, 0, -1)


_TO_MULTIPLE = {
    " ".join(tagged(Tag.ELEMENTWISE)): _flat_elementwise,
    "Softmax LogSoftmax": _softmax,
    "MatMul": _matmul,
    "Conv": _channels,
}

REMEDIES = (
    by_operator(
        "pad explicitly",
        3,
        {
            "Conv": _convolution,
            "ConvTranspose": _transposed,
            "MaxPool LpPool": _pool,
            "AveragePool": _average_pool,
        },
    ),
    remedy("add an index, so that there is one", 9, _never_empty, ["Gather"]),
    *(
        by_operator(
            f"pad to a multiple of {multiple} and slice",
            rank,
            {ops: partial(rewrite, multiple=multiple) for ops, rewrite in _TO_MULTIPLE.items()},
        )
        for multiple, rank in ((16, 15), (256, 35))
    ),
)
