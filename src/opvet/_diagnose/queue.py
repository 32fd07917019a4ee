"""The one queue in which every command's faulty cases wait for diagnosis."""

from __future__ import annotations

import heapq
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from .._backends.check import Checker, OutOfTime
from .._dialects import Trait, dialect
from .._judge import Outcome, Verdict
from .._program import Program
from .budget import Budget, Pace, default_seconds
from .finding import Finding
from .finding_set import FindingSet
from .links import core
from .matching import leaves
from .pipeline import Diagnosis, DiagnosisLike, run_for
from .spellings import family_of

_NEAR = 4  # allowances
_MANY_NODES = 16


class QueueOwner(Protocol):
    """What the queue needs of a command's run. A `Session` is one."""

    @property
    def finding_set(self) -> FindingSet: ...

    @property
    def started(self) -> float: ...

    @property
    def deadline(self) -> float: ...

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None: ...

    def reporting(self) -> AbstractContextManager[None]:
        """An error of opvet's own ends the block, and the run goes on."""


@dataclass(frozen=True, eq=False)
class DiagnosisResult:
    """What one diagnosis gave, before it was merged with other findings."""

    seen: Finding  # the case as it was met
    finding: Finding
    nearby: tuple[str, ...]  # `nearby_triggers` when it began; only at `Pace.REPEATABLE`
    cut_short: bool  # by the end of the run
    triage_only: bool = False


