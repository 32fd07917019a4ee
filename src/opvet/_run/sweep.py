"""Run a sweep's plan on the workers, and diagnose what it finds within a share of the time."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

from .._backends import Description, Worker
from .._check import Checker, OutOfTime
from .._errors import UsageError
from .._judge import Outcome
from .._program import Program
from .._report.record import Report
from .._sweep.backoff import Backoff
from .._sweep.case import Case
from .._sweep.coverage import Coverage
from .._sweep.names import dtypes_named
from .._sweep.plan import Plan, Request, plan
from .._sweep.timetable import Timetable
from . import models
from .session import Session, Settings

_MOST_IDLE = 20_000  # cases in a row that were skipped or did not exist, before the plan counts as spent
_IDLE_AN_INVALID_CASE = 10  # as the reference has to run to tell
_MOST_PACKED_ELEMENTS = 1 << 20


def sweep(request: Request, settings: Settings) -> Report:
    """Raises UsageError for bad input. With no limit on seconds or cases, it runs until it is stopped."""
    _check(request)
    with Session(settings, "sweep") as session:
        session.progress("starting")
        _Sweep(session, _plan(request, session.checker.backend, settings), request.cases).run()
    return session.report


def listing(request: Request, settings: Settings, count: int) -> Iterator[tuple[Case, Program]]:
    """The first cases that `sweep` would check on a backend that fails and declines none."""
    _check(request)
    with Worker(settings.backend) as worker:
        backend = worker.describe()
    return islice(_built(_plan(replace(request, cases=count), backend, settings)), count)


def _plan(request: Request, backend: Description, settings: Settings) -> Plan:
    model = request.like and models.load(request.like, None, {}, settings.seed, backend.dialect)
    return plan(request, backend, settings.seed, model.program if model else None, settings.deadline)


def _check(request: Request) -> None:
    dtypes_named(request.dtypes)
    if request.cases is not None and request.cases < 1:
        raise UsageError(f"--cases {request.cases} checks nothing. Give a number from 1.")


def _built(planned: Plan) -> Iterator[tuple[Case, Program]]:
    idle = 0
    for case in planned.cases():
        program = case.build()
        idle = 0 if program else idle + 1
        if program:
            yield case, program
        elif idle > _MOST_IDLE:
            return


class _Sweep:
    """Each worker has a thread, which takes cases from the one plan."""

    def __init__(self, session: Session, planned: Plan, limit: int | None) -> None:
        self._session = session
        self._plan = planned
        self._limit = limit
        self._cases = planned.cases()
        self._coverage = Coverage()
        self._backoff = Backoff()
        self._lock = threading.Lock()
        self._taken = self._done = self._invalid = 0
        self._failed = False

    def run(self) -> None:
        checkers = self._session.checkers
        try:
            with ThreadPoolExecutor(len(checkers)) as pool:
                others = [pool.submit(self._work, checker) for checker in checkers[1:]]
                self._work(checkers[0])
                for other in others:
                    other.result()
        finally:
            self._conclude()
        if not self._taken:
            raise UsageError("No case has these operators in these dtypes. Widen --ops or --dtypes.")

    def _conclude(self) -> None:
        session, planned = self._session, self._plan.operators()
        for note in (*self._plan.notes, *(note for _, source in self._plan.sources for note in source.notes)):
            session.note(note)
        session.details["coverage"] = self._coverage.as_json(planned)
        session.summary += self._coverage.summary(planned)

    def _work(self, checker: Checker) -> None:
        try:
            self._check_and_diagnose(checker)
        except OutOfTime:
            raise
        except BaseException:
            self._failed = True
            raise

    def _check_and_diagnose(self, checker: Checker) -> None:
        session, casebook = self._session, self._session.casebook
        timetable = Timetable(time.monotonic(), session.deadline)
        spent = False
        while not self._failed and (casebook.pending or not spent):
            now, serious = time.monotonic(), casebook.pending_serious
            if now > session.deadline:
                raise OutOfTime
            if casebook.pending and (spent or timetable.diagnosis_is_due(now, serious)):
                session.progress("diagnosing", self._done, self._limit)
                casebook.diagnose_next(checker, timetable.allowed(serious > 0))
                timetable.charge(serious > 0, time.monotonic() - now)
            elif batch := self._take(checker.batch):
                self._check(checker, batch)
            else:
                spent = True

    def _take(self, count: int) -> list[tuple[Case, Program]]:
        """The next cases worth checking; none once the plan is spent."""
        batch: list[tuple[Case, Program]] = []
        elements = 0
        with self._lock:
            idle = self._invalid * _IDLE_AN_INVALID_CASE
            while len(batch) < count and elements < _MOST_PACKED_ELEMENTS and idle < _MOST_IDLE:
                if time.monotonic() > self._session.deadline:
                    raise OutOfTime
                if self._taken == self._limit or (case := next(self._cases, None)) is None:
                    break
                idle += 1
                if program := self._worth_checking(case):
                    batch.append((case, program))
                    elements += program.elements
                    self._taken += 1
                    idle = 0
        return batch

    def _worth_checking(self, case: Case) -> Program | None:
        if self._backoff.skips(case):
            self._coverage.skipped["like those that the backend kept refusing"] += 1
            return None
        program = case.build()
        if program and self._session.casebook.covering(program):
            self._coverage.skipped["within a finding's trigger"] += 1
            return None
        return program

    def _check(self, checker: Checker, batch: list[tuple[Case, Program]]) -> None:
        history = checker.history.copy()
        outcomes = checker.check_all([program for _, program in batch])
        for (case, program), outcome in zip(batch, outcomes, strict=True):
            self._enter(case, program, outcome)
            if outcome and outcome.verdict.faulty:
                self._session.casebook.add(program, outcome, history=tuple(history))
            if outcome and outcome.expected and checker.backend.pack == 1:  # it ran before the next one
                history.extend(
                    one for one in (*program.earlier, program) if one.elements <= _MOST_PACKED_ELEMENTS
                )
        self._session.progress("sweeping", self._done, self._limit)

    def _enter(self, case: Case, program: Program, outcome: Outcome | None) -> None:
        with self._lock:
            if outcome is None:  # the reference refused it, so it was no case
                self._taken -= 1
                self._invalid += 1
                return
            self._invalid = 0
            self._done += 1
            self._session.count(program, outcome)
            self._coverage.add(case, program, outcome)
            self._backoff.note(case, outcome)
