"""The stages of one diagnosis, and the share of the time that each may take."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from .._backends.check import Checker
from .._dialects import isolation
from .._errors import OutOfTime, UsageError, first_line
from .._judge import Symptom
from .._program import GRADIENT, Program
from .._program.giant import is_giant
from .._program.trigger import Trigger
from . import control, converter, patterns, switches
from .budget import time_limit
from .cached_checker import CachedChecker, StageOver
from .causes import cured_cause, shown_cause
from .explain import explain
from .finding import Finding, Part, Topic
from .giant import explain_giant
from .identity import identify, sole_operator
from .links import core, lent_trigger
from .matching import leaves
from .recurrence import Recurrence, failure, failure_rate, fewer_earlier, fresh_failure, recur
from .search import Search
from .shrink import shrink, shrink_briefly
from .signature import FailureSignature
from .spellings import by_rank, respelt
from .steps import failing_step
from .triage import failing_copy, triage
from .weakness import weakness

_SHRINKING, _EXPLAINING = 0.55, 0.85  # the share of the time by which each must end
_BRIEF_SECONDS = 4.0

NOT_AGAIN = (
    "It did not fail again in a new process, alone or after the calls that came before it. "
    "It may be rare, or need a state that a longer run builds up."
)
_BRIEF = "The setting that cures a like graph cures it too, so its own conditions were not looked for."


def _with_explicit_padding(cached: CachedChecker, found: Recurrence) -> Recurrence:
    """With padding="same" the amounts follow from other arguments, and no trigger could name them."""
    lowered = any(node.variant == "padding" for node in found.program.nodes) and leaves(found.program)
    if lowered and len(found.program.nodes) == 1:
        program = by_rank(lowered)
        if outcome := failure(cached, program, FailureSignature.of(found.outcome)):
            return replace(found, program=program, outcome=outcome)
    return found


def _where_it_lies(cached: CachedChecker, found: Recurrence) -> Recurrence | None:
    """A copy of an operand, or one of a composite's kernels, that is at fault in place of the operator."""
    if copy := failing_copy(cached, found.program, found.outcome):
        return Recurrence(*copy, found.rate)
    step = failing_step(cached, found.program, found.outcome)
    if step is None or not step.is_one_of_several or GRADIENT in found.program.ops:
        return None
    if step.program.earlier:  # only a new process tells whether it needs that call
        return recur(cached, by_rank(step.program), step.outcome, ())
    return Recurrence(by_rank(step.program), step.outcome, found.rate)


class DiagnosisLike(Protocol):
    """A `Diagnosis`, or something that has one done in another process."""

    @property
    def finding(self) -> Finding: ...

    def run(self, seconds: float) -> None: ...

    def note(self, text: str) -> None: ...


def run_for(diagnosis: DiagnosisLike, checker: Checker, seconds: float) -> None:
    """Run a diagnosis for at most `seconds`. Raises OutOfTime only if the command's own time ends."""
    try:
        with time_limit(checker, seconds) as left:
            diagnosis.run(left)
    except (OutOfTime, UsageError):
        raise
    except Exception as error:  # an error on one case must not cost the run its other findings
        diagnosis.note(
            f"The diagnosis ended on an error in opvet: {type(error).__name__}: {first_line(error)}"
        )


