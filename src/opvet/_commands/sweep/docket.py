"""When a sweep's faulty cases go before the FindingSet, and when they are diagnosed."""

from __future__ import annotations

import heapq
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from ..._backends.check import Checker
from ..._cases.timetable import Timetable
from ..._diagnose.finding import Finding
from ..._fleet.journal import Diagnosed, Fault
from ..._judge import Outcome
from ..._program import Program
from ..._session.own_errors import DIAGNOSING, REPORTING
from ..._session.session import Session
from .ledger import Ledger
from .refiling import Refiling, steering


class Docket:
    """Any thread may use it.

    With a `frontier`, the place before which all cases are checked, they are filed in the plan's order and
    each is diagnosed before the next. The findings then do not depend on who checked which case, or when.
    """

    def __init__(self, session: Session, ledger: Ledger, frontier: Callable[[], float] | None) -> None:
        self._places: WeakKeyDictionary[Program, int] = WeakKeyDictionary()
        self._session, self._finding_set = session, session.finding_set
        self._ledger = ledger
        self._frontier = frontier
        self._queue: list[tuple[int, Program, Outcome, Sequence[Program]]] = []
        self._lock = threading.Lock()
        self._turn = threading.Lock()
        self._diagnosis = session.finding_set.diagnosis
        self._under_way: dict[Checker, tuple[Finding, tuple[str, ...], Any]] = {}
        session.finding_set.diagnosis = self._begin

    def add(self, place: int, program: Program, outcome: Outcome, history: Sequence[Program] = ()) -> None:
        with self._lock:
            self._places[program] = place
            if self._frontier:
                heapq.heappush(self._queue, (place, program, outcome, history))
                return
        self._finding_set.add(program, outcome, history=history)

    def restore(self, refiling: Refiling, events: Sequence[Fault | Diagnosed]) -> None:
        """Carry on from where an earlier run stood. A diagnosis that its end cut short is done again."""
        events = [event for event in events if isinstance(event, Fault) or not event.cut_short]
        reached = math.inf
        if self._frontier:
            events.sort(key=lambda event: event.place)
            reached = max((event.place for event in events if isinstance(event, Diagnosed)), default=-1)
        self._places.update((program, place) for place, program in refiling.programs.items())
        for event in events:
            if isinstance(event, Fault) and event.place > reached:
                self.add(event.place, refiling.programs[event.place], event.outcome)
            else:
                refiling.file(event)
        refiling.finish()

    def diagnose_if_due(self, checker: Checker, timetable: Timetable, idle: bool) -> bool:
        """Whether a case was diagnosed. `idle` says that there are no new ones to check."""
        if self._frontier is None:
            return self._diagnose(checker, timetable, idle, self._finding_set.pending_serious)
        if not (self._queue or self._finding_set.pending) or not self._turn.acquire(blocking=False):
            return False
        try:
            self._file_before(self._frontier(), until_one_waits=True)
            return self._diagnose(checker, timetable, idle, 1 + len(self._queue))
        finally:
            self._turn.release()

    def close(self) -> None:
        """What there was no time for is reported as it was met."""
        self._file_before(math.inf, until_one_waits=False)

    def _file_before(self, frontier: float, until_one_waits: bool) -> None:
        while not (until_one_waits and self._finding_set.pending):
            with self._lock:
                if not self._queue or self._queue[0][0] >= frontier:
                    return
                _, program, outcome, history = heapq.heappop(self._queue)
            with self._session.mishaps.contained(REPORTING):
                self._finding_set.add(program, outcome, history=history)

    def _diagnose(self, checker: Checker, timetable: Timetable, idle: bool, serious: int) -> bool:
        now = time.monotonic()
        if not (self._finding_set.pending and (idle or timetable.diagnosis_is_due(now, serious))):
            return False
        self._session.progress("diagnosing", self._ledger.cases)
        cut_short = True
        try:
            with self._session.mishaps.contained(DIAGNOSING):
                self._finding_set.diagnose_next(checker, timetable.allowed(serious > 0))
            cut_short = False
        finally:
            if checker in self._under_way:
                seen, avoided, diagnosis = self._under_way.pop(checker)
                place = self._places.get(seen.program)
                with self._session.mishaps.contained(REPORTING):
                    self._ledger.enter_diagnosis(place, seen, diagnosis.finding, avoided, cut_short)
        timetable.charge(serious > 0, time.monotonic() - now)
        return True

    def _begin(self, seen: Finding, history: Any, known: Any, checker: Checker, **options: Any) -> Any:
        diagnosis = self._diagnosis(seen, history, known, checker, steady=bool(self._frontier), **options)
        self._under_way[checker] = (
            seen,
            steering(self._finding_set, seen.program) if self._frontier else (),
            diagnosis,
        )
        return diagnosis
