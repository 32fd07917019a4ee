"""The options that mean the same for every command."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from .._backends import BackendSpec
from .._errors import UsageError
from .._report.writable import Output

_MOST_JOBS = 256


@dataclass(frozen=True)
class Settings:
    """The options that mean the same for every command."""

    backend: BackendSpec
    strict: bool = False
    out: Path | None = None
    seconds: float | None = None  # for the whole command, counted from `started`
    seed: int = 0
    jobs: int = 1
    started: float = field(default_factory=time.monotonic)
    on_progress: Callable[[str, int, int | None], None] | None = None  # stage, done, total
    known: Path | None = None  # the file of known failures
    write_known: Path | None = None  # the file to add the new findings to; its entries are known too
    reads: Iterable[Path] = ()  # the command's own inputs, which nothing may replace
    writes: tuple[Output, ...] = ()  # its own outputs
    log: Path | None = None  # the file that the process's output is captured in
    on_notice: Callable[[str], None] | None = None  # gets a line for the user, while the run goes on

    def __post_init__(self) -> None:
        if self.seconds is not None and not 0 < self.seconds < math.inf:
            raise UsageError(f"--time {self.seconds:g} is no budget. Give a number of seconds above 0.")
        if not 1 <= self.jobs <= _MOST_JOBS:
            raise UsageError(f"--jobs {self.jobs} is out of range. Give a number from 1 to {_MOST_JOBS}.")
        if self.seed < 0:
            raise UsageError(f"--seed {self.seed} is negative. Give a whole number from 0.")

    @property
    def deadline(self) -> float:
        """When checking must end, so that writing the folder and exiting still fit in the budget."""
        if self.seconds is None:
            return math.inf
        return self.started + self.seconds - min(1 + self.seconds / 50, self.seconds / 4, 5)
