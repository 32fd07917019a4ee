"""Another process of opvet's own on this machine, which exchanges pickles through its standard streams."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import subprocess
import threading
from collections.abc import Callable
from typing import IO, Any

from .._tuning import own_process


class Child:
    """It runs `main`, and is sent `greeting` first. Its messages come in `answers`, and None at its end."""

    def __init__(self, main: Callable[[], None], greeting: object) -> None:
        self.started = False  # for its owner to set
        self.answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._process = subprocess.Popen(
            own_process(main),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        threading.Thread(target=self._listen, daemon=True).start()
        self.send(greeting)

    def send(self, message: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # its end shows when the answer is read
            write(self._process.stdin, message)

    def dismiss(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def close(self, seconds: float) -> None:
        """Give it this long to end by itself."""
        self.dismiss()
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()  # the backend's process then ends by itself
            self._process.wait()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as answers:
            relay(answers, self.answers)
        self.answers.put(None)


def pipe_to_parent() -> IO[bytes]:
    """In the child: take standard output for the answers. What is printed goes to standard error."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return answers


def write(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def relay(pipe: IO[bytes], messages: queue.SimpleQueue[Any]) -> None:
    """Move messages from the pipe to the queue, until the pipe ends."""
    with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(pipe))
