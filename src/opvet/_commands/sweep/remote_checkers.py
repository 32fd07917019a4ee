"""A sweep's checkers in other processes, here or on a Ray cluster. The plan stays in this process."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from ..._backends import BackendSpec, Description, Worker
from ..._backends.check import Checker, OutOfTime, import_reference
from ..._cases.building import already_built, built_in_fork
from ..._cases.equivalents import Followed, check_with_equivalents
from ..._diagnose.finding import Finding
from ..._dialects import room
from ..._fleet.cluster import Cluster, Vacant
from ..._fleet.driver import Driver, joined
from ..._fleet.local import Processes
from ..._fleet.remote_checker import RemoteCall, Unanswered
from ..._judge import Outcome, Verdict
from ..._program import Program
from ..._report.text import counted
from ..._session.session import Session
from .dealer import Placed

_BATCH_SECONDS = 0.5  # long against a round trip, and short against what a kill may cost
_MOST_BATCH = 128


@contextlib.contextmanager
def remote_checkers(session: Session, address: str | None) -> Iterator[None]:
    """Give a session without workers its checkers, here or on the cluster at `address`. Raises UsageError."""
    with _on_this_machine(session) if address is None else _on_cluster(session, address) as pool:
        session.checkers += [_RemoteChecker(session, pool, number) for number in range(pool.size)]
        import_reference(pool.spec)
        pool.describe()
        yield


def _on_this_machine(session: Session) -> contextlib.closing[Processes]:
    settings = session.settings
    return contextlib.closing(Processes(settings.backend, settings.jobs, lambda: session.deadline))


@contextlib.contextmanager
def _on_cluster(session: Session, address: str) -> Iterator[Cluster | Driver]:
    settings = session.settings
    settings.backend.require_local("--ray", "Start Ray on that machine, or leave out --ray.")
    session.progress("waiting for the cluster")
    cluster = joined(address, settings.backend, settings.jobs, lambda: session.deadline, session.note)
    try:
        yield cluster
    finally:
        lost = f"; {cluster.lost} lost, whose work was done again" if cluster.lost else ""
        session.summary.append(f"on a Ray cluster, with {counted(cluster.size, 'worker')}{lost}")
        cluster.close()


@dataclass(frozen=True)
class _RemoteWorker:
    """What a session asks of a worker. Waiting ends with the run's deadline, so there is nothing to kill."""

    pool: Cluster | Driver | Processes
    cuts: int = 0
    loss: str = ""

    @property
    def spec(self) -> BackendSpec:
        return self.pool.spec

    @property
    def description(self) -> Description | None:
        return self.pool.description

    def describe(self) -> Description:
        return self.pool.describe()

    def kill(self) -> None:
        pass

    stop = kill


class _RemoteChecker(Checker):
    def __init__(self, session: Session, pool: Cluster | Driver | Processes, number: int) -> None:
        super().__init__(cast(Worker, _RemoteWorker(pool)), session.deadline)
        self.session, self._pool, self._number = session, pool, number
        self._fresh = False
        self._fits = 1  # cases in `_BATCH_SECONDS`

    @property
    def batch(self) -> int:
        return max(self._fits, self.backend.pack)

    def restart(self) -> None:
        self._fresh = True
        self.history.clear()

    def check(self, program: Program, **options: Any) -> Outcome:
        try:
            outcome: Outcome = self.call("check", program, options)
        except Unanswered as error:
            return Outcome(Verdict.UNDECIDED, str(error))
        self.history.append(program)
        return outcome

    def check_all(self, programs: Sequence[Program]) -> list[Outcome | None]:
        return [outcome for outcome, _ in self.check_with_equivalents(programs, [""] * len(programs))]

    def check_with_equivalents(self, programs: Sequence[Program], seeds: Sequence[str]) -> list[Followed]:
        started = time.monotonic()
        try:
            found: list[Followed] = self.call("check_with_equivalents", programs, seeds)
        except Unanswered as error:
            return [(Outcome(Verdict.UNDECIDED, str(error)), [])] * len(programs)
        fits = len(programs) * _BATCH_SECONDS / max(time.monotonic() - started, 1e-3)
        self._fits = max(min(int(fits), 4 * self._fits, _MOST_BATCH), self._fits // 2, 1)
        self.history.extend(program for program, (outcome, _) in zip(programs, found, strict=True) if outcome)
        return found

    def call(self, method: str, *arguments: Any) -> Any:
        fresh, self._fresh = self._fresh, False
        try:
            return self._pool.call(
                self._number,
                lambda seconds: RemoteCall(method, arguments, seconds, self.patience, fresh, room.given()),
            )
        except Vacant:
            self.session.incomplete = True
            self.session.note("The cluster lost all its workers, and got no new one. Carry on with --resume.")
            self.deadline = -math.inf
            raise OutOfTime from None


def prebuilt(checker: Checker, cases: Sequence[Placed]) -> list[Placed]:
    """The same cases, built in a remote checker's process or else in the reference's fork."""
    ready = list(cases)
    if not isinstance(checker, _RemoteChecker):
        for index, program in built_in_fork([case.build for _, case in cases]).items():
            ready[index] = cases[index][0], already_built(cases[index][1], program)
        return ready
    with contextlib.suppress(Unanswered):
        for index, (program, text) in checker.call("build", [case.build for _, case in cases]).items():
            place, case = cases[index]
            ready[index] = place, already_built(case, program)
            if program:
                checker.session.caselog.texts[program] = text
    return ready


def checked_anywhere(checker: Checker, programs: Sequence[Program], seeds: Sequence[str]) -> list[Followed]:
    """`check_with_equivalents`, in the process that has the results."""
    if isinstance(checker, _RemoteChecker):
        return checker.check_with_equivalents(programs, seeds)
    return check_with_equivalents(checker, programs, seeds)


class RemoteDiagnosis:
    """A `Diagnosis` that runs in a remote checker's process. It starts again if that process is lost."""

    def __init__(
        self, seen: Finding, history: Any, known: Any, checker: _RemoteChecker, **options: Any
    ) -> None:
        self.finding = seen
        self._arguments, self._checker, self._options = (seen, history, known), checker, options

    def run(self, seconds: float) -> None:
        try:
            self.finding, error = self._checker.call("diagnose", self._arguments, self._options, seconds)
        except Unanswered as loss:
            self.note(f"It could not be diagnosed: {loss}.")
            return
        if error:
            raise error

    def note(self, text: str) -> None:
        self.finding = self.finding.with_note(text)