class Diagnosis:
    """Shrinks and explains one faulty case. If it is cut short, `finding` holds all that is known so far."""

    def __init__(
        self,
        seen: Finding,
        history: Sequence[Program],
        known: Sequence[Trigger],
        checker: Checker,
        one_fault: bool = False,
        steady: bool = False,
        cures: Sequence[Mapping[str, str]] = (),
        by_part: bool = False,
        like: Sequence[Finding] = (),
        triage_only: bool = False,
    ) -> None:
        self._by_part = by_part  # begin with `seen.part`, which fails in other operators too
        self._like = like  # findings in other operators, whose smallest cases are tried on this one
        self._triage_only = triage_only  # only look for that part
        self._cures = cures  # of other findings; if one cures this case too, its diagnosis is kept short
        self._one_fault = one_fault  # the trigger is to cover the case first seen, whatever the evidence
        self._finding = seen
        self._history = history
        self._known = known  # the triggers of other faults, which shrinking must not walk into
        self._cached = CachedChecker(checker, steady)
        self._search: Search | None = None

    @property
    def finding(self) -> Finding:
        finding, search = self._finding, self._search
        if search is not None:
            finding = replace(finding, program=search.best, outcome=search.outcome)
        return replace(finding, id=identify(finding.program, finding.outcome, finding.trigger))

    def run(self, seconds: float) -> None:
        """Raises OutOfTime when the checker's deadline passes."""
        with isolation.within(lambda: self._cached.checker.deadline):
            self._run(seconds)

    def _run(self, seconds: float) -> None:
        cached, started = self._cached, time.monotonic()
        if self._triage_only:
            cached.until = started + _SHRINKING * seconds
            with contextlib.suppress(StageOver):
                part, cause = triage(cached, self._finding, self._history)
                self._learn(part=part, cause=self._finding.cause or cause)
            return
        if name := cached.checker.backend.converter:
            self.note(converter.unknown_step(name), Topic.CONVERTER)
        if is_giant(self._finding.program):
            for finding in explain_giant(self._finding, cached.checker):
                self._finding = finding
            if is_giant(self._finding.program):
                return
        cached.make_room(self._finding.program, self._finding.outcome)
        with cached.checker.impatient(self._finding.outcome.symptom is Symptom.HUNG):
            program = self._finding.program
            if cure := next((x for x in self._cures if switches.cures(x, program, cached.checker)), None):
                self._run_briefly(cure)
                return
            cached.until = started + _SHRINKING * seconds
            with contextlib.suppress(StageOver):
                if not self._shrink():
                    return
            cached.until = started + _EXPLAINING * seconds
            if self._search is None:
                return
            early = bool(self._finding.nodes and core(self._search.best))
            if early:  # the like graphs of a model wait for it, so it must not be left out for lack of time
                self._find_switch()
            with contextlib.suppress(StageOver):
                self._find_cause(self._search)
                if self._finding.trigger is None or self._search.best.earlier:
                    self._explain(self._search)
            self._describe(early)

    def note(self, text: str, topic: Topic | None = None) -> None:
        """Add a note to the finding."""
        self._finding = self._finding.with_note(text, topic)

    def _learn(self, **fields: Any) -> None:
        self._finding = replace(self._finding, **fields)

    def _run_briefly(self, cure: Mapping[str, str]) -> None:
        seen = self._finding
        self._learn(switch=cure, trigger=replace(Trigger.of(seen.program), loose=True))
        self.note(_BRIEF, Topic.BRIEF)
        self._cached.until = time.monotonic() + _BRIEF_SECONDS
        search = Search(self._cached, seen.program, seen.outcome)
        with contextlib.suppress(StageOver):
            shrink_briefly(search)
        if switches.cures(cure, search.best, self._cached.checker):
            trigger = replace(Trigger.of(search.best), loose=True)
            self._learn(program=search.best, outcome=search.outcome, trigger=trigger)

    def _shrink(self) -> bool:
        """False if the fault cannot be made to show again."""
        cached, seen = self._cached, self._finding
        part = seen.part if self._by_part else None
        moved = part and recur(cached, by_rank(part.program), part.outcome, ())
        found = moved or recur(cached, seen.program, seen.outcome, self._history)
        if found is None:
            self.note(NOT_AGAIN, Topic.NOT_AGAIN)
            return False
        self._learn(program=found.program, outcome=found.outcome, rate=found.rate)
        if not found.program.earlier:
            cached.expect_rate(found.rate)
            found = _with_explicit_padding(cached, found)
            # In a model, each faulty node needs a remedy of its own.
            if not (moved or seen.nodes or self._one_fault) and (moved := _where_it_lies(cached, found)):
                found = moved
                self._learn(part=seen.part or Part.of(found.program, found.outcome))
        if moved:
            self._learn(program=found.program, outcome=found.outcome, met_in=sole_operator(seen.program))
        if found.program.earlier:
            self._shrink_with_earlier(found)
            return True
        if found.rate == 1 and any(self._shares_fault_of(each, found) for each in self._like):
            return True
        search = self._search = Search(cached, found.program, found.outcome, self._known)
        shrink(search)
        rate = failure_rate(cached, search.best, FailureSignature.of(search.outcome))
        if rate < 1 and cached.tries == 1:  # it failed at the first try by chance, and misled the shrinker
            cached.fresh = rate == 0
            cached.expect_rate(rate)
            shrink(search)
        self._learn(shrunk=True, rate=1.0 if cached.fresh else rate or found.rate)
        return True

    def _shares_fault_of(self, other: Finding, found: Recurrence) -> bool:
        """Take over a finding's conditions, if its smallest case is this operator's smallest too."""
        if (trigger := lent_trigger(other, found.program)) is None:
            return False
        program = next(respelt(other.program, found.program.nodes[0].op))
        outcome = self._cached.outcome(program) if trigger.matches(program) else None
        if outcome is None or not FailureSignature.of(found.outcome).resembles(FailureSignature.of(outcome)):
            return False
        search = Search(self._cached, program, outcome, self._known)
        shrink(search)
        if search.best.elements < program.elements or not trigger.matches(search.best):
            return False
        self._search, search.first = search, found.program
        self._learn(trigger=trigger, shrunk=True)
        self.note(f"Its conditions are those of {other.id}, whose smallest case is its own too.")
        return True

    def _shrink_with_earlier(self, found: Recurrence) -> None:
        """Shrink in one process, which is quick; then trust only what fails in a new one."""
        cached = self._cached
        if found.program.same_model:  # each check loads the model anew, which nearly always clears its state
            search = self._search = Search(cached, found.program, found.outcome)
            shrink(search)
            if fresh_failure(cached, search.best, FailureSignature.of(search.outcome)):
                self._learn(shrunk=True)
                return
            self._search = None
        while fewer := fewer_earlier(cached, found):
            found = fewer
            self._learn(program=found.program, outcome=found.outcome)
        self._learn(trigger=Trigger.of(found.program))
        search = Search(cached, found.program, found.outcome)
        shrink(search)
        if outcome := fresh_failure(cached, search.best, FailureSignature.of(search.outcome)):
            found = Recurrence(search.best, outcome)
        self._search = Search(cached, found.program, found.outcome)
        self._learn(shrunk=outcome is not None)

    def _find_cause(self, search: Search) -> None:
        """Run the experiments by which findings of other operators are told to be the same fault."""
        cached, program = self._cached, search.best
        self._learn(cause=shown_cause(program, search.outcome) or self._finding.cause)
        if program.earlier:
            return
        self._learn(cause=cured_cause(cached, program, search.outcome) or self._finding.cause)
        if step := failing_step(cached, program, search.outcome):
            self._learn(step=None if program.private else replace(step.program, earlier=()))
        self._learn(weakness=weakness(cached, program, search.outcome, step.program if step else program))

    def _explain(self, search: Search) -> None:
        found = explain(
            self._cached, search.best, search.outcome, search.first, self._known, one_fault=self._one_fault
        )
        self._learn(trigger=found.trigger, neighbour=found.neighbour, notes=self._finding.notes + found.notes)

    def _find_switch(self) -> None:
        finding, checker = self.finding, self._cached.checker
        if finding.rate < 1 or finding.program.earlier:  # one passing run would prove nothing
            return
        switch, offered = switches.find_switch(finding.program, checker), checker.backend.switches
        self._learn(switch=switch)
        if len(finding.program.nodes) > 1 and switches.one_pass(switch, offered):
            named = " ".join(f"{key}={value}" for key, value in switch.items())
            self._learn(cause=finding.cause or f"the pass that {named} turns off")
        if meaning := switches.explanation(switch, offered):
            self.note(f"{switches.CURED_BY}{meaning}.", Topic.SWITCH)

    def _describe(self, has_switch: bool) -> None:
        finding, checker = self.finding, self._cached.checker
        program, search = finding.program, self._search
        self._learn(
            pattern=patterns.name_pattern(program, finding.outcome, checker, search.first if search else None)
        )
        self._learn(cause=patterns.CAUSES.get(self._finding.pattern, finding.cause))
        if finding.rate == 1 and not program.earlier:  # otherwise one passing run proves nothing
            self._learn(control=control.float32_control(program, checker))
            if not has_switch:
                self._find_switch()
            if checker.backend.converter:
                step = converter.step_at_fault(program, finding.outcome, self._finding.switch, checker)
                self.note(step, Topic.CONVERTER)
        if not self._cached.fatal:
            self._learn(kernels=checker.kernel(program))
