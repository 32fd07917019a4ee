"""Tells whether a device still works after an error, by asking it a case whose answer is known.

No message says so reliably. After one failed launch, CUDA fails every call, and torch_npu drops them all.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable

import numpy as np

from ..._dialects.conformance import binary_case
from ..._errors import Lost
from ..._program import Program, Tensor
from .. import Reply, ReplyStatus

_ANSWERS = {"sub": np.subtract, "mul": np.multiply}  # one of them may have a fault of its own
_CHEAP = 0.05  # seconds, up to which the known case follows every refusal
_SHARE = 0.05  # of the time, that a dearer one may take up after refusals to compile


class Health:
    """`ask` runs a Program in the backend's process, and `restart` replaces that process."""

    def __init__(self, ask: Callable[[Program], Reply], restart: Callable[[], None]) -> None:
        self._ask, self._restart = ask, restart
        self._turns = itertools.count()
        self._has_answered = self._has_run = False
        self._can_tell = True  # False if even a new process does not answer
        self._cost, self._asked_at = math.inf, -math.inf
        self._failure = Reply(ReplyStatus.FAILED)

    def is_in_doubt(self, reply: Reply) -> bool:
        """Whether the device should be asked after this reply."""
        self._has_run |= reply.ran
        if reply.status in (ReplyStatus.THREW, ReplyStatus.FAILED) or reply.while_running:
            return True
        is_due = self._cost <= _CHEAP or _SHARE * (time.monotonic() - self._asked_at) >= self._cost
        return reply.status is ReplyStatus.DECLINED and is_due

    def restarts(self, dialect: str) -> bool:
        """Restart the process if its device is broken, and say whether it was. Raises Lost if it stays so."""
        if not self._can_tell or self._answers(dialect):
            return False
        self._restart()
        if self._answers(dialect):
            return True
        if self._has_answered or (self._has_run and self._failure.status is ReplyStatus.THREW):
            why = " ".join(self._failure.reason.split())[:300] or "its result is wrong"
            raise Lost(f"it no longer computes a subtraction or a product, even in a new process ({why})")
        self._can_tell = False
        return False

    def _answers(self, dialect: str) -> bool:
        # The values change, since a device that runs nothing may hand back the memory of the last answer.
        turn = next(self._turns)
        x = np.array([[3, 5, 7], [9, 11, 13]], np.float32) + turn % 61
        w = np.array([[1, 2, -1], [-2, 4, 2]], np.float32)
        for op, answer in _ANSWERS.items():
            started = time.monotonic()
            reply = self._ask(binary_case(dialect, op, Tensor.of(x), Tensor.of(w)))
            self._asked_at = time.monotonic()
            self._cost = min(self._cost, self._asked_at - started)
            if [each.tolist() for each in reply.results] == [answer(x, w).tolist()]:
                self._has_answered = True
                return True
            self._failure = reply
            if reply.status in (ReplyStatus.DIED, ReplyStatus.HUNG):  # the next would ask another process
                break
        return False
