"""Operators that only move elements: joining, slicing, permuting, repeating and copying."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..._program import Symbol
from ..draft import Draft
from ..form import EVERY_DTYPE, Family, Form, Role
from .axes import ALONG, ELEMENTS, INT64_MAX, PLACES, RANKS, along, elements, with_extent
from .operands import MIXED

_SLICES = {
    "start": (1, 0, -3, -INT64_MAX, INT64_MAX, -1),
    "end": (INT64_MAX, -1, 3, -INT64_MAX, 0, -4),
}
_ORDERS = (
    (1, 0),
    (0, 2, 1),
    (0, 2, 3, 1),
    (0, 3, 1, 2),
    (0, 2, 1, 3),
    (2, 0, 1),
    (3, 1, 0, 2),
    (4, 2, 0, 3, 1),
)
_MATRICES = {"columns": Role((2, 9)), "rows": Role((2, 9), least=0)}


def _join(draft: Draft) -> None:
    shape, axis = along(draft)
    extents = (shape[axis], *draft["others"])
    if draft.op == "aten.stack":
        extents = (shape[axis],) * len(extents)
    types = [draft.dtype] * (len(extents) - 1) + [draft.get("other_dtype") or draft.dtype]
    parts = tuple(
        draft.operand("x", with_extent(shape, axis, extent), dtype)
        for extent, dtype in zip(extents, types, strict=True)
    )
    draft.call(**{"tensors": parts, "dim": axis} if draft.aten else {"inputs": parts, "axis": axis})


def _split(draft: Draft) -> None:
    shape, axis = along(draft)
    sizes = (shape[axis], *draft["others"][:4])
    x = draft.operand("x", with_extent(shape, axis, sum(sizes)))
    if draft.aten:
        draft.call_many(len(sizes), self=x, split_sizes=sizes, dim=axis)
    elif draft["evenly"] and sum(sizes) > (len(sizes) - 1) * -(-sum(sizes) // len(sizes)):
        draft.call_many(len(sizes), input=x, axis=axis, num_outputs=len(sizes))
    else:
        draft.call_many(len(sizes), input=x, split=draft.literal("split", sizes), axis=axis)


def _slice(draft: Draft) -> None:
    shape, axis = along(draft)
    x, start, end, step = draft.operand("x", shape), draft["start"], draft["end"], draft["step"]
    if draft.aten:
        draft.call(self=x, dim=axis, start=start, end=end, step=step)
        return
    if step < 0:
        start, end = end, start
    bounds = {"starts": start, "ends": end, "axes": axis, "steps": step}
    draft.call(data=x, **{name: draft.literal(name, [bound]) for name, bound in bounds.items()})


def _permute(draft: Draft) -> None:
    order = draft["order"]
    shape = (draft["rows"], *(3, 2, 1)[: len(order) - 2], draft["columns"])
    x = draft.operand("x", shape)
    if draft.aten:
        draft.call(self=x, dims=order)
    else:
        draft.call(data=x, perm=order)


def _flip(draft: Draft) -> None:
    shape, axis = along(draft)
    axes = (0, axis) if draft["two_axes"] and axis % len(shape) else (axis,)
    shifts = {"shifts": (draft["shift"], 1)[: len(axes)]} if draft.op == "aten.roll" else {}
    draft.call(self=draft.operand("x", shape), **shifts, dims=axes)


def _repeat(draft: Draft) -> None:
    shape, axis = along(draft)
    times = draft["times"]
    repeats = with_extent((1 + draft["two_axes"], *[1] * (len(shape) - 1)), axis, times)
    draft.work = draft["length"] * draft["outer"] * draft["inner"] * times
    x = draft.operand("x", shape)
    if draft.op == "aten.repeat_interleave.self_int":
        draft.call(self=x, repeats=times, dim=axis)
    elif draft.aten:
        draft.call(self=x, repeats=repeats)
    else:
        draft.call(input=x, repeats=draft.literal("repeats", repeats))


def _expand(draft: Draft) -> None:
    shape, axis = along(draft)
    target = {"same": shape, "higher": (2, *shape), "ones": with_extent((1,) * len(shape), axis, shape[axis])}
    x = draft.operand("x", with_extent(shape, axis, 1))
    draft.call(input=x, shape=draft.literal("shape", target[draft["target"]]))


def _triangle(draft: Draft) -> None:
    x = draft.operand("x", (*draft["batch"], draft["rows"], draft["columns"]))
    if draft.aten:
        draft.call(self=x, diagonal=draft["diagonal"])
    else:
        draft.call(input=x, k=draft.literal("k", draft["diagonal"]), upper=draft["upper"])


def _reshape(draft: Draft) -> None:
    shape, axis = along(draft)
    x = draft.operand("x", shape)
    if draft.op == "Flatten":
        draft.call(input=x, axis=axis)
    elif draft.aten:
        draft.call(self=x, shape=shape[::-1])
    else:
        draft.call(data=x, shape=draft.literal("shape", (0, -1) if draft["implied"] else shape[::-1]))


def _clone(draft: Draft) -> None:
    shape = elements(draft)
    name = "channels_last" if draft["channels_last"] and len(shape) == 4 else "contiguous_format"
    draft.call(self=draft.operand("x", shape), memory_format=Symbol("memory_format", name))


def _copy(draft: Draft) -> None:
    shape = elements(draft)
    source = draft.operand("source", shape[-1:] if draft["broadcast"] else shape)
    draft.call(self=draft.operand("x", shape), src=source)


def _fill(draft: Draft) -> None:
    draft.call(self=draft.operand("x", elements(draft)), value=draft["value"])


def _range(draft: Draft) -> None:
    start, step = draft["start"], draft["step"] if draft.dtype.startswith("float") else int(draft["step"] * 2)
    limit = (
        start
        + step * draft["length"]
        - (1 if draft["short"] and abs(step) > 1 else 0) * (1 if step > 0 else -1)
    )
    bounds = {"start": start, "limit": limit, "delta": step}
    draft.call(**{name: draft.literal(name, bound, draft.dtype) for name, bound in bounds.items()})


def _form(
    op: str,
    write: Callable[[Draft], None],
    weight: float,
    attributes: Mapping[str, Sequence[Any]],
    roles: Mapping[str, Role] = ALONG,
) -> Form:
    placed = PLACES if roles is ALONG else RANKS if roles is ELEMENTS else {}
    return Form(op, write, roles, {**attributes, **placed}, EVERY_DTYPE, weight=weight)


_PARTS = {"others": ((3,), (1, 4), (0, 2), (4, 4, 4), (1, 2) * 5, (1,) * 70)}
_TWO_AXES = {"two_axes": (False, True)}
_REPEATS = _TWO_AXES | {"times": (2, 3, 1, 5)}
_TRIANGLES = {"diagonal": (0, 1, -1, 3, -4, 100), "batch": ((), (2,), (2, 3))}
_RANGES = {"start": (0, -5, 7), "step": (1, 0.5, -1.5, 3), "short": (False, True)}

FAMILY = Family(
    "movement",
    (
        _form("aten.cat", _join, 7, _PARTS | {"other_dtype": MIXED["other_dtype"]}),
        _form("aten.stack", _join, 1, _PARTS),
        _form("aten.split_with_sizes_copy", _split, 0.5, _PARTS),
        _form("aten.slice_copy.Tensor", _slice, 1, _SLICES | {"step": (1, 2, 3)}),
        _form("aten.permute_copy", _permute, 1, {"order": _ORDERS}, _MATRICES),
        _form("aten.flip", _flip, 1.5, _TWO_AXES),
        _form("aten.roll", _flip, 1.5, _TWO_AXES | {"shift": (1, -2, 19, 0, -40)}),
        _form("aten.repeat", _repeat, 1, _REPEATS),
        _form("aten.repeat_interleave.self_int", _repeat, 1, _REPEATS),
        _form("aten.tril", _triangle, 1.5, _TRIANGLES, _MATRICES),
        _form("aten.triu", _triangle, 1.5, _TRIANGLES, _MATRICES),
        _form("aten.reshape", _reshape, 1, {}),
        _form("aten.clone", _clone, 2, {"channels_last": (False, True)}, ELEMENTS),
        _form("aten.copy_", _copy, 2, {"broadcast": (False, True)}, ELEMENTS),
        _form("aten.fill_.Scalar", _fill, 1, {"value": (1, 0, 100)}, ELEMENTS),
        _form("Concat", _join, 3, _PARTS),
        _form("Split", _split, 2, _PARTS | {"evenly": (False, True)}),
        _form("Slice", _slice, 4, _SLICES | {"step": (1, -1, 2, -2, 3)}),
        _form("Transpose", _permute, 2.5, {"order": _ORDERS}, _MATRICES),
        _form("Tile", _repeat, 1, _REPEATS),
        _form("Expand", _expand, 1.5, {"target": ("same", "ones", "higher")}),
        _form("Trilu", _triangle, 1.5, _TRIANGLES | {"upper": (1, 0)}, _MATRICES),
        _form("Reshape", _reshape, 0.7, {"implied": (False, True)}),
        _form("Flatten", _reshape, 0.5, {}),
        Form("Range", _range, {"length": Role((2, 17), 0, 1 << 20)}, _RANGES, ("float32", "int64", "int32")),
    ),
    ("copy",),
)
