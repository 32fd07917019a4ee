"""The two operands of an elementwise operator: how they broadcast, and how their dtypes mix."""

from __future__ import annotations

from ..._program import Arg, Recipe, Ref, dtypes
from ..draft import Draft
from ..form import Seldom
from .axes import RANKS, elements

_BROADCASTS = ("none", "row", "scalar", "column", "left scalar", "crossed", "left row", "higher one", "same")
BROADCAST = {"broadcast": _BROADCASTS, **RANKS}
MIXED = BROADCAST | {
    "other_dtype": Seldom(
        (None, "int64", "float32", "float16", "int32", "bool", "float64", "uint8", "bfloat16")
    )
}
"""For ATen only: ONNX does not promote operands of different dtypes."""

SCALAR = {"scalar": (2, 0.5, -3, 1, -1.5, 3, 0, 100), **RANKS}


def pair(draft: Draft, right: Recipe | None = None, left: Recipe | None = None) -> tuple[Ref, Arg]:
    """Add both operands. One that has a recipe never gets unusual values, which would be invalid there."""
    shape = elements(draft)
    column = (*shape[:-1], 1)
    broadcast = draft.get("broadcast", "none")
    left_shape, right_shape = {
        "row": (shape, shape[-1:]),
        "scalar": (shape, ()),
        "column": (shape, column),
        "left scalar": ((), shape),
        "crossed": (column, shape[-1:]),
        "left row": (shape[-1:], shape),
        "higher one": (shape, (1,) * (len(shape) + 1)),
    }.get(broadcast, (shape, shape))
    a = draft.given("a", left_shape, left) if left else draft.operand("a", left_shape)
    if "scalar" in draft.point.settings:
        return a, _scalar(draft, nonzero=right is not None)
    if broadcast == "same" and not (left or right):
        return a, a
    dtype = draft.get("other_dtype") or draft.dtype
    constant = not draft.aten and draft.point.seed % 3 == 0
    if right:
        recipe = Recipe("full") if dtype == "bool" else right
        return a, draft.given("b", right_shape, recipe, dtype, constant=constant)
    return a, draft.operand("b", right_shape, dtype, constant=constant)


def _scalar(draft: Draft, nonzero: bool) -> float:
    scalar = draft["scalar"] or int(nonzero)
    return scalar if dtypes.is_float(draft.dtype) or draft.dtype.startswith("int") else abs(scalar)
