"""`sweep`: check a plan of generated cases on a backend, and diagnose those that fail."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice

from ... import _models as models
from ..._backends import Description, Worker
from ..._backends.check import Checker, Lost, OutOfTime, import_reference
from ..._cases.backoff import Backoff
from ..._cases.building import forget_values
from ..._cases.case import CaseKind, SweepCase
from ..._cases.names import dtypes_named
from ..._cases.plan import SweepPlan, SweepRequest, plan
from ..._cases.shards import Shard, ShardQueue
from ..._cases.skipping import TriggerSkipper
from ..._diagnose.budget import Pace, compiles_slowly
from ..._diagnose.pipeline import Diagnosis
from ..._diagnose.queue import DiagnosisQueue
from ..._dialects.room import in_room
from ..._errors import NoCases, UsageError
from ..._fleet.config import SweepConfig
from ..._fleet.journal import Contents, Ending, Fault, Journal, carry_over
from ..._judge import Outcome, Symptom, Verdict
from ..._program import Program
from ..._report.record import Report
from ..._report.target import Target
from ..._session.own_errors import Activity
from ..._session.session import Session, Settings
from ..._tuning import collecting_rarely, trim_heap_if_due
from . import resume
from .canary import Canary
from .dealer import Dealer, Placed
from .further_cases import FurtherCases, Taken, other_values
from .journal_replay import JournalReplay
from .on_disk import Spool
from .paced import Paced
from .remote_checkers import RemoteDiagnosis, prebuilt, remote_checkers
from .stats import Checked, SweepStats

_USUAL_START = 10.0  # seconds
_ROOM = 2 << 30  # bytes for the reference and the judge
_SECONDS = 60.0
_REPLAYED = 64
_MOST_PACKED_ELEMENTS = 1 << 20
_SECONDS_BETWEEN_SAVES = 60.0  # of the case log, which is in memory until then


@dataclass(frozen=True)
class Distribution:
    """Which part of a sweep this run is, and where it is done."""

    shard: Shard | None = None
    resume: bool = False
    ray: str | None = None  # a cluster's address

    @staticmethod
    def parse(shard: str | None, resume: bool, ray: str | None) -> Distribution:
        """From the options as the user typed them. Raises UsageError."""
        return Distribution(None if shard is None else Shard.parse(shard), resume, ray)


def sweep(request: SweepRequest, settings: Settings, distribution: Distribution | None = None) -> Report:
    """Run a sweep: for a minute, unless seconds or cases are given. Raises UsageError for bad input."""
    distribution = distribution or Distribution()
    earlier = resume.earlier_run(settings.out) if distribution.resume else None
    shard = distribution.shard or Shard()
    if earlier:
        request, settings, shard = resume.continued(earlier.config, request, settings, distribution.shard)
    _check(request, shard)
    if by_default := settings.seconds is None and request.cases is None:
        settings = replace(settings, seconds=_SECONDS)
    settings = replace(settings, reads=models.files_of(request.like))
    alone = distribution.ray is None and settings.jobs == 1
    session = Session(settings, "sweep", local=alone, open_ended=True, interrupts=False)
    room = None if request.like else _ROOM
    with collecting_rarely(), in_room(room), session, contextlib.ExitStack() as stack:
        session.progress("starting")
        if request.cases is not None:
            session.shortfall = "the sweep ended before its first case"
        journal = stack.enter_context(contextlib.closing(Journal(session.folder, earlier)))
        if not alone:
            stack.enter_context(remote_checkers(session, distribution.ray))
        import_reference(settings.backend)
        backend = session.checker.backend
        if by_default and compiles_slowly(backend):  # its first start may take most of that minute
            session.extend(max(round(time.monotonic() - session.started - _USUAL_START), 0))
            settings = session.settings
        planned = _plan(request, backend, settings)
        target = Target.of(settings.backend, backend)
        config = SweepConfig.of(request, settings.seed, shard, settings.seconds, target, backend.dialect)
        if earlier:
            resume.require_same(earlier.config, config, session.folder)
            if (earlier.config.plan, earlier.config.generator) != (config.plan, config.generator):
                journal.follow(earlier := carry_over(session.folder, earlier, config))
            if earlier.carried_over:
                session.note("Another opvet began this sweep, and chose its first cases.")
        elif distribution.resume:
            session.note(f"{session.folder} held no sweep to resume, so this one began at the start.")
        journal.begin(config)
        shards = ShardQueue(planned, shard, resume.cases_left(config, earlier))
        _Sweep(session, planned, config, shards, journal, alone).run(earlier)
    return session.report


def listing(
    request: SweepRequest, settings: Settings, count: int, shard: Shard | None = None
) -> Iterator[tuple[SweepCase, Program]]:
    """The cases that `sweep` would check of the first `count`, if the reference refused none."""
    request, shard = replace(request, cases=count), shard or Shard()
    _check(request, shard)
    with Worker(settings.backend) as worker:
        backend = worker.describe()
    return _built(ShardQueue(_plan(request, backend, settings), shard, count))


def _plan(request: SweepRequest, backend: Description, settings: Settings) -> SweepPlan:
    model = request.like and models.load(request.like, None, {}, settings.seed, backend.dialect)
    return plan(request, backend, settings.seed, model.program if model else None, settings.deadline)


def _check(request: SweepRequest, shard: Shard) -> None:
    dtypes_named(request.dtypes)
    if request.cases is not None and request.cases < 1:
        raise UsageError(f"--cases {request.cases} checks nothing. Give a number from 1.")
    if not any(shard.quotas(request.cases)):
        raise UsageError(
            f"--cases {request.cases} leaves none for shard {shard}. It counts those of all shards."
        )


def _built(shards: ShardQueue) -> Iterator[tuple[SweepCase, Program]]:
    while found := shards.take(math.inf):
        place, case = found
        program = case.build()
        shards.settle(place, valid=program is not None, ran=False)
        if program:
            yield case, program


def _worth_replaying(history: list[Program], program: Program) -> tuple[Program, ...]:
    """The last calls before a faulty case, and the earlier ones of its operator."""
    own = (call for call in history[:-_REPLAYED] if call.ops[0].rstrip("_") == program.ops[0].rstrip("_"))
    return (*own, *history[-_REPLAYED:])


class _Sweep:
    """Each worker has a thread, which takes cases from the one plan.

    A sweep with --cases skips nothing, since what is worth skipping depends on what else a process has met.
    """

    def __init__(
        self,
        session: Session,
        planned: SweepPlan,
        config: SweepConfig,
        shards: ShardQueue,
        journal: Journal,
        local: bool,
    ) -> None:
        self._session = session
        self._plan = planned
        self._journal = journal
        self._shard = config.shard
        self._counted = config.cases is not None
        self._total = int(sum(config.shard.quotas(config.cases))) if self._counted else None
        self._shards = shards
        self._stats = SweepStats(session, journal)
        self._queue = DiagnosisQueue(
            session,
            Pace.REPEATABLE if self._counted else Pace.BETWEEN_CHECKS,
            frontier=self._frontier if self._counted else None,
            diagnosis=Diagnosis if local else RemoteDiagnosis,
            on_result=self._stats.enter_diagnosis,
            triages=not self._counted,  # a counted sweep diagnoses every case in full
        )
        self._writing = Paced(session.finding_set.on_change)
        if not self._counted:  # there a diagnosis may take minutes, for which no finding should wait
            session.finding_set.on_change = self._writing
        self._backoff, self._spool = Backoff(), Spool()
        self._further = FurtherCases(planned.selection)
        self._skipping = TriggerSkipper(session.finding_set)
        self._lock = threading.Lock()
        self._hangs = self._failed = False
        # With one, cases are also built by the checkers, since this process could not keep up with many.
        self._dealer = Dealer(session.checkers, self._draw) if planned.portable and not local else None
        self._folder, self._saved = session.folder.absolute(), time.monotonic()
        self._canaries = {checker: Canary(checker) for checker in session.checkers}

    def run(self, earlier: Contents | None) -> None:
        session = self._session
        try:
            if earlier:
                self._resume(earlier)
            session.recall(self._plan.operators)
            with ThreadPoolExecutor(len(session.checkers)) as pool:
                others = [pool.submit(self._work, checker) for checker in session.checkers[1:]]
                self._work(session.checker)
                for other in others:
                    other.result()
            self._work(session.checker)  # a case may have come due while this thread was leaving
            if not self._stats.cases and not session.errors.unchecked:
                raise NoCases("No case has these operators in these dtypes. Widen --ops or --dtypes.")
        except BaseException as error:
            if isinstance(error, UsageError):
                self._journal.close()  # so that bad input does not replace an earlier journal
            ended = isinstance(error, OutOfTime) and not isinstance(error, Lost)
            budget_spent = ended and session.deadline > -math.inf
            enough = self._stats.cases >= (self._total or 1)
            self._conclude(budget_spent and enough and not session.incomplete, budget_spent)
            raise
        self._conclude(complete=True, out_of_time=False)

    def _resume(self, earlier: Contents) -> None:
        session, results = self._session, earlier.results
        replay = JournalReplay(session.finding_set, {session.folder: earlier})
        faults = {event.place: event for event in earlier.events if isinstance(event, Fault)}
        self._stats.restore(results, earlier.conditions)
        session.summary.append(f"resumed after {self._stats.cases:,} cases")
        settled = {place: result.verdict is not None for place, result in results.items() if place >= 0}
        try:
            for done, (place, case) in enumerate(self._shards.catch_up(settled, session.deadline)):
                session.progress("resuming", done, self._stats.cases)
                if results[place].moved:
                    continue
                program, verdict = case.build(), results[place].verdict
                if program is None or verdict is None or program.ops != results[place].ops:
                    raise resume.other_plan(session.folder)
                session.witness(program, faults[place].outcome if place in faults else Outcome(verdict))
                if place in faults and not faults[place].exact:
                    replay.programs[place] = program
        except (OutOfTime, KeyboardInterrupt):
            self._restore(replay, earlier)
            raise
        self._restore(replay, earlier)

    def _restore(self, replay: JournalReplay, earlier: Contents) -> None:
        self._stats.places.update((program, place) for place, program in replay.programs.items())
        replay.resume(earlier.events, self._queue, in_order=self._counted)

    def _conclude(self, complete: bool, out_of_time: bool) -> None:
        session, plan, journal = self._session, self._plan, self._journal
        planned = plan.operators()
        notes = (*plan.notes, *(note for _, source in plan.sources for note in source.notes))
        self._queue.close()
        self._stats.enter(())
        journal.end(Ending(complete, out_of_time, tuple(sorted(planned)), notes))
        self._stats.conclude(planned, (*notes, *filter(None, [journal.problem])))
        session.shortfall = self._stats.shortfall(self._total)
        if complete and self._stats.cases < (self._total or 0):
            session.note("The plan has no further case for these operators and dtypes. Lower --cases.")
        if self._shard.count > 1:
            session.details["shard"] = str(self._shard)
            session.summary.insert(0, f"shard {self._shard}; `opvet merge` joins it with the others")

    def _frontier(self) -> float:
        with self._lock:
            return self._shards.frontier

    def _work(self, checker: Checker) -> None:
        try:
            self._check_and_diagnose(checker)
        except BaseException as error:
            self._failed |= isinstance(error, Lost) or not isinstance(error, OutOfTime)
            raise

    def _check_and_diagnose(self, checker: Checker) -> None:
        spent = False
        ahead: deque[Placed] = deque()  # taken from the plan for this checker
        while not self._failed:
            trim_heap_if_due()
            with self._session.reporting():
                self._writing.catch_up()
            diagnosed = True
            with self._session.errors.contained(Activity.DIAGNOSING):
                diagnosed = self._queue.diagnose_if_due(checker, idle=spent)
            if diagnosed:
                continue
            if spent:
                return
            if batch := self._take(checker, ahead):
                self._check(checker, batch)
            else:
                spent = True

    def _take(self, checker: Checker, ahead: deque[Placed]) -> list[Taken]:
        """The next cases worth checking; none once the plan is spent."""
        batch: list[Taken] = []
        count, elements = checker.batch, 0
        while len(batch) < count and elements < _MOST_PACKED_ELEMENTS:
            ahead += () if ahead else self._next(checker, count)
            if not ahead:
                break
            place, case = ahead.popleft()
            taken: Taken | str = "that opvet failed to make"
            with self._lock:
                with self._session.errors.contained(Activity.MAKING):
                    taken = self._worth_checking(place, case)
                if isinstance(taken, str):
                    self._pass_over(place, taken)
                else:
                    batch.append(taken)
                    elements += taken[2].elements
        return batch

    def _next(self, checker: Checker, count: int) -> list[Placed]:
        """The plan's next case, or up to `count` of them if another process is to build them."""
        with self._lock:
            if not self._plan.portable:
                return [found] if (found := self._draw()) else []
            drawn = islice(iter(self._draw, None), count)
            dealt = self._dealer.deal(checker, count) if self._dealer else list(drawn)
        return prebuilt(checker, dealt) if dealt else []

    def _draw(self) -> Placed | None:
        while found := self._shards.take(self._session.deadline):
            if self._counted or not self._backoff.skips(found[1]):
                return found
            self._pass_over(found[0], "like those that the backend kept refusing")
        return None

    def _pass_over(self, place: int, reason: str) -> None:
        self._shards.settle(place, valid=False, ran=False)
        self._stats.pass_over(place, reason)

    def _worth_checking(self, place: int, case: SweepCase) -> Taken | str:
        """The case to check, or else the reason for skipping it, which is "" if there is no such case."""
        if (planned := case.build()) is None:
            return ""
        program = planned if self._counted else self._skipping.instead(planned)
        return (place, case, program, program is not planned) if program else "within a finding's trigger"

    def _check(self, checker: Checker, batch: list[Taken]) -> None:
        if self._hangs and (hanging := [taken for taken in batch if self._will_hang(taken[2])]):
            batch = [taken for taken in batch if taken not in hanging]
            with checker.impatient(True):
                self._check_together(checker, hanging)
        checked = self._check_together(checker, batch)
        if checker.backend.keeps_kernels and not self._counted:
            with self._session.errors.contained(Activity.MAKING):
                self._check_other_values(checker, checked)
        self._session.progress("sweeping", self._stats.cases, self._total)
        if time.monotonic() > self._saved + _SECONDS_BETWEEN_SAVES:
            self._saved = time.monotonic()
            self._session.caselog.save(self._folder)
            self._spool.page_out()
            for program in self._session.finding_set.waiting:  # triage and the report have read them
                forget_values(program)

    def _check_other_values(self, checker: Checker, checked: list[Checked]) -> None:
        for place, case, program, _, outcome in checked:
            if outcome and outcome.verdict is Verdict.OK:
                for own, other in other_values(place, program, self._session.settings.seed):
                    if not self._session.finding_set.covering(other):
                        self._check_together(
                            checker, [(own, replace(case, kind=CaseKind.VALUES), other, True)]
                        )

    def _will_hang(self, program: Program) -> bool:
        finding = self._session.finding_set.covering(program)
        return finding is not None and finding.outcome.symptom is Symptom.HUNG

    def _check_together(self, checker: Checker, batch: list[Taken]) -> list[Checked]:
        history = list(checker.history)
        checked = self._further.check(checker, batch)
        programs = [each.program for each in checked]
        self._canaries[checker].note(programs, [each.outcome for each in checked])
        self._stats.enter(checked)
        for place, _, program, _, outcome in checked:
            if outcome and outcome.verdict.faulty:
                self._hangs |= self._counted and outcome.symptom is Symptom.HUNG
                before = _worth_replaying(history, program)
                self._queue.add(program, self._spool.moved(outcome), history=before, place=place)
            if outcome and outcome.expected and checker.backend.pack == 1:  # it ran before the next one
                history.extend(
                    one for one in (*program.earlier, program) if one.elements <= _MOST_PACKED_ELEMENTS
                )
        with self._lock:
            for place, case, program, _, outcome in checked:
                if place < 0:  # see `further_cases`
                    continue
                self._shards.settle(place, valid=outcome is not None, ran=True)
                if outcome and not self._counted:
                    with self._session.reporting():
                        self._backoff.note(case, outcome)
                        if loosened := self._skipping.note(program, outcome):
                            self._journal.add_loosened(*loosened)
        for program in programs:  # it stays in the history of the next faulty cases, which may wait for long
            forget_values(program)
        return checked
