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
_MEMBERS = replace(_UNIQUE, first=("past 2^24", "past 2^53"))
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
    batch = (2,) if draft.get("batched") else ()
    edges = draft.given("edges", (*batch, length), Recipe("ramp", 0, -(length // 2), 1))
    usual = Recipe("integers", 0, -length, length * (1 + len(batch)))
    values = draft.operand("x", (*batch, draft["values"]), usual=usual)
    key = "boundaries" if "bucketize" in draft.op else "sorted_sequence"
    draft.call(**{key: edges}, self=values, **draft.pick("right", "out_int32"))


def _isin(draft: Draft) -> None:
    elements, tested = draft.operand("x", (draft["values"],)), draft.operand("tested", (draft["length"],))
    draft.work = draft["values"] * draft["length"] // 16
    draft.call(elements=elements, test_elements=tested, **draft.pick("invert"))


def _unique(draft: Draft) -> None:
    x = draft.operand("x", (draft["length"],))
    if draft.aten:
        draft.call_many(3, self=x, sorted=True, return_inverse=True, return_counts=True)
    else:
        draft.call_many(4, X=x, sorted=draft["sorted"])


_ORDER = PLACES | {"descending": (False, True)}
_TOP = PLACES | _RANKS | {"largest": (True, False)}
_LENGTH = {"length": ALONG["length"]}
_SOUGHT = _LENGTH | {"values": Role((4, 17))}
_BATCHED = {"batched": (False, True)}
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
        Form("aten.searchsorted.Tensor", _search, _SOUGHT, _SEARCH | _BATCHED, _SEARCHED, _UNIQUE),
        Form("aten.bucketize.Tensor", _search, _SOUGHT, _SEARCH, _SEARCHED, _UNIQUE, 0.4),
        Form("aten.isin.Tensor_Tensor", _isin, _SOUGHT, {"invert": (False, True)}, NUMBERS, _MEMBERS, 0.5, 2),
        Form("aten._unique2", _unique, _LENGTH, {}, NUMBERS, _UNIQUE, 0.7),
        Form("TopK", _top, ALONG, _TOP, NUMBERS, _RANKED, 3),
        Form("Unique", _unique, _LENGTH, {"sorted": (1, 0)}, NUMBERS, _UNIQUE, 0.5),
    ),
    ("sort",),
)
