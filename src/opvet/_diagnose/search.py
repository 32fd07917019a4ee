"""The simplest failing case so far, and the one place that decides whether a proposal replaces it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from .._judge import Outcome, Verdict
from .._program import Program
from .._program.trigger import Trigger
from .cached_checker import CachedChecker
from .gradients import refitted
from .recurrence import mirrored
from .signature import FailureSignature
from .simplicity import FEW_ELEMENTS, simplicity

_CURES_KEPT = 2


class Likeness(enum.Enum):
    """How closely a proposal's failure must match the last one."""

    VERDICT = enum.auto()  # other nodes give other results, so only the kind of failure can be compared
    KEPT = enum.auto()  # it shows nothing new
    WHOLE = enum.auto()  # and nothing less: plainer values must not hide a part of the fault


class Search:
    def __init__(
        self, lab: CachedChecker, program: Program, outcome: Outcome, avoid: Sequence[Trigger] = ()
    ) -> None:
        self.lab = lab
        self.best = program
        self.outcome = outcome
        self.first = program  # the first failing case that had the nodes of `best`
        self.lenient = False  # whether a far smaller case may show other wrong values
        self.balked = False  # whether such a case was refused
        self._unlike: set[object] = set()  # proposals that fail in another way
        self._cures: list[Callable[[Program], Iterable[Program]]] = []
        self._avoid = avoid  # the triggers of other faults
        self._look = FailureSignature.of(outcome)
        self._simplicity = simplicity(program)

    def attempt(self, candidate: Program | None, likeness: Likeness = Likeness.KEPT) -> bool:
        """Make a proposal the best case, if it is simpler and fails in the same way."""
        if candidate is None:
            return False
        candidate = self._completed(candidate)
        order = simplicity(candidate)
        if order >= self._simplicity or any(trigger.matches(candidate) for trigger in self._avoid):
            return False
        question = self.lab.fingerprint(candidate), likeness, self.lenient
        outcome = None if question in self._unlike else self.lab.outcome(candidate)
        if outcome is None or not outcome.verdict.faulty:
            return False
        look = FailureSignature.of(outcome)
        if not self._accepts(candidate, look, likeness):
            self._unlike.add(question)
            self.balked |= self._is_far_smaller(candidate) and self._look.resembles(look)
            return False
        if len(candidate.nodes) != len(self.best.nodes):
            self.first = candidate
            self._cures.clear()
        self.best, self.outcome, self._look, self._simplicity = candidate, outcome, look, order
        return True

    def attempt_any(self, candidates: Iterable[Program | None], likeness: Likeness = Likeness.KEPT) -> bool:
        return any(self.attempt(candidate, likeness) for candidate in candidates)

    def attempt_cure(self, edit: Callable[[Program], Iterable[Program]]) -> None:
        """Attempt an edit that takes a feature away. If the case then passes, the fault needs it."""
        for candidate in edit(self.best):
            if self.attempt(candidate):
                return
            known = self.lab.known(self._completed(candidate))
            if known is not None and known.verdict is Verdict.OK:
                self._cures.append(edit)
                return

    def _is_still_cured(self, candidate: Program) -> bool:
        """New values that fail without a feature that the old ones needed have met another fault."""
        for edit in self._cures[: 1 if self.lab.slow else _CURES_KEPT]:
            cured = next(filter(self.valid, edit(candidate)), None)
            if cured and (outcome := self.lab.outcome(self._completed(cured))) and outcome.verdict.faulty:
                return False
        return True

    def valid(self, candidate: Program) -> bool:
        return self.lab.valid(self._completed(candidate))

    def descend(self, rungs: Sequence[int], reaches: Callable[[int], bool]) -> None:
        """Get to the lowest of these ascending rungs that `reaches` can, with few checks."""
        if self.lab.fatal:  # passing cases are the cheap ones: climb until one fails
            any(map(reaches, rungs))
        else:
            self.bisect(rungs, reaches)

    @staticmethod
    def bisect(rungs: Sequence[int], reaches: Callable[[int], bool]) -> None:
        low, high = 0, len(rungs)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if reaches(rungs[middle]) else (middle + 1, high)

    def _completed(self, candidate: Program) -> Program:
        candidate = refitted(candidate)
        if not candidate.earlier:
            return candidate
        return replace(
            candidate, earlier=tuple(mirrored(earlier, self.best, candidate) for earlier in candidate.earlier)
        )

    def _is_far_smaller(self, candidate: Program) -> bool:
        return self.best.elements > max(FEW_ELEMENTS, 2 * candidate.elements - 1)

    def _accepts(self, candidate: Program, look: FailureSignature, likeness: Likeness) -> bool:
        known = self._look
        if likeness is Likeness.VERDICT and not known.message:
            # Fewer nodes are allowed less error, so what was imprecise among many may be plainly wrong.
            return look.verdict is known.verdict or (known.verdict, look.verdict) == (
                Verdict.IMPRECISE,
                Verdict.WRONG,
            )
        if self.lenient and self._is_far_smaller(candidate):
            return known.resembles(look)
        if likeness is not Likeness.WHOLE:
            return known.is_kept_by(look)
        return known.is_kept_by(look) and look.signs == known.signs and self._is_still_cured(candidate)
