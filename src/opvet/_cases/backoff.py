"""Skip most cases of a kind that the backend keeps declining, or keeps crashing on."""

from __future__ import annotations

from collections import Counter

from .._judge import Outcome, Symptom, Verdict
from .case import SweepCase

_PATIENCE = 3  # refusals in a row before any case is skipped
_MOST_SKIPPED = 32  # in a row, so every kind of case is tried again in the end
_FATAL = 4  # a crash or hang counts as so many refusals, since it costs a new process


class Backoff:
    """Ask `skips` before a case runs, and `note` its outcome.

    Each refusal in a row doubles the number of similar cases that are skipped before the next try.
    """

    def __init__(self) -> None:
        self._refusals: Counter[tuple[object, ...]] = Counter()
        self._skipped: Counter[tuple[object, ...]] = Counter()

    def skips(self, case: SweepCase) -> bool:
        keys = _keys(case)
        for key in keys:
            excess = self._refusals[key] - _PATIENCE
            if excess >= 0 and self._skipped[key] < min(2 ** min(excess, 10), _MOST_SKIPPED):
                self._skipped[key] += 1
                return True
        for key in keys:
            self._skipped.pop(key, None)
        return False

    def note(self, case: SweepCase, outcome: Outcome) -> None:
        by_dtype, by_kind = _keys(case)
        if outcome.symptom in (Symptom.DIED, Symptom.HUNG):
            self._refusals[by_kind] += _FATAL
        elif outcome.verdict is Verdict.UNSUPPORTED:
            self._refusals.update((by_dtype, by_kind))
        else:
            self._refusals.pop(by_dtype, None)
            self._refusals.pop(by_kind, None)


def _keys(case: SweepCase) -> tuple[tuple[object, ...], tuple[object, ...]]:
    return (case.ops, case.dtype), (case.ops, case.dtype, case.kind)
