"""Reads what native code prints during a call. Some libraries report a fallback or a refusal only there."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import stat
import tempfile
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def listening() -> Iterator[Callable[[], str]]:
    """Gives a function for the text that the standard streams have got since the block began.

    A log that is a file is read in place, so that it keeps the last words of a process that dies.
    """
    with contextlib.ExitStack() as stack:
        if not _is_readable_file(2):
            copy = stack.enter_context(tempfile.TemporaryFile())
            for number in (1, 2):
                stack.callback(os.close, before := os.dup(number))
                stack.callback(os.dup2, before, number)
                os.dup2(copy.fileno(), number)
        start = _end()
        yield lambda: _text_from(start)


def _is_readable_file(number: int) -> bool:
    try:
        return stat.S_ISREG(os.fstat(number).st_mode) and not os.read(number, 0)
    except OSError:
        return False


def _end() -> int:
    _c_library().fflush(None)
    return os.lseek(2, 0, os.SEEK_END)


def _text_from(start: int) -> str:
    size = _end() - start
    os.lseek(2, start, os.SEEK_SET)
    return os.read(2, size).decode(errors="replace")


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
