"""Which operators a run checked under which kinds of trigger, and which pairs of conditions it met."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from .._judge import Verdict
from .case import CaseKind
from .conditions import MetPairs


class SweepCoverage:
    """Counts the judged cases by operator and kind, for the report's `coverage` section."""

    def __init__(self) -> None:
        self.skipped: Counter[str] = Counter()  # cases, by reason
        self.pairs = MetPairs()  # of the judged cases
        self._judged: defaultdict[str, Counter[CaseKind]] = defaultdict(Counter)
        self._tried: set[str] = set()
        self._kinds: set[CaseKind] = set()

    def add(self, ops: Sequence[str], kind: CaseKind, verdict: Verdict, cases: int = 1) -> None:
        self._kinds.add(kind)
        self._tried.update(ops)
        if verdict.judged:
            for op in ops:
                self._judged[op][kind] += cases

    def as_json(self, planned: Collection[str]) -> dict[str, Any]:
        """`planned` are the operators that the plan has cases for."""
        kinds = [kind for kind in CaseKind if kind in self._kinds]
        judged = sorted(self._judged.items())
        return {
            "judged": {
                op: {kind.value: cases[kind] for kind in kinds if cases[kind]} for op, cases in judged
            },
            "kinds_not_judged": {
                op: missing for op, cases in judged if (missing := [k.value for k in kinds if not cases[k]])
            },
            "pairs": {op: {"met": met, "of": every} for op, (met, every) in self.pairs.counts().items()},
            "never_judged": sorted(self._tried - set(self._judged)),
            "not_reached": sorted(set(planned) - self._tried),
            "skipped": dict(self.skipped),
        }
