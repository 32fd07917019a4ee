"""The far end of `--ssh`: it receives files, runs workers, and removes both when the connection ends.

It outlives a worker that crashes, and it times one that hangs by the clock of its own machine. So only
its word makes a finding, and the state of the connection never does. It is sent as text, and it imports
only the standard library until the worker's package has arrived.
"""

from __future__ import annotations

import contextlib
import enum
import importlib
import io
import json
import os
import queue
import shutil
import signal
import struct
import sys
import tempfile
import threading
import time
import zipfile
import zlib
from typing import IO, Any

OPENING = b"\0opvet keeper\0\n"  # it ends whatever the login shell has printed
PACKAGE = "_opvet_shipped"
FAILED = 70  # the exit status if it cannot work on this machine
TICK = 0.1  # seconds. Waits are counted in ticks, so that a machine's sleep is no part of them
BEAT = 1.0  # seconds between the signs of life that each side sends
CHUNK = 1 << 16
_HEADER = struct.Struct("<BII")
_MOST_BYTES = 1 << 24


class Kind(enum.IntEnum):
    """The kinds of frame, and what each holds."""

    BEAT = 1  # nothing
    # opvet sends these.
    PACKAGE = 2  # the worker's package, as a zip file
    FILE = 3  # the path of a new file
    PART = 4  # its next bytes, or none at its end
    SPAWN = 5  # the number and the working directory of a new worker
    INPUT = 6  # bytes for the worker
    TIMER = 7  # a number, and the seconds after which LATE is due. It replaces the earlier timer
    KILL = 8
    QUIT = 9
    # The keeper sends these.
    HELLO = 10  # its folder, and the separator of paths
    SPAWNED = 11  # the number of the worker that the next frames come from
    OUTPUT = 12  # bytes from the worker
    LATE = 13  # the timer's number
    DIED = 14  # see `Child.death`


def frame(kind: Kind, content: Any = b"") -> bytes:
    """The bytes to send. Any content but bytes travels as JSON."""
    data = content if isinstance(content, (bytes, bytearray)) else json.dumps(content).encode()
    return _HEADER.pack(kind, len(data), zlib.crc32(data)) + data


def read_frame(stream: IO[bytes]) -> tuple[Kind, bytes]:
    """Raises EOFError or ValueError. A program that the login started may print into the stream."""
    if len(header := stream.read(_HEADER.size)) < _HEADER.size:
        raise EOFError
    kind, size, checksum = _HEADER.unpack(header)
    if size > _MOST_BYTES or zlib.crc32(data := stream.read(size)) != checksum:
        raise ValueError("garbled frame")
    return Kind(kind), data


def _in_background(function: Any, *arguments: Any) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


