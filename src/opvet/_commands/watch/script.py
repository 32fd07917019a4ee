"""Watching a script, in a process of its own that has the terminal."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..._backends.worker import live
from ..._errors import UsageError
from ..._report.log import CapturedOutput
from ..._report.record import Report
from ..._session.session import Settings
from .judging import judge_program
from .plan import discard, for_rank, plan_for

_MAIN = Path(live.__file__).with_name("__main__.py")
_SCRIPT_SHARE = 0.7  # of `--time`; the rest is for judging and shrinking
_TO_SAVE = 30.0  # seconds that a script gets after Ctrl-C
_TO_END = 3.0  # after SIGTERM


def watch_script(
    command: Sequence[str],
    environment: Mapping[str, str],
    every: int | None,
    settings: Settings,
    on_fault: Callable[[str], None],
    terminal: CapturedOutput,
) -> Report:
    """Run `command`, which is a script and its arguments, and judge its calls.

    `on_fault` is told of faults while it still runs. Its output goes where opvet's went before the capture.
    """
    settings.backend.require_local("watch", "Run it on that machine, or use `opvet verify` on the model.")
    command, settings = [_script_file(command[0], settings.backend.python), *command[1:]], for_rank(settings)
    script = _Script(command, environment, plan_for(settings, every), settings, terminal)
    try:
        return judge_program(script, settings, on_fault)
    except Exception:
        discard(script.spool)
        script.wait()  # an error of ours is no reason to end someone's training
        raise
    finally:
        script.end()
        discard(script.spool)


def _script_file(name: str, python: str) -> str:
    """The script, which may be a command that is written in Python, such as `torchrun`."""
    if Path(name).is_file():
        return name
    if path := shutil.which(name, path=os.path.dirname(python)) or shutil.which(name):
        with open(path, "rb") as file:
            if (start := file.read(512)).startswith(b"#!") and b"python" in start:
                return path
    raise UsageError(f"{name}: no such file. Name a Python script, with opvet's options before it.")


class _Script:
    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        plan: Mapping[str, Any],
        settings: Settings,
        terminal: CapturedOutput,
    ) -> None:
        self.spool: str = plan["spool"]
        self._command = [settings.backend.python, str(_MAIN), json.dumps(plan), *command]
        self._environment, self._deadline = environment, settings.deadline
        self._terminal = terminal
        self._process: subprocess.Popen[bytes] | None = None
        self._ended_by_us = self._interrupted = False

    def start(self) -> None:
        self._process = subprocess.Popen(
            self._command, env=self._environment, stdout=self._terminal.stdout, stderr=self._terminal.stderr
        )
        if self._deadline < math.inf:
            self._end_in(_SCRIPT_SHARE * (self._deadline - time.monotonic()))

    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        """The first Ctrl-C is the script's, which gets it from the terminal too. Judging goes on."""

        def on_interrupt(*_: object) -> None:
            self._interrupted = True
            signal.signal(signal.SIGINT, ours)
            self._end_in(_TO_SAVE)

        ours = signal.getsignal(signal.SIGINT)
        if callable(ours):
            signal.signal(signal.SIGINT, on_interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, ours)

    def failure(self) -> str:
        assert self._process
        status = self._process.returncode
        if self._interrupted:
            return "The script was interrupted."
        if not status or self._ended_by_us:
            return ""
        with contextlib.suppress(ValueError):
            return f"The script was ended by {signal.Signals(-status).name}."
        return f"The script exited with status {status}."

    def remark(self) -> str:
        return (
            "The script was stopped, to keep within --time."
            if self._ended_by_us and not self._interrupted
            else ""
        )

    def wait(self) -> None:
        if self._process:
            self._process.wait()

    def end(self) -> None:
        if self._process and self.is_running():
            self._ended_by_us = True
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_TO_END)
            self._process.kill()
            self._process.wait()

    def _end_in(self, seconds: float) -> None:
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self.end)
        timer.daemon = True
        timer.start()
