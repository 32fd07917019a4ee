"""The page's charts of a whole run: the error along a model's nodes, and a sweep's coverage."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..._cases.case import CaseKind
from ..._program import GRADIENT
from ..precision import cosine
from .cards import Card

_DECADES = 9  # of relative error, below 1
_MOST_BARS, _MOST_ROWS = 240, 1500
_FIELDS = ("name", "op", "verdict", "error", "error_together")
_SEVERITY = {"wrong": 5, "crash": 4, "imprecise": 3, "ok": 2}


@dataclass(frozen=True)
class NodeRow:
    """One node of a model, in the chart and in the table."""

    number: int
    card: Card | None  # of the finding that it is part of
    name: str
    op: str
    alone: str  # its verdict when it ran alone
    error: float | None
    together: float | None  # the error of the faulty group of nodes that it is in, or of its gradient

    @property
    def verdict(self) -> str:
        return self.card.record.verdict if self.card else self.alone

    @property
    def error_text(self) -> str:
        alone, together = _worded(self.error), _worded(self.together)
        return f"{alone}, together {together}" if together else alone

    @property
    def heights(self) -> tuple[float, float]:
        """Alone and together, in percent of the chart."""
        return _height(self.error), 100 if self.verdict == "crash" else _height(self.together)


def _worded(error: float | None) -> str:
    return "" if error is None else {0.0: "exact", math.inf: "not finite"}.get(error, f"{error:.2g}")


def _height(error: float | None) -> float:
    return round(100 * min(max(1 + math.log10(error) / _DECADES, 0), 1), 1) if error else 0


@dataclass(frozen=True)
class Profile:
    """The chart of errors along a model, and its table."""

    total: int
    nodes_a_bar: int
    bars: Sequence[NodeRow]  # the worst of each group
    rows: Sequence[NodeRow]


def profile(model: Mapping[str, Any], cards: Sequence[Card]) -> Profile | None:
    """From the `model` section of a report. None if that lists no nodes."""
    blamed = {name: card for card in reversed(cards) for name in card.record.nodes}
    nodes = [
        NodeRow(number, blamed.get(node["name"]), *(node[key] for key in _FIELDS))
        for number, node in enumerate(model.get("profile", ()), 1)
    ]
    if not nodes:
        return None

    def badness(row: NodeRow) -> tuple[int, float]:
        return _SEVERITY.get(row.verdict, 0), row.error or 0

    step = math.ceil(len(nodes) / _MOST_BARS)
    bars = [max(nodes[start : start + step], key=badness) for start in range(0, len(nodes), step)]
    worst = sorted(nodes, key=badness, reverse=True)[:_MOST_ROWS]
    return Profile(len(nodes), step, bars, sorted(worst, key=lambda row: row.number))


@dataclass(frozen=True)
class RankingRow:
    """One line in the drawing of a quantised model's cosine, as its quantisers are made exact in turn."""

    node: str
    why: str
    alone: str
    regained: str
    widths: tuple[float, float]  # of what was there before and of what it regains, in percent


def ranking(model: Mapping[str, Any]) -> list[RankingRow]:
    """From the `model` section of a report. The first row is the model as it is."""
    section = model.get("precision") or {}
    if not section.get("ranking"):
        return []
    before = min(output["cosine"] for output in section["outputs"])
    rows = [RankingRow("the model as it is", "", "", cosine(before), (100 * max(before, 0), 0))]
    for row in section["ranking"]:
        after = row["cosine_regained"]
        widths = 100 * max(min(before, after), 0), 100 * max(after - max(before, 0), 0)
        rows.append(RankingRow(row["node"], row["why"], cosine(row["cosine_alone"]), cosine(after), widths))
        before = after
    return rows


@dataclass(frozen=True)
class OperatorRow:
    """One operator in the coverage grid."""

    op: str
    cases: Sequence[int]  # judged, by what they vary
    absent: str  # why there are none, or ""
    card: Card | None

    @property
    def alone(self) -> bool:
        """Whether its finding needs no other operator."""
        return self.card is not None and _is_of_one(self.card)


def _is_of_one(card: Card) -> bool:
    return len(set(card.record.ops) - {GRADIENT}) == 1


@dataclass(frozen=True)
class Coverage:
    """The grid of a sweep's cases: a row for each operator, a column for each kind of case."""

    kinds: Sequence[str]
    rows: Sequence[OperatorRow]


def coverage(section: Mapping[str, Any], cards: Sequence[Card]) -> Coverage | None:
    """Operators with a finding come first."""
    if not section:
        return None
    judged = section["judged"]
    kinds = [kind.value for kind in CaseKind if any(kind.value in cases for cases in judged.values())]
    telling = sorted(cards, key=_is_of_one, reverse=True)
    blamed = {op: card for card in reversed(telling) for op in card.record.ops}
    rows = [
        OperatorRow(op, [cases.get(kind, 0) for kind in kinds], "", blamed.get(op))
        for op, cases in judged.items()
    ]
    rows.sort(key=lambda row: (not row.alone, not row.card))
    for key, why in (("never_judged", "tried, but never judged"), ("not_reached", "not reached")):
        rows += [OperatorRow(op, (), why, None) for op in section[key]]
    return Coverage(kinds, rows)
