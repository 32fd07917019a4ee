"""Remote checkers as processes of this machine, for `--jobs`. Threads would share one interpreter lock."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import IO, Any

from .._backends import BackendSpec, Description
from .._custom import pack_operators
from .._errors import UsageError
from .._tuning import own_process
from .pool import GRACE_SECONDS, MOST_LOSSES, CheckerPool
from .remote_checker import RemoteChecker


class Processes(CheckerPool):
    """A process for each of `jobs` remote checkers. Each may be used by only one thread."""

    _GIVEN_UP = f"opvet's own process for it ended {MOST_LOSSES} times, perhaps for lack of memory"

    def __init__(self, spec: BackendSpec, jobs: int, deadline: Callable[[], float]) -> None:
        super().__init__(spec, deadline)
        self.size = jobs
        self._children = [_Child(spec) for _ in range(jobs)]

    def describe(self) -> Description:
        """Wait for the first process. Raises UsageError if the backend cannot start."""
        if self.description is None:
            self._ready(0, after_loss=False)
        assert self.description
        return self.description

    def close(self) -> None:
        for child in self._children:
            child.dismiss()
        for child in self._children:
            child.close()

    def _ready(self, number: int, after_loss: bool) -> _Child:
        child = self._children[number]
        if not child.started:
            said = self._awaited(child)
            if said is None:
                raise RuntimeError(f"a process for --jobs did not start in {sys.executable}")
            if isinstance(said, str):
                raise UsageError(said)
            child.started, self.description = True, said
        return child

    def _ask(self, checker: _Child, request: bytes) -> bytes | None:
        checker.send(request)
        if (answer := self._awaited(checker)) is None:
            checker.close()
            self._children[self._children.index(checker)] = _Child(self.spec)
        return answer

    def _awaited(self, child: _Child) -> Any:
        """The child's next message, or None if it has ended."""
        while True:
            with contextlib.suppress(queue.Empty):
                return child.answers.get(timeout=0.1)
            self._require_time()


class _Child:
    def __init__(self, spec: BackendSpec) -> None:
        greeting = spec, pack_operators()
        self.started = False
        self.answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._process = subprocess.Popen(
            own_process(serve),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        threading.Thread(target=self._listen, daemon=True).start()
        self.send(greeting)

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
            self._process.kill()  # the backend's process then ends by itself
            self._process.wait()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as answers:
            _relay(answers, self.answers)
        self.answers.put(None)


def serve() -> None:
    """Be a remote checker until standard input is closed, as it also is if the parent is killed."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    checker, requests = RemoteChecker(), queue.SimpleQueue[Any]()

    def listen() -> None:
        _relay(sys.stdin.buffer, requests)
        try:
            checker.kill()
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    with contextlib.suppress(BrokenPipeError):
        _write(answers, checker.start(*requests.get()))
        while True:
            _write(answers, checker.answer(requests.get()))
    os._exit(0)


def _write(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _relay(pipe: IO[bytes], messages: queue.SimpleQueue[Any]) -> None:
    with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(pipe))
