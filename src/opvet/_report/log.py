"""`opvet.log`: what libraries, and a model's own code, printed during a run."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .atomic import replace_file
from .writable import starts_with

LOG_FILE = "opvet.log"
_MARK = b"# Printed by libraries and models while opvet ran. The next run in this folder replaces it.\n"
_MOST_BYTES = 1 << 22  # the end is kept


@dataclass(frozen=True)
class CapturedOutput:
    """Where the process's output goes for now, and descriptors for the places where it went before."""

    file: Path
    stdout: int
    stderr: int


@contextlib.contextmanager
def captured_output() -> Iterator[CapturedOutput]:
    """Send file descriptors 1 and 2 to a temporary file. Native code and child processes follow."""
    with contextlib.ExitStack() as stack:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opvet-")), LOG_FILE)
        sink = stack.enter_context(file.open("ab"))
        _flush()
        before = {number: os.dup(number) for number in (1, 2)}
        for number, copy in before.items():
            stack.callback(os.close, copy)
            stack.callback(os.dup2, copy, number)
            os.dup2(sink.fileno(), number)
        stack.callback(_flush)
        yield CapturedOutput(file, before[1], before[2])


def save_log(captured: Path | None, folder: Path) -> None:
    """Copy what was captured into a run's folder. Someone else's file of that name stays. Raises OSError."""
    path, text = folder / LOG_FILE, b""
    if captured:
        _flush()
        with captured.open("rb") as file:
            file.seek(max(captured.stat().st_size - _MOST_BYTES, 0))
            text = file.read()
    if is_log(path):
        path.unlink()
    if text.strip() and not os.path.lexists(path):
        replace_file(path, _MARK + text)


def is_log(path: Path) -> bool:
    """Whether opvet wrote this file."""
    return not path.is_symlink() and path.is_file() and starts_with(path, _MARK)


def _flush() -> None:
    """MKL prints through C's own buffer, which would otherwise be written when the process exits."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):  # a full disk
            stream.flush()
    ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)
