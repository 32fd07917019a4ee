"""Telling a backend that lacks an operator from one that is gone, and now declines everything."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..._check import Checker, Lost, is_own_failure
from ..._judge import Outcome, Verdict
from ..._program import Program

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
        """Call it before a batch is entered. Raises Lost."""
        kinds = set()
        for program, outcome in zip(programs, outcomes, strict=True):
            if outcome is None:
                continue
            if _is_refusal(outcome):
                kinds.add(re.sub(r"'[^']*'|\d+", "", outcome.reason))
                self._refusals += 1
            elif outcome.verdict.judged:
                self._refusals = 0
                if outcome.verdict is Verdict.OK and self._is_better(program):
                    self._case = program
        if self._case and (kinds - self._harmless or self._refusals >= _MOST_REFUSALS):
            again = self._checker.check(self._case)
            if _is_refusal(again):
                raise Lost(f"it now refuses a case that it ran before ({again.reason})")
            self._harmless |= kinds
            self._refusals = 0

    def _is_better(self, program: Program) -> bool:
        if self._case is None:
            return True
        return not program.earlier and 0 < program.elements <= _MOST_ELEMENTS < self._case.elements


def _is_refusal(outcome: Outcome) -> bool:
    return outcome.verdict is Verdict.UNSUPPORTED or is_own_failure(outcome)
