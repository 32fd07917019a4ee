"""Keeps the rewriting of a sweep's report to a small share of its time."""

from __future__ import annotations

import time
from collections.abc import Callable

_SHARE = 0.03
_FREE_SECONDS = 1.0  # so that the first findings reach the disk at once


class Paced:
    """Calls `write` when it is called itself or, if writing has had its share, in a later `catch_up`."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._write, self._started = write, time.monotonic()
        self._spent, self._is_behind = 0.0, False

    def __call__(self) -> None:
        self._is_behind = True
        self.catch_up()

    def catch_up(self) -> None:
        now = time.monotonic()
        if self._is_behind and self._spent <= _FREE_SECONDS + _SHARE * (now - self._started):
            self._is_behind = False
            self._write()
            self._spent += time.monotonic() - now
