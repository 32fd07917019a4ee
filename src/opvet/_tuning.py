"""Settings of the whole process, for speed and for a quiet terminal.

`benchmarks/tuning.py` measures those that are for speed. Each should save a tenth of some command's time.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import os
import platform
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_CPP_LOG_LEVEL = "TORCH_CPP_LOG_LEVEL"
_CALLERS = r"torch\._(ops|prims_common)|opvet\._dialects"  # to which the reference's warnings are attributed
_WARNING, _ERROR = 1, 2
_SECONDS_BETWEEN_TRIMS = 10
_RARE_COLLECTIONS = (10_000, 5, 10)  # see `gc.set_threshold`

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_trimmed = time.monotonic()


def tune_process() -> None:
    """Call it at the start of a process that only opvet uses. Nothing is undone afterwards."""
    # Collecting PyTorch's objects on the way out would cost a second of the budget. But Triton prints
    # a page about leaks if its own are not collected.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    # The reference and the backend take turns, so the idle one's threads should sleep, not spin.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")
    # The reference meets every deprecation that PyTorch has, and C++ would print each to the terminal.
    os.environ.setdefault(_CPP_LOG_LEVEL, "ERROR")
    warnings.filterwarnings("ignore", module=_CALLERS)
    _keep_freed_blocks()
    _import_numpy_with_fewer_threads()


def own_process(main: Callable[[], None]) -> list[str]:
    """The command that runs a function of opvet's in a new, tuned process.

    Not multiprocessing: it would import the user's script again, or fork a process that has threads.
    """
    steps = (
        f"from {each.__module__} import {each.__name__} as step; step()" for each in (tune_process, main)
    )
    code = "; ".join(["import sys; sys.path[:] = sys.argv[1:]", *steps])
    return [sys.executable, "-c", code, *map(os.path.abspath, sys.path)]


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """For a sweep. By default, each batch of cases would be walked several times, and PyTorch often."""
    before = gc.get_threshold()
    gc.set_threshold(*_RARE_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextlib.contextmanager
def without_cpp_warnings() -> Iterator[None]:
    """Hide the reference's warnings during a run in a user's process, and then restore its settings."""
    warnings.filterwarnings("ignore", module=_CALLERS)
    added = warnings.filters[0]
    try:
        with _without_cpp_log():
            yield
    finally:  # `catch_warnings` would also drop the filters of what is imported meanwhile
        warnings.filters[:] = [each for each in warnings.filters if each is not added]  # type: ignore[index]


@contextlib.contextmanager
def _without_cpp_log() -> Iterator[None]:
    if _CPP_LOG_LEVEL in os.environ:
        yield
        return
    os.environ[_CPP_LOG_LEVEL] = "ERROR"  # PyTorch reads it once, if it is imported meanwhile
    before = _swap_cpp_log_level(_ERROR)
    try:
        yield
    finally:
        os.environ.pop(_CPP_LOG_LEVEL, None)
        _swap_cpp_log_level(before)


def _swap_cpp_log_level(level: int) -> int:
    """Set the level of the C++ log, and give the old one. PyTorch has no function for this."""
    with contextlib.suppress(KeyError, OSError, ValueError):
        flag = ctypes.c_int.in_dll(ctypes.CDLL(sys.modules["torch._C"].__file__), "FLAGS_caffe2_log_level")
        flag.value, before = level, flag.value
        return before
    return _WARNING


def _keep_freed_blocks() -> None:
    """Have glibc reuse large blocks. The reference frees many, and new pages are slow to get."""
    if _glibc:
        _glibc.mallopt(_M_MMAP_MAX, 0)  # a threshold can be 32 MB at most, which a layer's weights pass
        _glibc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def trim_heap() -> None:
    """Give free memory back to the system."""
    global _trimmed
    _trimmed = time.monotonic()
    if _glibc:
        _glibc.malloc_trim(0)


def trim_heap_if_due() -> None:
    """Do that now and then. Without this, a long sweep keeps growing."""
    if time.monotonic() - _trimmed > _SECONDS_BETWEEN_TRIMS:
        trim_heap()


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
