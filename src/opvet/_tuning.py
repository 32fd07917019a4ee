"""Settings that save CPU time, and that only a process which is opvet's alone may make."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import os
from importlib import import_module

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # at the default of 700, a tenth of a sweep goes to walking PyTorch
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # Collecting PyTorch's objects on the way out would cost a second of the budget.
    atexit.register(gc.freeze)
    # The reference and the backend take turns, so the idle one's threads should sleep, not spin.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")
    # The reference meets every deprecation that PyTorch has, and C++ would print each to the terminal.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    _keep_freed_blocks()
    _import_numpy_with_fewer_threads()


def _keep_freed_blocks() -> None:
    """The reference frees and takes large arrays in turn, and glibc would have each faulted in afresh."""
    with contextlib.suppress(OSError, TypeError, AttributeError):
        libc = ctypes.CDLL(None)
        if hasattr(libc, "gnu_get_libc_version"):
            libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
            libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def _import_numpy_with_fewer_threads() -> None:
    """OpenBLAS's threads spin while they wait for each other, and two on one core gain nothing.

    It reads the variable when it is loaded. The backend must not inherit it.
    """
    if os.environ.keys().isdisjoint(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")):
        os.environ["OPENBLAS_NUM_THREADS"] = str(max((os.cpu_count() or 1) // 2, 1))
        try:
            import_module("numpy")
        finally:
            del os.environ["OPENBLAS_NUM_THREADS"]
