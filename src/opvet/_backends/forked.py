"""Workers that are forks of a process which has imported their runtime: see `worker/fork_server.py`."""

from __future__ import annotations

import contextlib
import json
import math
import os
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from typing import IO

from .worker.child import BUFFER
from .worker.fork_server import BORN, ENDED, MOST_BYTES
from .worker.messages import StartRequest
from .worker.reaper import OWN_GROUP


class ForkServer:
    """It has one fork at a time, and ends when it is closed or opvet ends. Raises OSError."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], greeting: StartRequest
    ) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._control.send(json.dumps(greeting).encode())
            self._process = subprocess.Popen(
                [*command, "--fork-server"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
                **OWN_GROUP,
            )

    def fork(self, seconds: float, log: IO[bytes]) -> Fork:
        """A new worker, whose error output goes to `log`. Raises OSError if none comes in this time."""
        (their_input, our_input), (our_output, their_output) = os.pipe(), os.pipe()
        with contextlib.ExitStack() as on_failure:
            stdin = on_failure.enter_context(open(our_input, "wb", BUFFER))
            stdout = on_failure.enter_context(open(our_output, "rb", BUFFER))
            try:
                socket.send_fds(self._control, [b"+"], [their_input, their_output, log.fileno()])
            finally:
                os.close(their_input)
                os.close(their_output)
            answer = self._control.recv(MOST_BYTES) if _has_message(self._control, seconds) else b""
            if not answer.startswith(BORN):
                raise ChildProcessError("the fork server made no fork")
            on_failure.pop_all()
        return Fork(int(answer.removeprefix(BORN)), stdin, stdout, self._control)

    def kill(self) -> None:
        """End it, which also ends a wait in `fork`. Any thread may call this."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._control.close()


class Fork:
    """As much of a `subprocess.Popen` as a `Child` needs."""

    def __init__(self, pid: int, stdin: IO[bytes], stdout: IO[bytes], control: socket.socket) -> None:
        self.pid, self.stdin, self.stdout = pid, stdin, stdout
        self._control = control
        self._lock = threading.RLock()  # a signal's handler may call `kill` in the middle of `poll`
        self._status: int | None = None

    def poll(self) -> int | None:
        with self._lock:
            if self._status is None and _has_message(self._control, 0):
                # Without its server no status will come, so it counts as killed, and `Child` sees to that.
                self._status = -signal.SIGKILL
                with contextlib.suppress(ConnectionError, ValueError):
                    self._status = int(self._control.recv(MOST_BYTES).removeprefix(ENDED))
            return self._status

    def wait(self, timeout: float | None = None) -> int:
        ends = math.inf if timeout is None else time.monotonic() + timeout
        while (status := self.poll()) is None:
            if time.monotonic() > ends:
                raise subprocess.TimeoutExpired("a fork", timeout or 0)
            _has_message(self._control, 0.1)  # not for long, as another thread may take the message
        return status

    def kill(self) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def _has_message(control: socket.socket, seconds: float) -> bool:
    waiting = select.poll()
    waiting.register(control, select.POLLIN)
    return bool(waiting.poll(seconds * 1000))
