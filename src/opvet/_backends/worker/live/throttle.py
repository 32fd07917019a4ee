"""Pauses the watcher when just looking up every call would slow a program of tiny calls too much."""

from __future__ import annotations

import ctypes
import sys
import threading
import time

from . import tap

_OVERHEAD = 3  # a look-up, with the way into Python and back, takes about so many times its own time
_SHARE = 0.3  # of the program's own time, which looking may add
_SAVINGS = 0.05  # seconds of looking that can be earned ahead
_FREE_CALLS = 40_000  # so that a short program is seen whole
_PAUSE_SECONDS = 0.05
_CALLS_A_LAP = 256


class Throttle:
    """Compares the time spent on look-ups with the program's own, and sets `paused` if it is too much."""

    def __init__(self) -> None:
        self.paused = False
        self.paused_seconds = 0.0
        self._credit = self._looked = 0.0
        self._free = _FREE_CALLS
        self._lap_began = time.perf_counter()
        self._left = _CALLS_A_LAP
        self._home = threading.get_ident()
        self._alarm: threading.Thread | None = None
        self._over = threading.Event()

    def count(self, seconds: float) -> None:
        """Call it with the time that each look-up took."""
        self._looked += seconds
        self._left -= 1
        if self._left <= 0:
            self._lap()

    def extend(self) -> None:
        """Allow some more calls without a pause, because the program has started to do something new."""
        self._free = max(self._free, _FREE_CALLS // 40)

    def end_allowance(self) -> None:
        """Stop allowing the free calls that a program gets at its start."""
        self._free = min(self._free, 0)

    def pause(self) -> None:
        """Leave the dispatcher. Only the main thread can be brought back, so any other thread stays in it."""
        if threading.get_ident() == self._home == threading.main_thread().ident and not _has_compiled():
            tap.leave()

    def stop(self) -> None:
        self._over.set()
        if self._alarm:
            self._alarm.join()

    def _lap(self) -> None:
        now, spent = time.perf_counter(), _OVERHEAD * self._looked
        earned = _SHARE * max(now - self._lap_began - spent, 0)
        self._free -= _CALLS_A_LAP
        self._credit = min(self._credit + earned - spent, _SAVINGS) if self._free < 0 else 0
        self._lap_began, self._left, self._looked = now, _CALLS_A_LAP, 0
        if self._credit < 0:
            self.paused = True
            if self._alarm is None:
                self._alarm = threading.Thread(target=self._wake, name="opvet watch", daemon=True)
                self._alarm.start()

    def _wake(self) -> None:
        while not self._over.wait(_PAUSE_SECONDS):
            if self.paused:
                pause = time.perf_counter() - self._lap_began
                self.paused_seconds += pause
                self._credit += _SHARE * pause
                self._lap_began += pause
                self.paused = self._credit < -_SAVINGS
            # Asked again and again: the end of an `inference_mode` block undoes what was done inside it.
            if not self.paused and self._home == threading.main_thread().ident:
                ctypes.pythonapi.Py_AddPendingCall(_RESUME, None)


def _has_compiled() -> bool:
    """Compiled code is valid for one set of dispatch keys, and would be compiled again for another."""
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def _resume(_: object) -> int:
    """Python runs it in the main thread, between two instructions."""
    if tap.handler is not None and not tap.is_tracing():
        tap.enter()
    return 0


tap.hide_from_dynamo(_resume)
_RESUME = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_resume)
