"""Counts of a run's cases: by verdict, by the reason why they were not judged, and by precision."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from .._judge import Outcome, Verdict
from .._program import Program
from .._report.text import without_details
from .precision import Narrowing, in_words, narrowings

_REASONS_AN_OPERATOR = 8  # messages may quote anything, so there is no end to them
_NOT_KEPT = "the message was not kept, since this operator has too many different ones"
_OPERATORS_NAMED = 3


class Tally:
    """Counts cases for the report. Any thread may add to it or read it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = dict.fromkeys(Verdict, 0)
        self._checked: set[str] = set()
        # By operator and verdict, then by kind of reason: one such reason, and the number of cases.
        self._unchecked: dict[tuple[str, Verdict], dict[str, tuple[str, int]]] = {}
        self._stated: set[Narrowing] = set()
        self._applied: set[Narrowing] = set()  # those that some case's dtypes and operators meet

    def add(self, program: Program, outcome: Outcome) -> None:
        """Count a case of this run."""
        stated = narrowings(outcome.precision)
        with self._lock:
            self._count(program.ops, outcome.verdict, outcome.reason, 1)
            self._stated.update(stated)
            self._applied.update([one for one in stated if one not in self._applied and one.affects(program)])

    def restore(
        self, ops: Sequence[str], verdict: Verdict, reason: str, precision: Sequence[str], cases: int
    ) -> None:
        """Count cases as a journal holds them."""
        stated = list(map(Narrowing.parse, precision))
        with self._lock:
            self._count(ops, verdict, reason, cases)
            self._stated.update(stated)
            self._applied.update(stated)

    def fields(self) -> dict[str, Any]:
        """Its part of a `Report`."""
        with self._lock:
            unchecked = [
                {"op": op, "verdict": verdict.value, "reason": reason, "cases": cases}
                for (op, verdict), reasons in sorted(self._unchecked.items())
                for reason, cases in sorted(reasons.values())
            ]
            return {
                "counts": {verdict.value: count for verdict, count in self._counts.items()},
                "checked_ops": tuple(sorted(self._checked)),
                "not_checked": tuple(unchecked),
                "precision": tuple(sorted(map(str, self._stated))),
                "_precision_in_words": in_words(self._applied),
            }

    def _count(self, ops: Sequence[str], verdict: Verdict, reason: str, cases: int) -> None:
        self._counts[verdict] += cases
        if verdict.judged:
            self._checked.update(ops)
            return
        subject = " + ".join(ops) if 0 < len(ops) <= _OPERATORS_NAMED else f"a graph of {len(ops)} operators"
        reasons, kind = self._unchecked.setdefault((subject, verdict), {}), without_details(reason)
        if kind not in reasons and len(reasons) >= _REASONS_AN_OPERATOR:
            kind = reason = _NOT_KEPT
        example, before = reasons.get(kind, (reason, 0))
        reasons[kind] = min(example, reason), before + cases  # the same example in whatever order they come
