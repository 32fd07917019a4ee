"""The folder through which calls reach the judge. Each is a file, which the judge removes when done.

Files leave the program's standard streams alone, never make it wait for a reader, and outlive its crash.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from .. import wire

if TYPE_CHECKING:
    from .messages import Message, Part

WHOLE, BEGUN, ABANDONED = ".call", ".begun", ".abandoned"
_MOST_BYTES = 1 << 30
_SPARE_BYTES, _SPARE_FILES = 1 << 26, 2000


class Spool:
    """The writing end. Any thread may use it. Raises OSError once the judge or its folder is gone."""

    def __init__(self, folder: str, judge_lives: Callable[[], bool]) -> None:
        self._folder, self._judge_lives = folder, judge_lives
        self._numbers = itertools.count()
        self._waiting: deque[tuple[str, int]] = deque()
        self._bytes = 0
        self._lock = threading.Lock()

    @property
    def has_room(self) -> bool:
        """Whether so few files are waiting that optional samples may be sent too."""
        with self._lock:
            while self._waiting and not os.path.exists(self._waiting[0][0]):
                self._bytes -= self._waiting.popleft()[1]
            return self._bytes < _SPARE_BYTES and len(self._waiting) < _SPARE_FILES

    def forked(self) -> Spool:
        """A writing end for a forked process, in which another thread may have left the lock held."""
        return Spool(self._folder, lambda: True)

    def send(self, *parts: Part) -> None:
        self.finish(self.begin(), *parts)

    def begin(self, *parts: Part) -> str:
        """Write what is known before a call. If the call kills the process, that much is left."""
        while self._judge_lives():
            if self.has_room or self._bytes < _MOST_BYTES:
                path = self._name(BEGUN)
                _append(path, parts)
                return path
            time.sleep(0.05)
        raise BrokenPipeError("the judge has gone")

    def finish(self, begun: str, *parts: Part) -> None:
        size = _append(begun, parts)
        with self._lock:
            path = self._name(WHOLE)
            os.replace(begun, path)
            self._waiting.append((path, size))
            self._bytes += size

    def abandon(self) -> None:
        """Say that calls are missing from here on, with a file that takes no room."""
        with contextlib.suppress(OSError):
            _append(self._name(ABANDONED), ())

    def _name(self, suffix: str) -> str:
        return os.path.join(self._folder, f"{next(self._numbers):012}-{os.getpid()}{suffix}")


def _append(path: str, parts: tuple[Part, ...]) -> int:
    with open(path, "ab") as file:
        for part in parts:
            wire.send(file, part)
        return file.tell()


def waiting(folder: str, suffix: str = WHOLE) -> list[str]:
    """The files to read, the oldest first."""
    return [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if name.endswith(suffix)]


@contextlib.contextmanager
def taken(path: str, dtype_of: Callable[[str], Any]) -> Iterator[Message]:
    """Read a file's parts as one message. Removing the file afterwards tells the program that it was read."""
    message: Any = {}
    with open(path, "rb") as file, contextlib.suppress(EOFError):
        while True:
            message.update(wire.receive(file, dtype_of))
    yield message
    os.unlink(path)
