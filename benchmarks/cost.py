"""What a command costs, with every process that it starts."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_BETWEEN_LOOKS = 0.1  # seconds
_BETWEEN_LISTINGS = 2.0  # seconds at most; a young command is listed more often
_LAST_WORDS = 5.0  # seconds that a command's processes may outlive it


@dataclass(frozen=True)
class Cost:
    cpu: float = 0.0  # seconds, user and system
    wall: float = 0.0
    peak: int = 0  # bytes resident in all its processes at one moment; a shared page counts in each
    status: int = 0
    output: str = ""  # standard output and error

    def __add__(self, then: Cost) -> Cost:
        """One command after the other."""
        spent = self.cpu + then.cpu, self.wall + then.wall, max(self.peak, then.peak)
        return Cost(*spent, then.status, self.output + then.output)

    def __str__(self) -> str:
        return f"{self.cpu:.1f} CPU s, {self.peak / 1e9:.2f} GB"


def measure(
    command: Sequence[str | Path],
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    on_look: Callable[[float, int], bool | None] | None = None,
) -> Cost:
    """Run it, one at a time. `on_look` gets the seconds gone and the bytes resident; True kills the command.

    `env` is laid over this process's environment.
    """
    # Orphans come to this process, or the CPU time of a worker that nobody waited for would be lost.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    variables = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", **(env or {})}
    older = set(descendants())

    def family() -> list[psutil.Process]:
        return [each for each in descendants() if each not in older]

    cpu, started, peak = _cpu_of_the_dead(), time.monotonic(), 0
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, cwd=cwd, env=variables, stdout=log, stderr=log)
        members: list[psutil.Process] = []
        listed = 0.0
        while process.poll() is None:
            # Listing reads all of /proc, and on a busy machine would cost as much as the command.
            now = time.monotonic()
            if now - listed > min((now - started) / 20, _BETWEEN_LISTINGS):
                members, listed = family(), now
            resident = sum(map(_resident, members))
            peak = max(peak, resident)
            if on_look and on_look(time.monotonic() - started, resident):
                _kill(family())
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_BETWEEN_LOOKS)
        wall = time.monotonic() - started
        _, left = psutil.wait_procs(family(), _LAST_WORDS)
        _kill(left)
        psutil.wait_procs(left, _LAST_WORDS)
        log.seek(0)
        return Cost(_cpu_of_the_dead() - cpu, wall, peak, process.returncode, log.read())


def descendants(parent: str = "self") -> Iterator[psutil.Process]:
    """psutil's own way reads every process of the machine, and would take a twentieth of a core."""
    with contextlib.suppress(OSError):
        for task in os.listdir(f"/proc/{parent}/task"):
            with contextlib.suppress(OSError):
                for child in Path(f"/proc/{parent}/task/{task}/children").read_text().split():
                    with contextlib.suppress(psutil.Error):
                        yield psutil.Process(int(child))
                    yield from descendants(child)


def cpu_so_far() -> float:
    """The CPU seconds of all processes that this one has started, living or dead."""
    total = _cpu_of_the_dead()
    for process in descendants():
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])  # its own, and those of the children that it has waited for
    return total


def _cpu_of_the_dead() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _resident(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0


def _kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
