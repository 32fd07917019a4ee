"""The stages of one diagnosis, and the share of the time that each may take."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .._backends.check import Checker
from .._dialects import isolation
from .._judge import Symptom, Verdict
from .._program import Program
from .._program.giant import is_giant
from .._program.trigger import Trigger
from . import control, patterns, switches
from .cached_checker import CachedChecker, StageOver
from .copies import copies
from .explain import explain
from .finding import Finding
from .giant import explain_giant
from .identity import identify
from .matching import leaves
from .recurrence import Recurrence, failure, failure_rate, fewer_earlier, fresh_failure, recur
from .search import Search
from .shrink import shrink
from .signature import FailureSignature
from .spellings import by_rank

_SHRINKING, _EXPLAINING = 0.55, 0.85  # the share of the time by which each must end

NOT_AGAIN = (
    "It did not fail again in a new process, alone or after the calls that came before it. "
    "It may be rare, or need a state that a longer run builds up."
)


def _with_explicit_padding(lab: CachedChecker, found: Recurrence) -> Recurrence:
    """With padding="same" the amounts follow from other arguments, and no trigger could name them."""
    lowered = any(node.variant == "padding" for node in found.program.nodes) and leaves(found.program)
    if lowered and len(found.program.nodes) == 1:
        program = by_rank(lowered)
        if outcome := failure(lab, program, FailureSignature.of(found.outcome)):
            return replace(found, program=program, outcome=outcome)
    return found


def _as_a_copy(lab: CachedChecker, found: Recurrence) -> Recurrence:
    """If an operand does not survive a copy, the operator is not to blame."""
    for program in copies(found.program) if found.outcome.verdict is Verdict.WRONG else ():
        if outcome := failure(lab, program, FailureSignature(Verdict.WRONG, Symptom.VALUES)):
            return replace(found, program=program, outcome=outcome)
    return found


class Diagnosis:
    """Work on one faulty case. Whenever it is cut short, `finding` holds all that is known so far."""

    def __init__(
        self,
        seen: Finding,
        history: Sequence[Program],
        known: Sequence[Trigger],
        checker: Checker,
        one_fault: bool = False,
        steady: bool = False,
    ) -> None:
        self._one_fault = one_fault  # the trigger is to cover the case first seen, whatever the evidence
        self._finding = seen
        self._history = history
        self._known = known  # the triggers of other faults, which shrinking must not walk into
        self._lab = CachedChecker(checker, steady)
        self._search: Search | None = None

    @property
    def finding(self) -> Finding:
        finding, search = self._finding, self._search
        if search is not None:
            finding = replace(finding, program=search.best, outcome=search.outcome)
        notes = list(finding.notes)
        if private := [name for name, tensor in finding.program.inputs.items() if tensor.private]:
            why = "no other values were found that fail" if finding.shrunk else "it is not fully shrunk"
            notes.append(
                f"The case holds values from your model or inputs ({len(private)} of its inputs): {why}."
            )
        name = identify(finding.program, finding.outcome, finding.trigger)
        return replace(finding, id=name, notes=tuple(notes))

    def run(self, seconds: float) -> None:
        """Raises OutOfTime when the checker's deadline passes."""
        with isolation.within(lambda: self._lab.checker.deadline):
            self._run(seconds)

    def _run(self, seconds: float) -> None:
        lab, started = self._lab, time.monotonic()
        if is_giant(self._finding.program):
            for finding in explain_giant(self._finding, lab.checker):
                self._finding = finding
            if is_giant(self._finding.program):
                return
        lab.make_room(self._finding.program, self._finding.outcome)
        with lab.checker.impatient(self._finding.outcome.symptom is Symptom.HUNG):
            lab.until = started + _SHRINKING * seconds
            with contextlib.suppress(StageOver):
                if not self._shrink():
                    return
            lab.until = started + _EXPLAINING * seconds
            if self._search is None:
                return
            with contextlib.suppress(StageOver):
                self._explain(self._search)
            self._describe()

    def note(self, text: str) -> None:
        self._learn(notes=(*self._finding.notes, text))

    def _learn(self, **fields: Any) -> None:
        self._finding = replace(self._finding, **fields)

    def _shrink(self) -> bool:
        """False if the fault cannot be made to show again."""
        lab, seen = self._lab, self._finding
        found = recur(lab, seen.program, seen.outcome, self._history)
        if found is None:
            self.note(NOT_AGAIN)
            return False
        self._learn(program=found.program, outcome=found.outcome, rate=found.rate)
        if found.program.earlier:
            self._shrink_with_earlier(found)
            return True
        lab.expect_rate(found.rate)
        found = _with_explicit_padding(lab, found)
        if not (seen.nodes or self._one_fault):  # in a model, each faulty node needs a remedy of its own
            found = _as_a_copy(lab, found)
        search = self._search = Search(lab, found.program, found.outcome, self._known)
        shrink(search)
        rate = failure_rate(lab, search.best, FailureSignature.of(search.outcome))
        if rate < 1 and lab.tries == 1:  # it failed at the first try by chance, and misled the shrinker
            lab.fresh = rate == 0
            lab.expect_rate(rate)
            shrink(search)
        self._learn(shrunk=True, rate=1.0 if lab.fresh else rate or found.rate)
        return True

    def _shrink_with_earlier(self, found: Recurrence) -> None:
        """Shrink in one process, which is quick; then trust only what fails in a new one."""
        lab = self._lab
        while fewer := fewer_earlier(lab, found):
            found = fewer
            self._learn(program=found.program, outcome=found.outcome)
        self._learn(trigger=Trigger.of(found.program))
        search = Search(lab, found.program, found.outcome)
        shrink(search)
        if outcome := fresh_failure(lab, search.best, FailureSignature.of(search.outcome)):
            found = Recurrence(search.best, outcome)
        self._search = Search(lab, found.program, found.outcome)
        self._learn(shrunk=outcome is not None)

    def _explain(self, search: Search) -> None:
        found = explain(
            self._lab, search.best, search.outcome, search.first, self._known, one_fault=self._one_fault
        )
        self._learn(trigger=found.trigger, neighbour=found.neighbour, notes=self._finding.notes + found.notes)

    def _describe(self) -> None:
        finding, checker = self.finding, self._lab.checker
        program, search = finding.program, self._search
        self._learn(
            pattern=patterns.name_pattern(program, finding.outcome, checker, search.first if search else None)
        )
        if finding.rate == 1 and not program.earlier:  # otherwise one passing run proves nothing
            self._learn(control=control.float32_control(program, checker))
            self._learn(switch=switches.find_switch(program, checker))
            if meaning := switches.explanation(self.finding.switch, checker.backend.switches):
                self.note(f"{switches.CURED_BY}{meaning}.")
        if not self._lab.fatal:
            self._learn(kernels=checker.kernel(program))
