"""Telling a backend that lacks an operator from one that is gone, and now declines everything."""

from __future__ import annotations

from collections.abc import Sequence

from ..._backends.check import Checker, Lost, is_own_failure
from ..._judge import Outcome, Verdict
from ..._program import Program
from ..._report.text import without_details

_MOST_ELEMENTS = 1 << 12
_MOST_REFUSALS = 64  # in a row, of kinds that a working backend gave before


class Canary:
    """A small case that has passed on one checker. It runs again after each new kind of refusal."""

    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._case: Program | None = None
        self._harmless: set[str] = set()
        self._refusals = 0

    def note(self, programs: Sequence[Program], outcomes: Sequence[Outcome | None]) -> None:
        """Look at a batch before it is counted. Raises Lost if the backend now refuses the small case."""
        kinds, passed = set(), []
        for program, outcome in zip(programs, outcomes, strict=True):
            if outcome is None:
                continue
            if _is_refusal(outcome):
                kinds.add(without_details(outcome.reason))
                self._refusals += 1
            elif outcome.verdict.judged:
                self._refusals = 0
                passed += [program] if outcome.verdict is Verdict.OK and not program.earlier else []
        if passed and (self._case is None or self._case.elements > _MOST_ELEMENTS):
            self._choose(min(passed, key=lambda program: (not program.elements, program.elements)))
        if self._case and (kinds - self._harmless or self._refusals >= _MOST_REFUSALS):
            again = self._checker.check(self._case)
            if _is_refusal(again):
                raise Lost(f"it now refuses a case that it ran before ({again.reason})")
            self._harmless |= kinds
            self._refusals = 0

    def _choose(self, program: Program) -> None:
        """A case that passed in a pack may be declined alone, so it is tried alone first."""
        if self._case and program.elements > _MOST_ELEMENTS:
            return
        if self._checker.backend.pack == 1 or self._checker.check(program).verdict is Verdict.OK:
            self._case = program


def _is_refusal(outcome: Outcome) -> bool:
    return outcome.verdict is Verdict.UNSUPPORTED or is_own_failure(outcome)
