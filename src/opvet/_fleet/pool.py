"""What the remote checkers of this machine and those of a Ray cluster have in common."""

from __future__ import annotations

import abc
import pickle
import time
from collections.abc import Callable
from typing import Any

from .._backends import BackendSpec, Description
from .._errors import OutOfTime
from .remote_checker import RemoteCall, Unanswered, packed

GRACE_SECONDS = 0.5  # past the run's deadline, for a remote checker's last answer
MOST_LOSSES = 3  # of remote checkers during one call, which may be what kills them


class CheckerPool(abc.ABC):
    """The remote checkers of one backend, numbered from 0. One that is lost is replaced."""

    _GIVEN_UP: str  # the reason for `Unanswered`

    def __init__(self, spec: BackendSpec, deadline: Callable[[], float]) -> None:
        """`deadline` gives the run's deadline, which may change."""
        self.spec = spec
        self.description: Description | None = None
        self._deadline = deadline

    def call(self, number: int, call: Callable[[float], RemoteCall]) -> Any:
        """Give a remote checker's answer, or raise its exception. If it is lost, another is asked.

        `call` makes the request, given the seconds that the run has left.
        """
        for attempt in range(MOST_LOSSES):
            checker = self._ready(number, after_loss=attempt > 0)
            if message := self._ask(checker, packed(call(self._deadline() - time.monotonic()))):
                if isinstance(answer := pickle.loads(message), Exception):
                    raise answer
                return answer
        raise Unanswered(self._GIVEN_UP)

    def _require_time(self, grace: float = GRACE_SECONDS) -> None:
        if time.monotonic() > self._deadline() + grace:
            raise OutOfTime from None

    @abc.abstractmethod
    def _ready(self, number: int, after_loss: bool) -> Any:
        """Wait for the remote checker of this number to start, or for one that can stand in for it."""

    @abc.abstractmethod
    def _ask(self, checker: Any, request: bytes) -> bytes | None:
        """Wait for its answer. If it is lost first, start another in its place and give None."""
