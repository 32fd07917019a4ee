"""A worker's process on this machine."""

from __future__ import annotations

import contextlib
import os
import threading
import time

from .._errors import UsageError
from .._program import dtypes
from .channel import Died, Hung, Request
from .worker import wire
from .worker.child import MAIN, VARIABLES, Child
from .worker.messages import Reply, StartRequest


class LocalChannel:
    """A `Channel` to a child of this process."""

    cuts, loss = 0, ""

    def __init__(self, python: str) -> None:
        self.child: Child | None = None
        self._python = python
        self._deadline = float("inf")
        self._overran = False

    def start(self, greeting: StartRequest) -> None:
        try:
            self.child = Child([self._python, MAIN], {**VARIABLES, **os.environ})
        except OSError as error:
            raise UsageError(f"Cannot run {self._python}: {error.strerror}. Check --python.") from error
        self._overran = False
        threading.Thread(target=self._watch, args=(self.child,), daemon=True).start()
        with contextlib.suppress(OSError):  # an early death shows when the answer is read
            wire.send(self.child.stdin, greeting)

    def started(self, seconds: float) -> Reply:
        return self.exchange(None, seconds, is_first=True)

    def exchange(self, request: Request | None, seconds: float, is_first: bool = False) -> Reply:
        child = self.child
        assert child
        self._deadline = time.monotonic() + seconds
        try:
            if request is not None:
                wire.send(child.stdin, request)
            if is_first:
                wire.await_opening(child.stdout)
            return Reply.from_wire(wire.receive(child.stdout, dtypes.numpy_dtype))
        except (EOFError, OSError, ValueError):
            raise Hung(seconds) if self._overran else Died(*child.death()) from None
        finally:
            self._deadline = float("inf")

    def kill(self) -> None:
        if child := self.child:
            child.kill()

    def end(self) -> None:
        child, self.child = self.child, None
        if child:
            child.close()

    close = end

    def _watch(self, child: Child) -> None:
        while self.child is child and not child.has_ended():
            if time.monotonic() > self._deadline:
                self._overran = True
                child.kill()
                return
            time.sleep(0.1)
