"""What became of a run's cases."""

from __future__ import annotations

import threading
from collections import Counter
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
        verdict, precision = outcome.verdict, outcome.precision
        with self._lock:
            self._counts[verdict] += 1
            if verdict.judged:
                self._checked.update(node.op for node in program.nodes)
            else:
                reasons = self._unchecked.setdefault((_subject(program), verdict), Counter())
                room = outcome.reason in reasons or len(reasons) < _REASONS_AN_OPERATOR
                reasons[outcome.reason if room else "other reasons"] += 1
            if precision.everywhere or precision.matrix:
                self._precision.update(_statements(precision))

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


def _subject(program: Program) -> str:
    ops = program.ops
    return " + ".join(ops) if 0 < len(ops) <= _OPERATORS_NAMED else "(a larger graph)"


def _statements(precision: Precision) -> list[str]:
    places = {"": precision.everywhere, " in matrix products and convolutions": precision.matrix}
    return [
        f"{declared} as {held}{place}"
        for place, narrowed in places.items()
        for declared, held in narrowed.items()
        if declared != held
    ]
