"""Interrupts work in the main thread that never looks at the clock, such as a model's own code."""

from __future__ import annotations

import _thread
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

_SOONEST = 0.25  # seconds, so that the caller is inside the block when it rings


@contextlib.contextmanager
def alarm(moment: float, number: int, before: Callable[[], None]) -> Iterator[None]:
    """At this moment of `time.monotonic`, call `before` and send the main thread a signal that it handles."""

    def ring() -> None:
        before()
        if hasattr(signal, "pthread_kill"):  # which also ends a sleep or a read; Windows lacks it
            signal.pthread_kill(threading.main_thread().ident or 0, number)
        else:
            _thread.interrupt_main(signal.Signals(number))

    timer = threading.Timer(min(max(moment - time.monotonic(), _SOONEST), threading.TIMEOUT_MAX), ring)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
