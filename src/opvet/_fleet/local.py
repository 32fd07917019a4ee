"""Remote checkers as processes of this machine. As threads they would wait for one interpreter lock."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Any

from .._backends import BackendSpec, Description
from .._backends.check import OutOfTime
from .._errors import UsageError
from .._tuning import own_process
from .remote_checker import GRACE_SECONDS, MOST_LOSSES, Call, RemoteChecker, Unanswered, packed

_ENDED = object()


class Processes:
    """Each station is asked by one thread. `deadline` gives the run's."""

    def __init__(self, spec: BackendSpec, jobs: int, deadline: Callable[[], float]) -> None:
        self.spec, self.size = spec, jobs
        self.description: Description | None = None
        self._deadline = deadline
        self._children = [_Child(spec) for _ in range(jobs)]

    def describe(self) -> Description:
        """Raises UsageError if the backend cannot start."""
        return self.description or self._started(self._children[0])

    def call(self, number: int, call: Callable[[float], Call]) -> Any:
        """`call` gets the seconds that the run has left."""
        for _ in range(MOST_LOSSES):
            child = self._children[number]
            self._started(child)
            child.send(packed(call(self._deadline() - time.monotonic())))
            if (message := self._awaited(child)) is not _ENDED:
                if isinstance(answer := pickle.loads(message), Exception):
                    raise answer
                return answer
            child.close()
            self._children[number] = _Child(self.spec)
        raise Unanswered(f"opvet's own process for it ended {MOST_LOSSES} times, perhaps for lack of memory")

    def close(self) -> None:
        for child in self._children:
            child.dismiss()
        for child in self._children:
            child.close()

    def _started(self, child: _Child) -> Description:
        if child.description is None:
            said = self._awaited(child)
            if said is _ENDED:
                raise RuntimeError(f"a process for --jobs did not start in {sys.executable}")
            if isinstance(said, str):
                raise UsageError(said)
            child.description = self.description = said
        assert child.description
        return child.description

    def _awaited(self, child: _Child) -> Any:
        while True:
            with contextlib.suppress(queue.Empty):
                return child.answers.get(timeout=0.1)
            if time.monotonic() > self._deadline() + GRACE_SECONDS:
                raise OutOfTime


class _Child:
    def __init__(self, spec: BackendSpec) -> None:
        self.description: Description | None = None
        self.answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._process = subprocess.Popen(
            own_process(serve),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        threading.Thread(target=self._listen, daemon=True).start()
        self.send(spec)

    def send(self, message: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # its end shows when the answer is read
            _write(self._process.stdin, message)

    def dismiss(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def close(self) -> None:
        self.dismiss()
        try:
            self._process.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()  # its backend follows by itself
            self._process.wait()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as answers:
            _relay(answers, self.answers)
        self.answers.put(_ENDED)


def serve() -> None:
    """A station's life. It ends with its input, at once, also if the parent was killed."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    station, requests = RemoteChecker(), queue.SimpleQueue[Any]()

    def listen() -> None:
        _relay(sys.stdin.buffer, requests)
        try:
            station.kill()
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    with contextlib.suppress(BrokenPipeError):
        _write(answers, station.start(requests.get()))
        while True:
            _write(answers, station.answer(requests.get()))
    os._exit(0)


def _write(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _relay(pipe: IO[bytes], messages: queue.SimpleQueue[Any]) -> None:
    with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(pipe))
