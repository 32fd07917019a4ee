"""How much of a command's time goes to diagnosis, and how much of that to each case."""

from __future__ import annotations

import contextlib
import enum
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from .._backends import Description
from .._backends.check import Checker, Lost, OutOfTime

_DEFAULT_SECONDS, _COMPILER_SECONDS = 90.0, 240.0  # for all cases together, if the command has no --time
_COMPILER_PATIENCE = 60.0  # a backend that may take this long for a case compiles each one
_LEAST_SECONDS, _MOST_SECONDS = 3.0, 30.0  # for one case of a sweep
_REPEATABLE_SECONDS = 300.0  # long enough that a busy machine gives the same finding
_SERIOUS_SHARE, _MINOR_SHARE = 0.3, 0.05  # of a sweep's time so far
_TRIAGE_SHARE = 0.08  # of that time too; it pays, since it saves diagnoses
_CLOSING_SHARE = 0.15  # the most that is kept, at the end of a sweep, for the serious cases that still wait
_BURST_SECONDS = 8.0  # past its share, once begun: findings of unrelated operators share one restart


class Pace(enum.Enum):
    """When a command diagnoses its faulty cases."""

    AFTER_CHECKS = enum.auto()  # the waiting cases share the time that is left
    BETWEEN_CHECKS = enum.auto()  # diagnosis takes turns with new cases, and keeps to a share of the time
    REPEATABLE = enum.auto()  # in turns too, but so that the machine's speed does not change a finding


class Budget:
    """The diagnosis time of one backend process. Times are on the clock of `time.monotonic`.

    Minor cases, which are only imprecise, get far less time than serious ones.
    """

    def __init__(
        self, pace: Pace, started: float, deadline: float, checked_for: float = 0.0, slow: bool = False
    ) -> None:
        """`checked_for` is how long the checks took. On a `slow` backend, each check lowers a graph."""
        self._pace, self._started, self._deadline = pace, started, deadline
        self._minor_seconds = max(_LEAST_SECONDS, checked_for / 10)
        self._factor = 3 if slow else 1
        self._spent = {True: 0.0, False: 0.0}  # on serious cases, and on minor ones
        self._on_triage = 0.0
        self._serious_done = 0
        self._bursting = False

    def seconds_for(self, now: float, serious: bool, findings: int) -> float:
        """How long the next diagnosis may take, when this many findings wait. 0 or less if it gets none."""
        total = self._deadline - self._started
        if self._pace is Pace.REPEATABLE:
            return min(max(total / 4, _LEAST_SECONDS), _REPEATABLE_SECONDS * self._factor)
        if self._pace is Pace.BETWEEN_CHECKS:
            return min(max(total / (12 if serious else 40), _LEAST_SECONDS), _MOST_SECONDS * self._factor)
        share = (self._deadline - now) / max(findings, 1)
        return share if serious else min(share, self._minor_seconds - self._spent[False])

    def charge(self, serious: bool, seconds: float) -> None:
        """Count the time that one diagnosis took."""
        self._spent[serious] += seconds
        self._serious_done += serious

    def charge_triage(self, seconds: float) -> None:
        self._on_triage += seconds

    def has_time_for_triage(self, now: float, pressing: bool) -> bool:
        """Triage that is `pressing`, as it may save a finding, gets twice the share, and all near the end."""
        closing = self._deadline - now <= _CLOSING_SHARE * (self._deadline - self._started)
        if self._deadline == math.inf or (pressing and closing):
            return True
        return self._on_triage <= _TRIAGE_SHARE * (1 + pressing) * (now - self._started)

    def is_due(self, now: float, serious: int) -> bool:
        """Whether a waiting case comes before the next new one, when this many serious ones wait."""
        if self._deadline == math.inf:
            return True
        elapsed, total = now - self._started, self._deadline - self._started
        if not serious:
            return self._spent[False] <= _MINOR_SHARE * elapsed
        usual = self._spent[True] / max(self._serious_done, 1)
        reserved = min(2 * usual * serious, _CLOSING_SHARE * total)
        burst = min(_BURST_SECONDS, total / 15) if self._bursting else 0
        self._bursting = self._spent[True] <= _SERIOUS_SHARE * elapsed + burst
        return self._bursting or self._deadline - now < reserved


@dataclass
class Allotment:
    """Seconds that several searches share. Each takes off what it has used."""

    left: float


def compiles_slowly(backend: Description) -> bool:
    """Whether a backend takes seconds for each case."""
    return backend.fuses and backend.patience >= _COMPILER_PATIENCE


def default_seconds(backend: Description) -> float:
    """The time for one stage of a search, if the command has no --time."""
    return _COMPILER_SECONDS if compiles_slowly(backend) else _DEFAULT_SECONDS


@contextlib.contextmanager
def time_limit(checker: Checker, seconds: float) -> Iterator[float]:
    """End the block quietly after `seconds`. If the command's own time ends first, OutOfTime is raised.

    It gives the seconds that the block really has.
    """
    outer, now = checker.deadline, time.monotonic()
    own = checker.deadline = min(outer, now + seconds)
    try:
        yield own - now
    except OutOfTime as error:
        if checker.deadline != own or own == outer or isinstance(error, Lost):
            raise
    finally:
        if checker.deadline == own:  # otherwise the run was cancelled meanwhile
            checker.deadline = outer
