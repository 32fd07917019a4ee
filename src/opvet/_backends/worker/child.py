"""A process that is driven through its pipes. opvet uses this, and so does the keeper on another machine."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Protocol

from .reaper import OWN_GROUP, Reaper

# A worker gets these, unless its environment sets them.
VARIABLES = {
    "OMP_WAIT_POLICY": "PASSIVE",  # idle OpenMP threads would spin while the reference needs the cores
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",  # small blocks from that cache escape the poison
}
MAIN = os.path.join(os.path.dirname(os.path.abspath(__file__)), "__main__.py")
BUFFER = 1 << 16  # bytes, for each pipe
GARBLED = "the process sent a garbled reply"
_FROM_OUTSIDE = (1, 9, 15)  # SIGHUP, SIGKILL and SIGTERM; Windows has no names for the first two


class Process(Protocol):
    """The part of `subprocess.Popen` that is used here."""

    pid: int

    @property
    def stdin(self) -> IO[bytes] | None: ...
    @property
    def stdout(self) -> IO[bytes] | None: ...
    def poll(self) -> int | None: ...
    def wait(self, timeout: float | None = None) -> int: ...
    def kill(self) -> None: ...


class Child:
    """It ends with its parent, and so does whatever it starts. Raises OSError if it cannot be launched."""

    def __init__(self, launch: Callable[[IO[bytes]], Process]) -> None:
        """`launch` starts it in a group of its own, with this file for its error output."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self.process = launch(self._log)
        except OSError:
            self._log.close()
            raise
        assert self.process.stdin and self.process.stdout
        self.stdin, self.stdout = self.process.stdin, self.process.stdout
        self._reaper = Reaper(self.process.pid)

    @staticmethod
    def running(command: Sequence[str], environment: Mapping[str, str], folder: str | None = None) -> Child:
        return Child(
            lambda log: subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=BUFFER,
                env=environment,
                cwd=folder,
                **OWN_GROUP,  # Ctrl-C is opvet's to handle
            )
        )

    def has_ended(self) -> bool:
        """If so, its own children are ended too, since one that was forked holds the pipes open."""
        if self.process.poll() is None:
            return False
        self._reaper.end_all()
        return True

    def status(self, seconds: float) -> int | None:
        """Its exit status, or None if it still runs after this long."""
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None

    def kill(self) -> None:
        """End it and whatever it started. Any thread may call this."""
        self._reaper.end_all()
        self.process.kill()

    def close(self) -> None:
        self.kill()
        for stream in (self.stdin, self.stdout, self._log):
            with contextlib.suppress(OSError):
                stream.close()
        self.process.wait()
        self._reaper.close()

    def said(self) -> list[str]:
        """The last lines of its error output, without Python's dump of the stack."""
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 16384, 0))
        text = self._log.read().decode(errors="replace").partition("Fatal Python error")[0]
        return [line.strip()[:200] for line in text.splitlines() if line.strip()]

    def death(self) -> tuple[str, bool]:
        """Why no reply came, and whether it was killed from outside, as when a machine shuts down."""
        if (status := self.status(2)) is None:
            return GARBLED, False
        try:
            ending = f"the process was ended by {signal.Signals(-status).name}"
        except ValueError:  # Windows gives a code, such as 0xc0000005 for a bad access
            ending = f"the process exited with status {hex(status) if status > 255 else status}"
        said = self.said()
        return f"{ending} ({said[-1]})" if said else ending, -status in _FROM_OUTSIDE
