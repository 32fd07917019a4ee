"""The standard streams of one remote worker, in the form that `wire` reads and writes."""

from __future__ import annotations

import io
import itertools
import json
from typing import Any

from ..channel import Died, Hung
from ..worker.keeper import CHUNK, Kind
from .link import Link

_NUMBERS = itertools.count()  # of workers and timers


class Input:
    """Raises Cut. It is no `io` class, since those would try to flush themselves when they are dropped."""

    def __init__(self, link: Link) -> None:
        self._link, self._unsent = link, bytearray()

    def write(self, data: Any) -> None:
        for start in range(0, len(view := memoryview(data)), CHUNK):
            self._unsent += view[start : start + CHUNK]
            if len(self._unsent) >= CHUNK:
                self.flush()

    def flush(self) -> None:
        if self._unsent:
            self._link.send(Kind.INPUT, self._unsent)
            self._unsent.clear()


class Output(io.RawIOBase):
    """Raises Cut. It raises Died or Hung only when the keeper has said so."""

    def __init__(self, link: Link) -> None:
        self.number = next(_NUMBERS)
        self.patience = 0.0  # seconds for which the worker may send nothing
        self._link, self._unread = link, memoryview(b"")

    def await_worker(self) -> None:
        """Skip what is left of earlier workers."""
        while self._link.receive() != (Kind.SPAWNED, str(self.number).encode()):
            pass

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        unread = self._unread or memoryview(self._next())
        size = min(len(buffer), len(unread))
        buffer[:size], self._unread = unread[:size], unread[size:]
        return size

    def _next(self) -> bytes:
        """The timer travels behind the request, and its end behind any reply, so a slow link is no hang."""
        timer = None
        while True:
            kind, data = self._link.receive() or (None, b"")
            if kind is Kind.OUTPUT:
                return data
            if kind is Kind.DIED:
                raise Died(*json.loads(data))
            if kind is Kind.LATE and json.loads(data) == timer:
                raise Hung(self.patience)
            if timer is None:
                timer = next(_NUMBERS)
                self._link.post(Kind.TIMER, [timer, self.patience])
