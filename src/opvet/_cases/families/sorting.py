"""Sorting, selecting by rank, and searching in what is sorted."""

from __future__ import annotations

from dataclasses import replace

from ..._program import Recipe
from ..._program.recipes import DISTINCT
from ..draft import Draft
from ..form import NON_FINITE, NUMBERS, SELECTED, TIES, Data, Family, Form, Role
from .axes import ALONG, PLACES, along

_RANKED = replace(SELECTED, usual=(DISTINCT, TIES))
_UNIQUE = Data((TIES, Recipe("integers", 0, -100, 100)), NON_FINITE | {"zeros"})
_RANKS = {"rank": (2, 1, 5, "all", "half", 17)}


def _rank(draft: Draft) -> int:
    length = draft["length"]
    return min({"all": length, "half": (length + 1) // 2}.get(draft["rank"], draft["rank"]), length)


def _sort(draft: Draft) -> None:
    shape, axis = along(draft)
    results = 1 if "argsort" in draft.op else 2
    x = draft.operand("x", shape)
    draft.call_many(results, self=x, dim=axis, **draft.pick("stable", "descending"))


def _top(draft: Draft) -> None:
    shape, axis = along(draft)
    x = draft.operand("x", shape)
    if draft.aten:
        draft.call_many(2, self=x, k=_rank(draft), dim=axis, **draft.pick("largest"))
    else:
        draft.call_many(
            2, X=x, K=draft.literal("k", [_rank(draft)]), axis=axis, largest=int(draft["largest"])
        )


def _median(draft: Draft) -> None:
    shape, axis = along(draft)
    draft.call_many(2, self=draft.operand("x", shape), dim=axis)


def _search(draft: Draft) -> None:
    length = draft["length"]
    edges = draft.given("edges", (length,), Recipe("ramp", 0, -(length // 2), 1))
    values = draft.operand("x", (draft["values"],), usual=Recipe("integers", 0, -length, length))
    draft.call(sorted_sequence=edges, self=values, **draft.pick("right", "out_int32"))


def _unique(draft: Draft) -> None:
    x = draft.operand("x", (draft["length"],))
    if draft.aten:
        draft.call_many(3, self=x, sorted=True, return_inverse=True, return_counts=True)
    else:
        draft.call_many(4, X=x, sorted=draft["sorted"])


_ORDER = PLACES | {"descending": (False, True)}
_TOP = PLACES | _RANKS | {"largest": (True, False)}
_LENGTH = {"length": ALONG["length"]}
_SEARCH = {"right": (None, True), "out_int32": (None, True)}
_SEARCHED = ("float32", "int64", "int32", "float64")

FAMILY = Family(
    "sorting",
    (
        Form("aten.sort.stable", _sort, ALONG, _ORDER | {"stable": (True, False)}, NUMBERS, _RANKED, 3),
        Form("aten.sort", _sort, ALONG, _ORDER, NUMBERS, _RANKED, 2),
        Form("aten.argsort.stable", _sort, ALONG, _ORDER | {"stable": (True,)}, NUMBERS, _RANKED),
        Form("aten.argsort", _sort, ALONG, _ORDER, NUMBERS, _RANKED),
        Form("aten.topk", _top, ALONG, _TOP, NUMBERS, _RANKED, 4),
        Form("aten.kthvalue", _top, ALONG, PLACES | _RANKS, NUMBERS, _RANKED, 0.7),
        Form("aten.median.dim", _median, ALONG, PLACES, NUMBERS, _RANKED),
        Form(
            "aten.searchsorted.Tensor",
            _search,
            _LENGTH | {"values": Role((4, 17))},
            _SEARCH,
            _SEARCHED,
            _UNIQUE,
        ),
        Form("aten._unique2", _unique, _LENGTH, {}, NUMBERS, _UNIQUE, 0.7),
        Form("TopK", _top, ALONG, _TOP, NUMBERS, _RANKED, 3),
        Form("Unique", _unique, _LENGTH, {"sorted": (1, 0)}, NUMBERS, _UNIQUE, 0.5),
    ),
    ("sort",),
)
