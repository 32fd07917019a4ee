"""A worker's process on this machine."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from functools import partial

from .._errors import UsageError
from .._program import dtypes
from .channel import Died, Hung, Request
from .forked import ForkServer
from .worker import wire
from .worker.child import MAIN, VARIABLES, Child
from .worker.messages import Reply, StartRequest


class LocalChannel:
    """A `Channel` to a child of this process. Later ones are forks, if the first says that those will do."""

    cuts, loss = 0, ""

    def __init__(self, python: str) -> None:
        self.child: Child | None = None
        self._python = python
        self._deadline = float("inf")
        self._overran = False
        self._forks: bool | None = None  # until a process has started
        self._server: ForkServer | None = None
        self._unsent: StartRequest | None = None  # the greeting of a fork that is yet to be made
        self._killed = False  # while it was yet to be made

    @property
    def starts_quickly(self) -> bool:
        return bool(self._forks)

    def start(self, greeting: StartRequest) -> None:
        command, environment = [self._python, MAIN], {**VARIABLES, **os.environ}
        try:
            if self._forks:
                self._server = self._server or ForkServer(command, environment, greeting)
                self._unsent, self._killed = greeting, False
            else:
                self._greet(Child.running(command, environment), greeting)
        except OSError as error:
            raise UsageError(f"Cannot run {self._python}: {error.strerror}. Check --python.") from error

    def started(self, seconds: float) -> Reply:
        if self._unsent and self._server:
            self._fork(self._server, self._unsent, seconds)
        reply = self.exchange(None, seconds, is_first=True)
        if self._forks is None:
            self._forks = bool(reply.description.get("forks"))
        return reply

    def _fork(self, server: ForkServer, greeting: StartRequest, seconds: float) -> None:
        """If the server gives none, this process and all later ones start in the usual way."""
        try:
            self._greet(Child(partial(server.fork, seconds)), greeting)
        except OSError:
            killed, self._forks = self._killed, False
            self.close()
            if killed:
                raise Died("the process was ended", killed=True) from None
            self.start(greeting)
        finally:
            self._unsent = None

    def _greet(self, child: Child, greeting: StartRequest) -> None:
        self.child, self._overran = child, False
        threading.Thread(target=self._watch, args=(child,), daemon=True).start()
        with contextlib.suppress(OSError):  # an early death shows when the answer is read
            wire.send(child.stdin, greeting)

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
        if self._unsent and (server := self._server):
            self._killed = True
            server.kill()
        if child := self.child:
            child.kill()

    def end(self) -> None:
        self._unsent = None
        child, self.child = self.child, None
        if child:
            child.close()

    def close(self) -> None:
        self.kill()
        self.end()
        server, self._server = self._server, None
        if server:
            server.close()

    def _watch(self, child: Child) -> None:
        while self.child is child and not child.has_ended():
            if time.monotonic() > self._deadline:
                self._overran = True
                child.kill()
                return
            time.sleep(0.1)