class Keeper:
    """Each pipe that can block has a thread, so that the main thread is always free to clean up."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._requests, self._replies = requests, replies
        self._folder = os.path.realpath(tempfile.mkdtemp(prefix="opvet-"))
        self._sending, self._acting = threading.Lock(), threading.Lock()
        self._child: Any = None
        self._inputs: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._file: IO[bytes] = io.BytesIO()
        self._timers: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._silence = 0.0
        self._status: int | None = None

    def keep(self, most_silence: float) -> int:
        """Serve until opvet leaves or falls silent, and give the exit status."""
        for name in ("SIGHUP", "SIGINT", "SIGTERM"):
            signal.signal(getattr(signal, name, signal.SIGTERM), self._quit)
        try:
            self._replies.write(OPENING)
            self._send(Kind.HELLO, [self._folder, os.sep])
            _in_background(self._obey)
            _in_background(self._beat)
            while self._status is None and self._silence < most_silence:
                time.sleep(TICK)
                self._silence += TICK
                if child := self._child:
                    child.has_ended()
        finally:
            self._acting.acquire(timeout=10)  # for good, so that nothing new is made
            self._clean()
        return self._status or 0

    def _quit(self, *_: object) -> None:
        self._status = self._status or 0

    def _clean(self) -> None:
        self._kill()
        with contextlib.suppress(OSError):
            self._file.close()
        for _ in range(20):  # Windows holds the files of a process for a moment after its end
            shutil.rmtree(self._folder, ignore_errors=True)
            if not os.path.exists(self._folder):
                break
            time.sleep(TICK)

    def _send(self, kind: Kind, content: Any = b"", child: Any = None) -> None:
        """What comes from a `child` is dropped once opvet has had that killed."""
        with self._sending:
            try:
                if self._status is None and child in (None, self._child):
                    self._replies.write(frame(kind, content))
                    self._replies.flush()
            except OSError:
                self._quit()

    def _obey(self) -> None:
        while self._status is None:
            try:
                kind, data = read_frame(self._requests)
            except (EOFError, OSError, ValueError):
                return self._quit()
            self._silence = 0
            try:
                with self._acting:
                    self._act(kind, data)
            except Exception as error:
                print(f"opvet cannot work in {self._folder}: {error}", file=sys.stderr, flush=True)
                self._status = FAILED
        return None

    def _act(self, kind: Kind, data: bytes) -> None:
        if kind is Kind.INPUT:
            self._inputs.put(data)
        elif kind is Kind.TIMER:
            self._timers.put(json.loads(data))
        elif kind is Kind.PACKAGE:
            zipfile.ZipFile(io.BytesIO(data)).extractall(os.path.join(self._folder, PACKAGE))
            sys.path.append(self._folder)
        elif kind is Kind.FILE:
            self._file.close()
            os.makedirs(os.path.dirname(path := json.loads(data)), exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)  # a loaded model may still map the earlier file
            self._file = open(path, "wb")  # noqa: SIM115
        elif kind is Kind.PART:
            self._file.write(data) if data else self._file.close()
        elif kind is Kind.SPAWN:
            self._spawn(*json.loads(data))
        elif kind is Kind.KILL:
            self._kill()
        elif kind is Kind.QUIT:
            self._quit()

    def _spawn(self, number: int, directory: str) -> None:
        module, scratch = importlib.import_module(f"{PACKAGE}.child"), os.path.join(self._folder, "tmp")
        for folder in (directory, scratch):
            os.makedirs(folder, exist_ok=True)
        # A worker that is killed cannot remove its temporary files, so they must lie in our folder.
        own = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), scratch)
        environment = {**module.VARIABLES, "OPVET_CACHE": scratch, **os.environ, **own}
        self._child = module.Child.running([sys.executable, module.MAIN], environment, directory)
        self._inputs = queue.SimpleQueue()
        _in_background(self._feed, self._child, self._inputs)
        _in_background(self._relay, self._child, number)

    def _kill(self) -> None:
        child, self._child = self._child, None
        if child:
            self._inputs.put(b"")
            child.kill()
            child.status(5)  # its device is then free for the next worker

    def _feed(self, child: Any, inputs: queue.SimpleQueue[bytes]) -> None:
        with contextlib.suppress(OSError, ValueError):  # its death shows in `_relay`
            while data := inputs.get():
                child.stdin.write(data)
                child.stdin.flush()

    def _relay(self, child: Any, number: int) -> None:
        self._send(Kind.SPAWNED, number, child)
        while data := child.stdout.read1(CHUNK):
            self._send(Kind.OUTPUT, data, child)
        cause, killed = child.death()
        if killed:  # if the machine is shutting down, this process is next, and must report no crash
            time.sleep(2)
        self._send(Kind.DIED, [cause, killed], child)
        child.close()

    def _beat(self) -> None:
        number, left, until_beat = None, float("inf"), BEAT
        while True:
            time.sleep(TICK)
            left, until_beat = left - TICK, until_beat - TICK
            while not self._timers.empty():
                number, left = self._timers.get()
            if left <= 0:
                self._send(Kind.LATE, number)
                left = float("inf")
            if until_beat <= 0:
                self._send(Kind.BEAT)
                until_beat = BEAT


def main(most_silence: float) -> None:
    """Serve on the standard streams. It does not return, since other threads may be blocked on those."""
    os._exit(Keeper(sys.stdin.buffer, sys.stdout.buffer).keep(most_silence))
