"""A worker's process on another machine. A lost connection is made anew, and the request is repeated."""

from __future__ import annotations

import io
import os
import re
import time
import weakref
from collections.abc import Callable, Sequence
from typing import IO, Any, cast

from ..._errors import HostLost, OutOfTime, Unreachable
from ..._program import dtypes
from ..channel import Died, Hung, Request
from ..worker import keeper, wire
from ..worker.child import GARBLED
from ..worker.keeper import TICK, Kind
from ..worker.messages import BatchRequest, Reply, ReplyStatus, RunRequest, StartRequest
from .link import SSH_ERROR, Cut, Link
from .mirror import Mirror
from .pipes import Input, Output

ABSENCE = 60.0  # seconds for which a host that has answered before is tried again
MOST_CUTS = 5  # during one request, which may itself be what brings the host down
_FIRST_TRIES = 3
_DOUBT = 5.0  # seconds of silence after which a run that ends has not merely used up its time
_BUSY = re.compile(r"Connection (closed|reset)|_exchange_identification")  # see MaxStartups in sshd_config
_REFUSED = re.compile(r"Permission denied|Host key verification failed|Too many authentication")
_CONNECTED: weakref.WeakSet[SshChannel] = weakref.WeakSet()


class SshChannel:
    """A `Channel` that connects when it is first waited for, and keeps the connection across restarts.

    Waiting may also raise Unreachable, HostLost, or OutOfTime once `deadline()` has passed.
    """

    def __init__(self, host: str, python: str, deadline: Callable[[], float]) -> None:
        self.cuts, self.loss = 0, ""
        self.host, self._python, self._deadline = host, python, deadline
        self._link: Link | None = None
        self._mirror: Mirror | None = None
        self._has_answered = any(other.host == host for other in list(_CONNECTED))
        self._trouble = ""  # with the connection, until it is mended
        self._is_starting = self._is_killed = False
        self._owed: Sequence[RunRequest] = ()  # those of a batch whose replies have not come
        self._calls: list[tuple[Request, float]] = []  # of the model that the worker has kept

    def start(self, greeting: StartRequest) -> None:
        self._greeting, self._is_killed = greeting, False

    def started(self, seconds: float) -> Reply:
        self._start_seconds = seconds
        return self._persist(self._spawn, self._spawn)

    def exchange(self, request: Request | None, seconds: float) -> Reply:
        if request is not None:
            if request["do"] == "reach":
                return Reply(ReplyStatus.DECLINED)
            self._owed = request["requests"] if request["do"] == "batch" else ()
        case = request["case"] if request and request["do"] == "run" else {}
        if "keep" in case and not case.get("reuse"):
            self._calls = []

        def again() -> Reply:
            self._restore()
            return self._ask(request or BatchRequest(do="batch", requests=self._owed), seconds)

        reply = self._persist(lambda: self._ask(request, seconds), again)
        self._owed = self._owed[1:]
        if request and "keep" in case:
            self._calls = [*self._calls, (request, seconds)] if case["keep"] else []
        return reply

    def kill(self) -> None:
        self._is_killed = True
        self.end()

    def end(self) -> None:
        self._owed, self._calls = (), []
        if link := self._link:
            link.post(Kind.KILL)

    def close(self) -> None:
        self.end()
        _CONNECTED.discard(self)
        self._disconnect()

    def _persist(self, first: Callable[[], Reply], again: Callable[[], Reply]) -> Reply:
        if self.loss:
            raise HostLost(self.loss)
        for attempt in (first, *[again] * (MOST_CUTS - 1)):
            try:
                return attempt()
            except Cut as cut:
                self._disconnect()
                if cut.status == keeper.FAILED:
                    raise self._given_up(f"{cut}. TMPDIR there chooses another folder") from None
                self.cuts, self._trouble = self.cuts + 1, str(cut)
        raise self._given_up(f"it broke off {MOST_CUTS} times in a row ({self._trouble})")

    def _restore(self) -> None:
        """Start a new process, and make the earlier calls again, since a fault may need those."""
        try:
            reply = self._spawn()
        except (Died, Hung) as error:
            reply = Reply(ReplyStatus.FAILED, str(error))
        if reply.status is not ReplyStatus.STARTED:
            raise self._given_up(f"the backend did not start again ({reply.reason})")
        for call in self._calls:
            self._ask(*call)

    def _spawn(self) -> Reply:
        self._is_starting = True
        try:
            link, mirror = self._connected()
            greeting, self._output = mirror.greeting(self._greeting), Output(link)
            self._requests, self._replies = cast(IO[bytes], Input(link)), io.BufferedReader(self._output)
            link.send(Kind.SPAWN, [self._output.number, mirror.path(os.getcwd())])
            wire.send(self._requests, greeting)
            self._output.await_worker()
            self._output.patience = self._start_seconds
            wire.await_opening(self._replies)
            return self._ask(None, self._start_seconds)
        finally:
            self._is_starting = False

    def _ask(self, request: Request | None, seconds: float) -> Reply:
        assert self._mirror
        if request is not None:
            wire.send(self._requests, self._mirror.request(cast(Any, request)))
        self._output.patience = seconds
        try:
            return self._mirror.reply(Reply.from_wire(wire.receive(self._replies, dtypes.numpy_dtype)))
        except ValueError:
            raise Died(GARBLED) from None

    def _connected(self) -> tuple[Link, Mirror]:
        give_up, tries = time.monotonic() + ABSENCE, 0
        while not (self._link and self._mirror):
            try:
                self._link = Link(self.host, self._python, self._check)
                self._mirror = Mirror(self._link, *self._link.greet())
            except Cut as cut:
                self._disconnect()
                self._trouble, tries = str(cut), tries + 1
                if not self._has_answered and (tries == _FIRST_TRIES or not _BUSY.search(str(cut))):
                    raise self._unreachable(cut) from None
                if time.monotonic() > give_up or _REFUSED.search(str(cut)):
                    raise self._given_up(str(cut)) from None
                for _ in range(round(min(tries, 5) / TICK)):
                    time.sleep(TICK)
                    self._check()
            except BaseException:
                self._disconnect()
                raise
        self._has_answered, self._trouble = True, ""
        _CONNECTED.add(self)
        return self._link, self._mirror

    def _disconnect(self) -> None:
        link, self._link, self._mirror = self._link, None, None
        if link:
            link.close()

    def _check(self) -> None:
        """Stop waiting if the run is over. As on this machine, a start is not cut short."""
        if self._is_killed:
            raise OutOfTime
        if time.monotonic() <= self._deadline():
            return
        silence = self._link.silence if self._link else 0
        if self._trouble or silence > _DOUBT:
            why = self._trouble or f"nothing came from it for {silence:.0f} s"
            raise self._given_up(why) if self._has_answered else self._unreachable(Cut(why))
        if not self._is_starting:
            raise OutOfTime

    def _given_up(self, why: str) -> HostLost:
        self.loss = f"the connection to {self.host} failed: {why}."
        return HostLost(self.loss)

    def _unreachable(self, cut: Cut) -> Unreachable:
        if cut.status in (None, SSH_ERROR):
            return Unreachable(
                f"Cannot connect to {self.host}: {cut}. `ssh {self.host}` must log in without asking "
                "anything: accept the host's key once, and give your own key to ssh-agent with `ssh-add`."
            )
        return Unreachable(
            f"{self._python} did not run on {self.host}: {cut}. With --python, give the path of an "
            "interpreter there: Python 3.9 or later, with NumPy and the runtime."
        )
