"""Remedies that split a node into several smaller ones, along an axis that the operator does not mix."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce

from ..._dialects import Tag
from ..._dialects.onnx import tagged
from ..search import Remedy
from .draft import NodeDraft, Term, remedy, require, rounding_once
from .reductions import reduced_axes

_MOST_PIECES = 64


@dataclass(frozen=True)
class _Split:
    """A way to split a node: into pieces that each have some of its rows, channels or groups (units)."""

    units: int
    operands: Mapping[int, tuple[int, int]]  # by position: the axis to cut, and its extent for each unit
    result_axis: int | None  # None if the pieces' results add up
    counted_by: str = ""  # the attribute that holds the number of units


def _along(draft: NodeDraft, result_axis: int | None, axes: Mapping[int, int]) -> _Split:
    """A split along these axes, by operand position. Operands that are broadcast along it stay whole."""
    inputs = draft.inputs
    present = {i: axis for i, axis in axes.items() if inputs[i] and -inputs[i].rank <= axis < inputs[i].rank}
    extents = {index: inputs[index].fixed(axis) for index, axis in present.items()}
    cut = {index: (present[index], 1) for index, extent in extents.items() if extent != 1}
    require(cut)
    return _Split(extents[next(iter(cut))], cut, result_axis)


def _convolution(draft: NodeDraft) -> Mapping[str, Callable[[], _Split]]:
    _, w, bias = draft.inputs
    groups, transposed = draft.attribute("group"), draft.node.op == "ConvTranspose"

    def by_groups() -> _Split:
        first, second = w.fixed(0) // groups, w.fixed(1)
        taken, given = (first, second) if transposed else (second, first)
        return _Split(groups, {0: (1, taken), 1: (0, first), **({2: (0, given)} if bias else {})}, 1, "group")

    splits = {"outer": lambda: _along(draft, 0, {0: 0})}
    if groups > 1:
        return {**splits, "inner": by_groups}
    return {
        **splits,
        "inner": lambda: _along(draft, 1, {1: int(transposed), 2: 0}),
        "summed": lambda: _along(draft, None, {0: 1, 1: int(not transposed)}),
    }


def _matmul(draft: NodeDraft) -> Mapping[str, Callable[[], _Split]]:
    a, b = draft.inputs
    require(min(a.rank, b.rank) > 1)
    rank = max(a.rank, b.rank)
    return {
        "outer": lambda: _along(draft, -2, {0: -2}),
        "inner": lambda: _along(draft, -1, {1: -1}),
        "summed": lambda: _along(draft, None, {0: -1, 1: -2}),
        "batch": lambda: _along(draft, -rank, {0: -rank, 1: -rank} if rank > 2 else {}),
    }


def _gemm(draft: NodeDraft) -> Mapping[str, Callable[[], _Split]]:
    rows, columns = draft.attribute("transA"), 1 - draft.attribute("transB")
    return {
        "outer": lambda: _along(draft, 0, {0: rows, 2: -2}),
        "inner": lambda: _along(draft, 1, {1: columns, 2: -1}),
        "summed": lambda: _along(draft, None, {0: 1 - rows, 1: 1 - columns}),
    }


def _elementwise(draft: NodeDraft) -> Mapping[str, Callable[[], _Split]]:
    rank = max(operand.rank for operand in draft.inputs if operand)
    axes = {"inner": -1, "outer": -rank, "batch": 1 - rank}  # the last, the first and the second
    every = range(len(draft.inputs))
    return {
        role: partial(_along, draft, axis, dict.fromkeys(every, axis))
        for role, axis in list(axes.items())[:rank]
    }


def _by_channel(draft: NodeDraft) -> Mapping[str, Callable[[], _Split]]:
    channels = {0: 1, **dict.fromkeys(range(1, len(draft.inputs)), 0)}
    return {"outer": lambda: _along(draft, 0, {0: 0}), "inner": lambda: _along(draft, 1, channels)}


def _by_row(draft: NodeDraft) -> Mapping[str, Callable[[], _Split]]:
    """For operators that work along the axes from `axis` on, or along some of them."""
    x, *others = draft.inputs
    require(x.rank and draft.attribute("axis") % x.rank and all(not o or o.rank < x.rank for o in others))
    return {"outer": lambda: _along(draft, 0, {0: 0})}


def _reduction(draft: NodeDraft) -> Mapping[str, Callable[[], _Split]]:
    x, axes = draft.inputs[0], reduced_axes(draft)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    require(kept)
    places = kept if draft.attribute("keepdims") else range(len(kept))
    return {
        "outer": lambda: _along(draft, places[0], {0: kept[0]}),
        "inner": lambda: _along(draft, places[-1], {0: kept[-1]}),
    }


_SPLITS = {
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "MatMul": _matmul,
    "Gemm": _gemm,
    **dict.fromkeys(tagged(Tag.ELEMENTWISE), _elementwise),
    **dict.fromkeys([*tagged(Tag.POOL), "BatchNormalization", "InstanceNormalization"], _by_channel),
    **dict.fromkeys([*tagged(Tag.SOFTMAX), "LayerNormalization", "RMSNormalization"], _by_row),
    **dict.fromkeys(tagged(Tag.REDUCTION), _reduction),
}


def _split(draft: NodeDraft, role: str, most: int | None) -> Term:
    splits = _SPLITS[draft.node.op](draft)
    require(role in splits and not draft.attribute("training_mode"))
    split = splits[role]()
    size = most or -(-split.units // 2)
    require(0 < size < split.units <= size * _MOST_PIECES)
    pieces = []
    for start in range(0, split.units, size):
        stop, inputs = min(start + size, split.units), draft.inputs
        for index, (axis, extent) in split.operands.items():
            inputs[index] = inputs[index].slice(axis % inputs[index].rank, start * extent, stop * extent)
        if split.result_axis is None and start:
            inputs = inputs[:2]  # the bias is added once
        pieces.append(draft.again(*inputs, **({split.counted_by: stop - start} if split.counted_by else {})))
    if split.result_axis is None:
        return reduce(Term.__add__, pieces)
    return draft.op("Concat", *pieces, axis=split.result_axis)


def _remedies(role: str, words: str, rank: int) -> list[Remedy]:
    sizes = {32768: 0, 1024: 2, None: 3, 64: 8, 4: 20, 1: 40}  # and what each adds to the rank
    remedies = []
    for most, extra in sizes.items():
        name = f"split {words} " + (f"into pieces of {most:,}" if most else "in two")
        rewrite = partial(_split, role=role, most=most)
        remedies.append(
            remedy(name, rank + extra, rounding_once(rewrite) if role == "summed" else rewrite, _SPLITS)
        )
    return remedies


REMEDIES = (
    *_remedies("inner", "the channels, groups or columns", 11),
    *_remedies("outer", "the batch or rows", 11),
    *_remedies("batch", "another leading axis", 12),
    *_remedies("summed", "the sum", 13),
)
