"""Comparisons, logic, and selection by their results."""

from __future__ import annotations

from collections.abc import Iterator

from ..._program import dtypes
from ..draft import Draft
from ..form import ASSORTED, EVERY_DTYPE, FLOATS, MAPPED, NUMBERS, SIGNS, TIES, Data, Family, Form
from .axes import ELEMENTS, RANKS, elements
from .elementwise import ALIKE, binary, unary
from .operands import BROADCAST, MIXED, SCALAR, pair

_COMPARED = Data((TIES, ASSORTED), first=("non-finite", "past 2^24", "all widths"))
_BOUNDS = {"bounds": ((-1, 1), (0, 6), (None, 0.5), (-0.5, None), (2, -1), (0, 0), (None, None)), **RANKS}


def _where(draft: Draft) -> None:
    a, b = pair(draft)
    shape = elements(draft)
    mask_shape = {"full": shape, "row": shape[-1:], "column": (*shape[:-1], 1), "scalar": ()}[draft["mask"]]
    mask = draft.given("mask", mask_shape, SIGNS, "bool")
    draft.call(condition=mask, **{"self": a, "other": b} if draft.aten else {"X": a, "Y": b})


def _clamp(draft: Draft) -> None:
    x = draft.operand("x", elements(draft))
    low, high = draft["bounds"]
    if not dtypes.is_float(draft.dtype):
        floor = dtypes.integer_range(draft.dtype)[0]
        low, high = (bound and max(int(bound * 2), floor) for bound in (low, high))
    if draft.aten:
        draft.call(self=x, min=0 if low is None and high is None else low, max=high)
        return
    bounds = {
        name: None if bound is None else draft.literal(name, bound, draft.dtype)
        for name, bound in (("min", low), ("max", high))
    }
    draft.call(input=x, **bounds)


def _clamp_by_tensors(draft: Draft) -> None:
    x, bound = pair(draft)
    other = draft.given("c", elements(draft)[-1:], TIES)
    bounds = {"both": (other, bound), "lower": (bound, None), "upper": (None, bound)}[draft["sides"]]
    draft.call(self=x, min=bounds[0], max=bounds[1])


def _variadic(draft: Draft) -> None:
    operands = (*pair(draft), draft.operand("c", elements(draft)[-1:]))
    draft.call(data_0=operands[: draft["count"]])


def _forms() -> Iterator[Form]:
    for name in ("eq", "gt", "lt", "ge", "le", "ne"):
        yield Form(f"aten.{name}.Tensor", binary(), ELEMENTS, MIXED, EVERY_DTYPE, _COMPARED, 1.3, 2)
        yield Form(f"aten.{name}.Scalar", binary(), ELEMENTS, SCALAR, NUMBERS, _COMPARED, 0.5)
    for name, weight in (("maximum", 2), ("minimum", 2), ("fmax", 0.4), ("fmin", 0.4)):
        yield Form(f"aten.{name}", binary(), ELEMENTS, MIXED, EVERY_DTYPE, _COMPARED, weight, 2)
    flags = ("bool", *NUMBERS)
    for name in ("and", "or", "xor"):
        yield Form(f"aten.logical_{name}", binary(), ELEMENTS, MIXED, flags, _COMPARED, 0.5, 2)
        yield Form(name.title(), binary(), ELEMENTS, BROADCAST, ("bool",), weight=0.4, operands=2)
    yield Form("aten.logical_not", unary, ELEMENTS, RANKS, flags, _COMPARED, 0.5)
    yield Form("Not", unary, ELEMENTS, RANKS, ("bool",), weight=0.3)
    for op in ("aten.isnan", "aten.isinf", "aten.isfinite", "IsNaN"):
        yield Form(op, unary, ELEMENTS, RANKS, FLOATS, MAPPED, 0.5)
    signed = RANKS | {"detect_negative": (None, 0), "detect_positive": (None, 0)}
    yield Form("IsInf", unary, ELEMENTS, signed, ("float32", "float64"), MAPPED, 0.6)

    masks = {"mask": ("full", "row", "column", "scalar")}
    yield Form("aten.where.self", _where, ELEMENTS, MIXED | masks, EVERY_DTYPE, weight=4, operands=2)
    yield Form("Where", _where, ELEMENTS, BROADCAST | masks, EVERY_DTYPE, weight=2.5, operands=2)
    yield Form("aten.clamp", _clamp, ELEMENTS, _BOUNDS, NUMBERS, MAPPED, 3)
    sides = MIXED | {"sides": ("both", "lower", "upper")}
    yield Form("aten.clamp.Tensor", _clamp_by_tensors, ELEMENTS, sides, NUMBERS, _COMPARED, 0.7, 2)
    for name in ("min", "max"):
        yield Form(f"aten.clamp_{name}", binary(second=name), ELEMENTS, SCALAR, NUMBERS, MAPPED, 0.5)
    yield Form("Clip", _clamp, ELEMENTS, _BOUNDS, NUMBERS, MAPPED, 2.5)
    for op in ("Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual"):
        yield Form(op, binary(), ELEMENTS, BROADCAST, NUMBERS, _COMPARED, 1.2, 2)
    counted = BROADCAST | {"count": (2, 3, 1)}
    for op in ("Max", "Min"):
        yield Form(op, _variadic, ELEMENTS, counted, NUMBERS, _COMPARED, 1.5, 2)


FAMILY = Family("comparison", tuple(_forms()), ("comparisons", "compare"), shares=ALIKE)