class DiagnosisQueue:
    """Decides when each faulty case is diagnosed, and for how long. Any thread may use it.

    `add` each faulty case. Then call `drain` once the checks are done, or `diagnose_if_due` between checks.
    The results go into the run's `FindingSet`, which also reports the cases that were never reached.
    """

    def __init__(
        self,
        run: QueueOwner,
        pace: Pace = Pace.AFTER_CHECKS,
        *,
        share: float = 1.0,
        frontier: Callable[[], float] | None = None,
        diagnosis: Callable[..., DiagnosisLike] = Diagnosis,
        on_result: Callable[[DiagnosisResult], None] = lambda _: None,
        triages: bool = False,
    ) -> None:
        """`share` is the part of the time left after the checks that diagnosis may use.

        `frontier` gives the place in a plan before which all cases have been checked. With it, cases are
        diagnosed one at a time in the plan's order, so findings do not depend on who checked which case.
        `diagnosis` takes the arguments of `Diagnosis`, and may do the work in another process.
        If it `triages`, `diagnose_if_due` gives each new case a few quick experiments first.
        """
        self._run, self._findings, self._pace, self._share = run, run.finding_set, pace, share
        self._frontier, self._diagnosis, self._on_result = frontier, diagnosis, on_result
        self._triages = triages
        self._budgets: dict[Checker, Budget] = {}
        self._early: list[tuple[int, Program, Outcome, Sequence[Program]]] = []  # a heap, by place
        self._done = 0
        self._default: float | None = None
        self._lock, self._turn = threading.Lock(), threading.Lock()

    def add(
        self,
        program: Program,
        outcome: Outcome,
        nodes: Sequence[str] = (),
        history: Sequence[Program] = (),
        place: int | None = None,
    ) -> None:
        """Add a faulty case: its `nodes` in a model, the checker's `history`, and its `place` in a plan."""
        if self._frontier and place is not None:
            with self._lock:
                heapq.heappush(self._early, (place, program, outcome, history))
        else:
            with self._run.reporting():
                self._findings.add(program, outcome, nodes, history)

    def drain(self, checker: Checker, seconds: float | None = None) -> None:
        """Diagnose until no case waits, or the budget is spent. Raises OutOfTime if the run's time ends.

        `seconds` takes the place of the default budget, in a run without a deadline.
        """
        self._default = seconds
        while self._findings.pending and self.diagnose_next(checker):
            pass

    def diagnose_if_due(self, checker: Checker, idle: bool) -> bool:
        """Diagnose one case if its turn has come, and say whether it had. `idle`: no new cases are left."""
        budget = self._budget(checker)
        if self._frontier is None:
            waits = self._triages and self._findings.awaits_triage
            if waits and (
                idle or budget.has_time_for_triage(time.monotonic(), self._findings.lists_untriaged)
            ):
                self._triage_next(checker)
                return True
            serious = self._findings.pending_serious
            due = self._findings.pending and (idle or budget.is_due(time.monotonic(), serious))
            return bool(due) and self.diagnose_next(checker)
        if not (self._early or self._findings.pending) or not self._turn.acquire(blocking=False):
            return False
        try:
            frontier = self._frontier()
            while not self._findings.pending and self._admit(frontier):
                pass
            due = self._findings.pending and (idle or budget.is_due(time.monotonic(), 1 + len(self._early)))
            return bool(due) and self.diagnose_next(checker)
        finally:
            self._turn.release()

    def diagnose_next(self, checker: Checker) -> bool:
        """Diagnose the most urgent case now. False if the budget has no time for it.

        Raises OutOfTime if the run's time ends. What is known by then is kept, also on Ctrl-C.
        """
        findings, budget, began = self._findings, self._budget(checker), time.monotonic()
        if self._pace is Pace.AFTER_CHECKS:
            waiting = [finding for finding in findings.findings if not finding.trigger]
            # Graphs of the same operators tend to be one fault, of which only the first takes long.
            kinds = {core(finding.program) or finding.id for finding in waiting}
            serious, count = not all(map(_is_marginal, waiting)), len(kinds) + (len(kinds) < len(waiting))
        else:
            serious, count = self._pace is Pace.REPEATABLE or findings.pending_serious > 0, findings.pending
        if (seconds := budget.seconds_for(began, serious, count)) <= 0:
            return False
        self._run.progress("diagnosing", self._done, self._done + findings.pending)
        self.diagnose_for(checker, seconds)
        budget.charge(serious, time.monotonic() - began)
        self._done += 1
        return True

    def diagnose_for(self, checker: Checker, seconds: float) -> None:
        """As `diagnose_next`, but for this long, whatever the budget."""
        findings, steady = self._findings, self._pace is Pace.REPEATABLE
        if time.monotonic() >= checker.deadline:
            raise OutOfTime
        if findings.settle_doubts(checker) or (case := findings.take()) is None:  # or another thread took it
            return
        nearby = nearby_triggers(findings, case.seen.program) if steady else ()
        options = {"one_fault": case.again, "steady": steady, "cures": findings.cures_to_try(case)}
        options |= {"by_part": findings.is_shared(case), "like": findings.like(case)}
        diagnosis = self._diagnosis(case.seen, case.history, findings.to_avoid(case), checker, **options)
        cut_short = True
        try:
            run_for(diagnosis, checker, seconds)
            cut_short = False
        finally:
            try:
                findings.file(case, diagnosis.finding)
            finally:
                with self._run.reporting():
                    self._on_result(DiagnosisResult(case.seen, diagnosis.finding, nearby, cut_short))

    def close(self) -> None:
        """Report the cases whose turn never came, as they were met."""
        while self._admit(math.inf):
            pass

    def _triage_next(self, checker: Checker) -> None:
        budget, began = self._budget(checker), time.monotonic()
        if began >= checker.deadline:
            raise OutOfTime
        if (case := self._findings.take_for_triage()) is None:  # another thread took it
            return
        diagnosis = self._diagnosis(case.seen, case.history, (), checker, triage_only=True)
        try:
            run_for(diagnosis, checker, budget.seconds_for(began, True, 1))
        finally:
            self._findings.put_back(case, diagnosis.finding)
            budget.charge_triage(time.monotonic() - began)
        if diagnosis.finding.part:
            with self._run.reporting():
                self._on_result(DiagnosisResult(case.seen, diagnosis.finding, (), False, triage_only=True))

    def _admit(self, frontier: float) -> bool:
        """Move the plan's first faulty case to the FindingSet, if all before it have been checked."""
        with self._lock:
            if not self._early or self._early[0][0] >= frontier:
                return False
            _, program, outcome, history = heapq.heappop(self._early)
        self.add(program, outcome, history=history)
        return True

    def _budget(self, checker: Checker) -> Budget:
        """A checker's budget starts when it first asks for work."""
        if checker not in self._budgets:
            now, deadline, backend = time.monotonic(), self._run.deadline, checker.backend
            if self._pace is Pace.AFTER_CHECKS:
                default = default_seconds(backend) if self._default is None else self._default
                seconds = default if deadline == math.inf else (deadline - now) * self._share
                deadline = now + seconds
            self._budgets[checker] = Budget(
                self._pace, now, deadline, now - self._run.started, backend.lowers
            )
        return self._budgets[checker]


def nearby_triggers(finding_set: FindingSet, program: Program) -> tuple[str, ...]:
    """The triggers that a diagnosis of this case may run into. With the case, they decide what it gives."""
    near = set(map(_family, (*program.ops, *(leaves(program) or program).ops)))
    triggers = (finding.trigger for finding in finding_set.findings if finding.trigger)
    return tuple(
        sorted(
            f"{'|'.join(trigger.operators)}: {trigger}"
            for trigger in triggers
            if not near.isdisjoint(map(_family, trigger.operators))
        )
    )


def _family(op: str) -> str:
    return family_of(op) or op.rstrip("_")


def _is_marginal(finding: Finding) -> bool:
    """Whether it is so slightly imprecise, or over so many nodes, that it comes and goes with the values."""
    mismatch, nodes = finding.outcome.mismatch, finding.program.nodes
    # Where a quantiser is a step off, the allowance is next to nothing, and the excess says nothing.
    traits = map(dialect(finding.program.dialect).traits, nodes)
    near = bool(mismatch and mismatch.excess < _NEAR) or any(Trait.QUANTISER in each for each in traits)
    return finding.verdict is Verdict.IMPRECISE and (near or len(nodes) > _MANY_NODES)
