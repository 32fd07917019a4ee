"""Starts a worker process, exchanges messages with it, and stops it."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import IO

from .._errors import Lost, UsageError
from .._program import dtypes
from .description import Description, read_description
from .reaper import OWN_GROUP, Reaper
from .registry import BackendSpec, install_hint
from .worker import wire
from .worker.messages import BatchRequest, Reply, ReplyStatus, RunRequest, StartRequest

_MAIN = Path(__file__).with_name("worker") / "__main__.py"
_START_SECONDS = 300.0
_SIGKILL = 9  # Windows has no name for it
_ENVIRONMENT = {
    "OMP_WAIT_POLICY": "PASSIVE",  # idle OpenMP threads would spin while the reference needs the cores
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",  # small blocks from that cache escape the poison
}


class Died(Exception):
    """The worker ended in the middle of a request."""

    def __init__(self, cause: str, killed: bool = False) -> None:
        super().__init__(cause)
        self.killed = killed  # by a signal from outside, as when a machine shuts down


class Hung(Exception):
    """The worker did not answer in time, and was killed."""


class Worker:
    """A backend's process. It starts in the background, and again on the next request after it ends.

    One thread uses it at a time; any thread may `kill` it.
    """

    def __init__(self, spec: BackendSpec) -> None:
        self.spec = spec
        self._process: subprocess.Popen[bytes] | None = None
        self._reaper: Reaper | None = None
        self._log: IO[bytes] | None = None
        self._description: Description | None = None
        self._greeted = False
        self._deadline = float("inf")
        self._overran = False
        self.start()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Launch the process unless it runs, without waiting for it."""
        if self._process is not None:
            return
        spec = self.spec
        greeting = StartRequest(
            do="start",
            adapter=spec.adapter,
            device=spec.device,
            preloads=spec.preloads,
            options={**spec.options},
        )
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                [spec.python, str(_MAIN)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                bufsize=1 << 16,
                env={**_ENVIRONMENT, **os.environ},
                **OWN_GROUP,  # Ctrl-C is opvet's to handle
            )
        except OSError as error:
            self._log.close()
            raise UsageError(f"Cannot run {spec.python}: {error.strerror}. Check --python.") from error
        self._reaper = Reaper(self._process.pid)
        self._greeted = self._overran = False
        threading.Thread(target=self._watch, args=(self._process, self._reaper), daemon=True).start()
        assert self._process.stdin
        with contextlib.suppress(OSError):  # an early death shows when the answer is read
            wire.send(self._process.stdin, greeting)

    @property
    def description(self) -> Description | None:
        """What `describe` gave, or None. It never waits, so any thread may ask."""
        return self._description

    def describe(self) -> Description:
        """Wait for the backend to start, and say what it is. Raises UsageError if it cannot start."""
        if self._description is None:
            self._greet()
        assert self._description
        return self._description

    def ask(self, request: RunRequest | BatchRequest, seconds: float) -> Reply:
        """The reply to one request. Raises Died, Hung, or Lost if it does not start again."""
        self._greet()
        return self._exchange(request, seconds)

    def next_reply(self, seconds: float) -> Reply:
        """The next reply to a BatchRequest. Raises Died or Hung."""
        return self._exchange(None, seconds)

    def kill(self) -> None:
        """End the process and whatever it started."""
        process, reaper = self._process, self._reaper
        if process is not None and reaper is not None:
            reaper.end_all()
            process.kill()

    def stop(self) -> None:
        self.kill()
        process, self._process = self._process, None
        if process is not None:
            for stream in (process.stdin, process.stdout, self._log):
                with contextlib.suppress(OSError):
                    assert stream
                    stream.close()
            process.wait()
        reaper, self._reaper = self._reaper, None
        if reaper is not None:
            reaper.close()

    def _greet(self) -> None:
        try:
            self._await_start()
        except UsageError as error:
            if self._description is None:
                raise
            raise Lost(f"{self.spec} did not start again. {error}") from error

    def _await_start(self) -> None:
        self.start()
        if self._greeted:
            return
        spec = self.spec
        try:
            reply = self._exchange(None, _START_SECONDS)
        except (Died, Hung) as error:
            raise UsageError(
                f"The process for {spec} did not start: {error}. {spec.python} must be Python 3.9 or later "
                "with NumPy and the runtime, and each --preload must import in it."
            ) from error
        if reply.status is not ReplyStatus.STARTED:
            self.stop()
            raise UsageError(_start_failure(spec, reply))
        try:
            self._description = read_description(reply.description)
        except ValueError as flaw:
            self.stop()
            raise UsageError(
                f"The adapter for {spec} describes itself wrongly: {flaw}. See docs/extending.md."
            ) from None
        self._greeted = True

    def _exchange(self, request: RunRequest | BatchRequest | None, seconds: float) -> Reply:
        process = self._process
        assert process and process.stdin and process.stdout
        self._deadline = time.monotonic() + seconds
        try:
            if request is not None:
                wire.send(process.stdin, request)
            if not self._greeted:
                wire.await_opening(process.stdout)
            return Reply.from_wire(wire.receive(process.stdout, dtypes.numpy_dtype))
        except (EOFError, OSError, ValueError):
            ending = Hung(f"no answer in {seconds:.0f} s") if self._overran else self._death()
            self.stop()
            raise ending from None
        except BaseException:
            self.stop()  # half a message may be left in the pipe
            raise
        finally:
            self._deadline = float("inf")

    def _watch(self, process: subprocess.Popen[bytes], reaper: Reaper) -> None:
        while self._process is process:
            if time.monotonic() > self._deadline:
                self._overran = True
                self.kill()
                return
            if process.poll() is not None:
                reaper.end_all()  # a child that was forked holds the pipe open
                return
            time.sleep(0.1)

    def _death(self) -> Died:
        assert self._process and self._log
        try:
            status = self._process.wait(2)
        except subprocess.TimeoutExpired:
            return Died("the process sent a garbled reply")
        try:
            ending = f"the process was ended by {signal.Signals(-status).name}"
        except ValueError:  # Windows gives a code, such as 0xc0000005 for a bad access
            ending = f"the process exited with status {hex(status) if status > 255 else status}"
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 16384, 0))
        said = self._log.read().decode(errors="replace").partition("Fatal Python error")[0].strip()
        cause = f"{ending} ({said.splitlines()[-1].strip()[:200]})" if said else ending
        return Died(cause, killed=-status in (_SIGKILL, signal.SIGTERM))


def _start_failure(spec: BackendSpec, reply: Reply) -> str:
    error = reply.reason
    if reply.status is ReplyStatus.PRELOAD_FAILED:
        return f"--preload {reply.preload} failed in {spec.python}: {error}. Fix it, or leave it out."
    if reply.status is ReplyStatus.NOT_INSTALLED:
        return (
            f"{spec} is not installed for {spec.python}: {error}. Name an interpreter that has it with "
            f"--python, or get it: {install_hint(spec)}"
        )
    return f"{spec} is not usable: {error}"
