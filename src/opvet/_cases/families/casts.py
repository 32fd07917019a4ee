"""Every cast from one dtype to another."""

from __future__ import annotations

from collections.abc import Iterator

from ..._program import Recipe, Symbol, dtypes
from ..draft import Draft
from ..form import EVERY_DTYPE, MAPPED, Family, Form
from .axes import ELEMENTS, RANKS, elements

_DTYPES = (*EVERY_DTYPE, "uint16", "uint32", "uint64")


def _usual(source: str, target: str) -> Recipe | None:
    """The values to cast: the whole range of an integer, or floats that the integer target can hold."""
    if not dtypes.is_float(source):
        return Recipe("extremes", 0, 0, 0.3) if dtypes.is_integer(target) else None
    if dtypes.is_integer(target):
        least, most = dtypes.integer_range(target)
        return Recipe("uniform", 0, max(least, -300), min(most - 1, 300))
    return None


def _cast(draft: Draft) -> None:
    target, shape = draft["to"], elements(draft)
    x = draft.operand("x", shape, usual=_usual(draft.dtype, target) if draft["wide"] else None)
    if draft.op == "aten.copy_":
        draft.call(self=draft.given("target", shape, Recipe(), target), src=x)
    elif draft.aten:
        draft.call(self=x, dtype=Symbol("dtype", target))
    else:
        draft.call(input=x, to=Symbol("dtype", target))


def _forms() -> Iterator[Form]:
    for place, target in enumerate(_DTYPES):
        sources = tuple(dtype for dtype in _DTYPES if dtype != target)
        attributes = {"to": (target,), "wide": (True, False), **RANKS}
        share = 1 if place < len(EVERY_DTYPE) else 0.3
        for op, weight in (("aten.to.dtype", 1.1), ("aten.copy_", 0.08), ("Cast", 1)):
            yield Form(op, _cast, ELEMENTS, attributes, sources, MAPPED, weight * share, name=f"to {target}")


FAMILY = Family("cast", tuple(_forms()), ("casts",), shares={"past 2^16": 0.1})
