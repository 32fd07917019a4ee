"""One connection to a keeper. See `worker.keeper` for what the two sides say."""

from __future__ import annotations

import contextlib
import io
import json
import os
import queue
import threading
import zipfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from time import sleep
from typing import Any

from ..._errors import UsageError
from ..worker import keeper
from ..worker.child import Child
from ..worker.keeper import BEAT, TICK, Kind, frame
from .command import ssh_command

SILENCE = 30.0  # seconds without a sign of life, after which each side gives the connection up
SSH_ERROR = 255  # its exit status for an error of its own
_BACKLOG = 256  # frames that may wait to be sent
_FAREWELL = 10.0  # seconds for the keeper to clean up
_WORKER = Path(keeper.__file__).parent
_PREAMBLE = (
    "sys.version_info < (3, 9) and sys.exit('this is Python ' + sys.version.split()[0]); "
    "sys.path[:] = filter(None, sys.path); "  # a file in the home folder must hide no module
)


class Cut(Exception):
    """The connection has ended or stalled. This says nothing about the worker."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status  # of ssh: SSH_ERROR, or else that of the remote command


class Link:
    """Threads do the reading and the writing, so that the caller can always stop waiting.

    `check` is called during each wait, and may raise. Only `post` may be called from any thread.
    """

    def __init__(self, host: str, python: str, check: Callable[[], None]) -> None:
        try:
            self._ssh = Child.running(ssh_command(host, python), dict(os.environ))
        except OSError as error:
            raise UsageError(f"--ssh cannot run ssh: {error.strerror}. Install OpenSSH's client.") from error
        self.silence = 0.0  # seconds that have been spent waiting since the last sign of life
        self._check = check
        self._outgoing: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._incoming: queue.SimpleQueue[tuple[Kind, bytes]] = queue.SimpleQueue()
        self._is_open = True
        source = f"{Path(keeper.__file__).read_text(encoding='utf-8')}\nmain({SILENCE})"
        self._outgoing.put(f"{_PREAMBLE}exec(compile({source!a}, 'keeper', 'exec'))\n".encode())
        for work in (self._write, self._read):
            threading.Thread(target=work, daemon=True).start()

    def greet(self) -> tuple[str, str]:
        """Wait for the keeper, and give its folder and the separator of its paths. Raises Cut."""
        while not (found := self.receive()):
            pass
        self.post(Kind.PACKAGE, _package())
        folder, separator = json.loads(found[1])
        return folder, separator

    def post(self, kind: Kind, content: Any = b"") -> None:
        """Send a frame without waiting."""
        self._outgoing.put(frame(kind, content))

    def send(self, kind: Kind, content: Any = b"") -> None:
        """Send a frame once there is room for it. Raises Cut."""
        while self._outgoing.qsize() > _BACKLOG:
            sleep(TICK / 10)
            self._waited(TICK / 10)
        self.post(kind, content)

    def receive(self) -> tuple[Kind, bytes] | None:
        """The next frame, or None if there is none within a tick. Raises Cut."""
        try:
            return self._incoming.get(timeout=TICK)
        except queue.Empty:
            self._waited(TICK, until_empty=True)
            return None

    def close(self) -> None:
        """Have the keeper clean up, and wait for that unless the connection is in doubt."""
        self.post(Kind.QUIT)
        self._outgoing.put(b"")
        try:
            for _ in range(round(_FAREWELL / TICK)):
                if self.silence > 3 * BEAT or self._ssh.status(TICK) is not None:
                    break
                self.silence += TICK
        finally:
            self._ssh.close()

    def _waited(self, seconds: float, until_empty: bool = False) -> None:
        self._check()
        self.silence += seconds
        if self.silence > SILENCE:
            raise Cut(f"nothing came from it for {SILENCE:.0f} s")
        if self._ssh.has_ended() or not self._is_open:
            if until_empty and (self._is_open or not self._incoming.empty()):
                return  # its last frames are still to be read
            status = self._ssh.status(2)
            self._ssh.kill()
            lines = 1 if status == SSH_ERROR else 2  # a banner may come first, and cmd.exe complains in two
            said = " ".join(self._ssh.said()[-lines:]).rstrip(".")
            raise Cut(said or "the connection was closed", status)

    def _write(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # the end of ssh shows in `_waited`
            while True:
                try:
                    data = self._outgoing.get(timeout=BEAT)
                except queue.Empty:
                    data = frame(Kind.BEAT)
                if not data:
                    return self._ssh.stdin.close()
                self._ssh.stdin.write(data)
                if self._outgoing.empty():
                    self._ssh.stdin.flush()
        return None

    def _read(self) -> None:
        stream = self._ssh.stdout
        with contextlib.suppress(EOFError, OSError, ValueError):
            if any(line.endswith(keeper.OPENING) for line in stream):
                while True:
                    kind, data = keeper.read_frame(stream)
                    self.silence = 0
                    if kind is not Kind.BEAT:
                        self._incoming.put((kind, data))
        self._is_open = False


@cache
def _package() -> bytes:
    """The worker's source as a zip file, without the part that only `watch` uses."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(_WORKER.rglob("*.py")):
            if not file.is_relative_to(_WORKER / "live"):
                archive.writestr(file.relative_to(_WORKER).as_posix(), file.read_bytes())
    return packed.getvalue()
