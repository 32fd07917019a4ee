"""Gathering and scattering by index or by mask."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..._program import Recipe, Ref
from ..draft import Draft
from ..form import (
    EVERY_DTYPE,
    FILTERED,
    FLOATS,
    MOVED,
    NUMBERS,
    SIGNS,
    TIES,
    Data,
    Family,
    Form,
    Role,
    Seldom,
)
from .axes import ALONG, ELEMENTS, PLACES, RANKS, along, elements, with_extent

_ROLES = {"indices": Role((2, 9), least=0), **ALONG}
_TABLE = {"width": Role((2, 9)), "rows": Role((3, 12)), "indices": Role((2, 9), least=0)}
_NARROW = {"index_dtype": ("int64", "int32")}
_NEGATIVE = {"negative_indices": (False, True)}
_ACCUMULATED = replace(FILTERED, usual=(SIGNS, TIES), first=("all negative",))
_ZEROS = Data((TIES,), first=("zeros", "nan", "tiny"))


def _indices(draft: Draft, shape: Sequence[int], extent: int, unique: bool = False) -> Ref:
    return draft.indices("index", shape, extent, unique=unique, negative=draft.get("negative_indices", False))


def _count(draft: Draft, unique: bool) -> int:
    return min(draft["indices"], draft["length"]) if unique else draft["indices"]


def _select(draft: Draft) -> None:
    shape, axis = along(draft)
    x, count = draft.operand("x", shape), draft["indices"]
    rank = 1 if "indices" in draft.point.aimed else draft.get("index_rank", 1)
    index = _indices(draft, ((), (count,), (2, count))[rank], shape[axis])
    if draft.op == "aten.index.Tensor":
        draft.call(self=x, indices=(*[None] * (axis % len(shape)), index))
    elif draft.aten:
        draft.call(self=x, dim=axis, index=index)
    else:
        draft.call(data=x, indices=index, axis=axis)


def _narrower(draft: Draft, shape: tuple[int, ...]) -> tuple[int, ...]:
    """An index may cover only part of the other axes."""
    return tuple(n - 1 if n > 1 else n for n in shape) if draft["partial"] else shape


def _gather(draft: Draft) -> None:
    shape, axis = along(draft)
    x = draft.operand("x", shape)
    index = _indices(draft, with_extent(_narrower(draft, shape), axis, draft["indices"]), shape[axis])
    if draft.aten:
        draft.call(self=x, dim=axis, index=index)
    else:
        draft.call(data=x, indices=index, axis=axis)


def _scatter(draft: Draft) -> None:
    shape, axis = along(draft)
    reduction = draft.get("reduce", "add" if "add" in draft.op else None)
    part = with_extent(_narrower(draft, shape), axis, _count(draft, unique=not reduction))
    x = draft.operand("x", shape)
    source = (
        draft.given("source", part, SIGNS) if reduction in ("prod", "mul") else draft.operand("source", part)
    )
    if reduction:
        index = _indices(draft, part, shape[axis])
    else:  # which of two writes to one place wins is not specified
        low = -shape[axis] if draft.get("negative_indices") else 0
        recipe = Recipe("latin", 0, low, low + shape[axis] - 1)
        index = draft.given("index", part, recipe, draft.get("index_dtype", "int64"))
    if draft.op == "aten.scatter.value":
        draft.call(self=x, dim=axis, index=index, value=1)
    elif draft.aten:
        draft.call(self=x, dim=axis, index=index, src=source, **draft.pick("reduce", "include_self"))
    else:
        draft.call(data=x, indices=index, updates=source, axis=axis, reduction=reduction or "none")


def _put_slices(draft: Draft) -> None:
    shape, axis = along(draft)
    adds = draft.get("accumulate", draft.op == "aten.index_add")
    count = _count(draft, unique=not adds)
    x, source = draft.operand("x", shape), draft.operand("source", with_extent(shape, axis, count))
    single = draft.get("index_rank") == 0 and "indices" not in draft.point.aimed
    index = _indices(draft, () if single else (count,), shape[axis], unique=not adds)
    if draft.op == "aten.index_put":
        draft.call(self=x, indices=(*[None] * (axis % len(shape)), index), values=source, accumulate=adds)
    elif draft.op == "aten.index_fill.int_Scalar":
        draft.call(self=x, dim=axis, index=index, value=1)
    else:
        draft.call(self=x, dim=axis, index=index, source=source, **draft.pick("alpha"))


def _by_two_axes(draft: Draft) -> None:
    """Index two axes at once. If another lies between them, the indexed ones move to the front."""
    count, rows, columns, width = draft["indices"], draft["rows"], draft["columns"], draft["width"]
    first = _indices(draft, (count, 1) if draft["crossed"] else (count,), rows)
    second = _indices(draft, (2,) if draft["crossed"] else (count,), columns)
    picked = (count, 2) if draft["crossed"] else (count,)
    shape, indices, result = {
        "leading": ((rows, columns, width), (first, second), (*picked, width)),
        "trailing": ((width, rows, columns), (None, first, second), (width, *picked)),
        "apart": ((rows, width, columns), (first, None, second), (*picked, width)),
    }[draft["axes"]]
    x = draft.operand("x", shape)
    if draft.op == "aten.index_put":
        draft.call(self=x, indices=indices, values=draft.operand("source", result), accumulate=True)
    else:
        draft.call(self=x, indices=indices)


def _bags(draft: Draft) -> None:
    count, mode, closed = draft["indices"], draft["mode"], draft["include_last_offset"]
    table = draft.operand("table", (draft["rows"], draft["width"]))
    index = _indices(draft, (count,), draft["rows"])
    starts = sorted(draft.rng.choices(range(count + 1), k=draft["bags"] - 1))  # equal ones leave a bag empty
    offsets = draft.literal("offsets", [0, *starts, *[count] * closed], draft["index_dtype"])
    weights = draft.given("weights", (count,), TIES) if draft["weighted"] and mode == "sum" else None
    draft.call_many(
        4,
        weight=table,
        indices=index,
        offsets=offsets,
        scale_grad_by_freq=False,
        mode=("sum", "mean", "max").index(mode),
        sparse=False,
        per_sample_weights=weights,
        include_last_offset=closed,
        padding_idx=draft["padding_idx"],
    )


def _embedding(draft: Draft) -> None:
    table, count = draft.operand("table", (draft["rows"], draft["width"])), draft["indices"]
    index = _indices(draft, (2, count) if draft["batched"] else (count,), draft["rows"])
    draft.call(weight=table, indices=index, **draft.pick("padding_idx", "scale_grad_by_freq"))


def _gather_nd(draft: Draft) -> None:
    rows, depth, batched = draft["rows"], draft["depth"], draft["batch_dims"]
    batch = (2,) * batched
    x = draft.operand("x", (*batch, rows, *(rows % 5 + 1,) * (depth - 1), draft["width"]))
    index = _indices(
        draft, (*batch, draft["indices"], depth), rows if depth == 1 else min(rows, rows % 5 + 1)
    )
    draft.call(data=x, indices=index, batch_dims=batched)


def _scatter_nd(draft: Draft) -> None:
    rows, width, reduction = draft["rows"], draft["width"], draft["reduce"]
    count = draft["indices"] if reduction else min(draft["indices"], rows)
    x = draft.operand("x", (rows, width))
    updates = draft.given("updates", (count, width), SIGNS if reduction == "mul" else draft.point.usual)
    index = _indices(draft, (count, 1), rows, unique=not reduction)
    draft.call(data=x, indices=index, updates=updates, reduction=reduction or "none")


def _one_hot(draft: Draft) -> None:
    index = _indices(draft, (2, draft["indices"]), draft["classes"])
    depth, values = (
        draft.literal("depth", draft["classes"]),
        draft.literal("values", draft["values"], draft.dtype),
    )
    draft.call(indices=index, depth=depth, values=values, **draft.pick("axis"))


def _masked(draft: Draft) -> None:
    shape = elements(draft)
    x = draft.operand("x", shape)
    mask = draft.given("mask", shape[-1:] if draft["by_column"] else shape, SIGNS, "bool")
    value = draft.get("value", 1) if draft.dtype in FLOATS else 1
    draft.call(self=x, mask=mask, **{"value": value} if "fill" in draft.op else {})


def _masked_scatter(draft: Draft) -> None:
    shape = elements(draft)
    mask = draft.given("mask", shape[-1:] if draft["by_column"] else shape, SIGNS, "bool")
    draft.call(self=draft.operand("x", shape), mask=mask, source=draft.operand("source", shape))


def _bincount(draft: Draft) -> None:
    count = draft["indices"]
    weights = {"weights": draft.operand("weights", (count,))} if draft["weighted"] else {}
    draft.call(self=_indices(draft, (count,), draft["bins"]), **weights, **draft.pick("minlength"))


def _compress(draft: Draft) -> None:
    shape, axis = along(draft)
    x = draft.operand("x", shape)
    draft.call(input=x, condition=draft.given("mask", (shape[axis],), SIGNS, "bool"), axis=axis)


def _nonzero(draft: Draft) -> None:
    draft.call(**{"self" if draft.aten else "X": draft.operand("x", elements(draft) or (1,))})


def _form(
    op: str,
    write: Callable[[Draft], None],
    weight: float,
    attributes: Mapping[str, Sequence[Any]],
    sums: bool = False,
) -> Form:
    dtypes, data = (NUMBERS, _ACCUMULATED) if sums else (EVERY_DTYPE, MOVED)
    return Form(
        op, write, _ROLES, {**attributes, **PLACES}, dtypes, data, weight, name="reducing" if sums else ""
    )


_PARTIAL = {"partial": (False, True)}
_INDEX_RANKS = {"index_rank": (1, 2, 0)}
_SINGLE = {"index_rank": Seldom((1, 0))}
_REDUCTIONS = {"reduce": ("sum", "amax", "amin", "prod", "mean"), "include_self": (True, False)}
_ONNX_INDICES = _NEGATIVE | _NARROW
_ONNX_REDUCTIONS = ("add", "max", "mul", "min")
_EMBEDDING = {"batched": (False, True), "padding_idx": (None, 0), "scale_grad_by_freq": (None, True)}
_TWO_AXES = {"axes": ("leading", "trailing", "apart"), "crossed": (False, True), **_NEGATIVE}
_GRID = {"indices": Role((2, 9)), "width": Role(), "rows": Role(), "columns": Role()}
_BAG_ROLES = {**_TABLE, "indices": Role((4, 17)), "bags": Role((2, 4), most=4097)}
_BAGS = {
    "mode": ("sum", "mean", "max"),
    "weighted": (False, True),
    "padding_idx": (None, 0),
    "include_last_offset": (False, True),
    **_NARROW,
}
_BINS = {"indices": Role((4, 17)), "bins": Role((2, 9))}
_COUNTS = {"weighted": (False, True), "minlength": (None, 12), **_NARROW}
_MASKS = RANKS | {"by_column": (False, True)}
_FILLS = _MASKS | {"value": (2.5, float("-inf"), 0)}
_ONE_HOT = {"axis": (None, 0, 1, -2), "values": ((0, 1), (2, 5)), **_NEGATIVE}
_GATHER_ND = {"depth": (1, 2), "batch_dims": (0, 1), **_NEGATIVE}
_SCATTER_ND = {"reduce": (None, *_ONNX_REDUCTIONS), **_NEGATIVE}

FAMILY = Family(
    "indexing",
    (
        _form("aten.index_select", _select, 4, _NARROW | _SINGLE),
        _form("aten.index.Tensor", _select, 4, _NEGATIVE | _NARROW | _INDEX_RANKS),
        _form("aten.gather", _gather, 4, _PARTIAL),
        _form("aten.scatter.src", _scatter, 2.5, _PARTIAL),
        _form("aten.scatter.value", _scatter, 0.7, _PARTIAL),
        _form("aten.scatter_add", _scatter, 3, _PARTIAL, sums=True),
        _form("aten.scatter_reduce.two", _scatter, 2, _PARTIAL | _REDUCTIONS, sums=True),
        _form("aten.index_add", _put_slices, 2.5, _NARROW | {"alpha": (None, 2)}, sums=True),
        _form("aten.index_put", _put_slices, 3, _NEGATIVE | {"accumulate": (False, True)}, sums=True),
        _form("aten.index_copy", _put_slices, 1, {}),
        _form("aten.index_fill.int_Scalar", _put_slices, 0.7, _NEGATIVE | _SINGLE),
        Form("aten.embedding", _embedding, _TABLE, _NARROW | _EMBEDDING, weight=6),
        Form("aten.embedding_bag.padding_idx", _bags, _BAG_ROLES, _BAGS, data=_ACCUMULATED, weight=1.5),
        Form("aten.index.Tensor", _by_two_axes, _GRID, _TWO_AXES, EVERY_DTYPE, name="two axes"),
        Form("aten.index_put", _by_two_axes, _GRID, _TWO_AXES, NUMBERS, _ACCUMULATED, name="two axes"),
        Form("aten.masked_fill.Scalar", _masked, ELEMENTS, _FILLS, EVERY_DTYPE, weight=2.5),
        Form("aten.masked_select", _masked, ELEMENTS, _MASKS, EVERY_DTYPE),
        Form("aten.masked_scatter", _masked_scatter, ELEMENTS, _MASKS, EVERY_DTYPE, weight=0.5),
        Form("aten.bincount", _bincount, _BINS, _COUNTS, ("float32", "float64"), _ACCUMULATED, 0.5),
        Form("aten.nonzero", _nonzero, ELEMENTS, RANKS, EVERY_DTYPE, _ZEROS),
        _form("Gather", _select, 5, _ONNX_INDICES | _INDEX_RANKS),
        _form("GatherElements", _gather, 2, _ONNX_INDICES | _PARTIAL),
        _form("ScatterElements", _scatter, 1.5, _ONNX_INDICES | _PARTIAL),
        _form(
            "ScatterElements", _scatter, 1.5, _ONNX_INDICES | _PARTIAL | {"reduce": _ONNX_REDUCTIONS}, True
        ),
        Form("GatherND", _gather_nd, _TABLE, _GATHER_ND, EVERY_DTYPE, weight=1.5),
        Form("ScatterND", _scatter_nd, _TABLE, _SCATTER_ND, NUMBERS, _ACCUMULATED, 2),
        Form("OneHot", _one_hot, {"classes": Role((2, 9)), "indices": Role()}, _ONE_HOT, NUMBERS),
        Form("Compress", _compress, ALONG, PLACES, EVERY_DTYPE, weight=0.5),
        Form("NonZero", _nonzero, ELEMENTS, RANKS, EVERY_DTYPE, _ZEROS, 0.7),
    ),
    ("index", "scatter", "gather"),
)
