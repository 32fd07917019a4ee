"""Remote checkers as processes of this machine, for `--jobs`. Threads would share one interpreter lock."""

from __future__ import annotations

import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from .._backends import BackendSpec, Description
from .._custom import pack_operators
from .._errors import UsageError
from .child import Child, pipe_to_parent, relay, write
from .pool import GRACE_SECONDS, MOST_LOSSES, CheckerPool
from .remote_checker import RemoteChecker


class Processes(CheckerPool):
    """A process for each of `jobs` remote checkers. Each may be used by only one thread."""

    _GIVEN_UP = f"opvet's own process for it ended {MOST_LOSSES} times, perhaps for lack of memory"

    def __init__(self, spec: BackendSpec, jobs: int, deadline: Callable[[], float]) -> None:
        super().__init__(spec, deadline)
        self.size = jobs
        self._children = [_launch(spec) for _ in range(jobs)]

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
            child.close(GRACE_SECONDS)

    def _ready(self, number: int, after_loss: bool) -> Child:
        child = self._children[number]
        if not child.started:
            said = self._awaited(child)
            if said is None:
                raise RuntimeError(f"a process for --jobs did not start in {sys.executable}")
            if isinstance(said, str):
                raise UsageError(said)
            child.started, self.description = True, said
        return child

    def _ask(self, checker: Child, request: bytes) -> bytes | None:
        checker.send(request)
        if (answer := self._awaited(checker)) is None:
            checker.close(GRACE_SECONDS)
            self._children[self._children.index(checker)] = _launch(self.spec)
        return answer

    def _awaited(self, child: Child) -> Any:
        """The child's next message, or None if it has ended."""
        while True:
            with contextlib.suppress(queue.Empty):
                return child.answers.get(timeout=0.1)
            self._require_time()


def _launch(spec: BackendSpec) -> Child:
    return Child(serve, (spec, pack_operators()))


def serve() -> None:
    """Be a remote checker until standard input is closed, as it also is if the parent is killed."""
    answers = pipe_to_parent()
    checker, requests = RemoteChecker(), queue.SimpleQueue[Any]()

    def listen() -> None:
        relay(sys.stdin.buffer, requests)
        try:
            checker.kill()
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    with contextlib.suppress(BrokenPipeError):
        write(answers, checker.start(*requests.get()))
        while True:
            write(answers, checker.answer(requests.get()))
    os._exit(0)
