"""What became of a run's cases."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

from .._dialects import Precision
from .._judge import Outcome, Verdict
from .._program import Program

_REASONS_AN_OPERATOR = 3  # messages quote shapes and names, so there is no end to them
_OPERATORS_NAMED = 3


class Tally:
    """Any thread may add to it or read it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = dict.fromkeys(Verdict, 0)
        self._checked: set[str] = set()
        self._unchecked: dict[tuple[str, Verdict], Counter[str]] = {}
        self._precision: set[str] = set()

    def add(self, program: Program, outcome: Outcome) -> None:
        self.enter(program.ops, outcome.verdict, outcome.reason, statements(outcome.precision))

    def enter(
        self, ops: Sequence[str], verdict: Verdict, reason: str, precision: Sequence[str], cases: int = 1
    ) -> None:
        with self._lock:
            self._counts[verdict] += cases
            if verdict.judged:
                self._checked.update(ops)
            else:
                reasons = self._unchecked.setdefault((_subject(ops), verdict), Counter())
                room = reason in reasons or len(reasons) < _REASONS_AN_OPERATOR
                reasons[reason if room else "other reasons"] += cases
            self._precision.update(precision)

    def fields(self) -> dict[str, Any]:
        """Its part of a `Report`."""
        with self._lock:
            unchecked = [
                {"op": op, "verdict": verdict.value, "reason": reason, "cases": cases}
                for (op, verdict), reasons in sorted(self._unchecked.items())
                for reason, cases in reasons.items()
            ]
            return {
                "counts": {verdict.value: count for verdict, count in self._counts.items()},
                "checked_ops": tuple(sorted(self._checked)),
                "not_checked": tuple(unchecked),
                "precision": tuple(sorted(self._precision)),
            }


def _subject(ops: Sequence[str]) -> str:
    return " + ".join(ops) if 0 < len(ops) <= _OPERATORS_NAMED else "(a larger graph)"


def statements(precision: Precision) -> tuple[str, ...]:
    if not (precision.everywhere or precision.matrix):
        return ()
    places = {"": precision.everywhere, " in matrix products and convolutions": precision.matrix}
    return tuple(
        f"{declared} as {held}{place}"
        for place, narrowed in places.items()
        for declared, held in narrowed.items()
        if declared != held
    )
