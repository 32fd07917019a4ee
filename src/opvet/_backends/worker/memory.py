"""The worker's allocator. Its poison keeps a result that is never written from being right by luck."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Sequence

import numpy as np

POISON = 0xFF  # NaN in every float type, and -1 in every signed integer
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_PERTURB = -1, -4, -6
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_mallopt = _glibc and _glibc.mallopt


def keep_freed_blocks() -> None:
    """An ONNX runtime copies a case's weights several times, and fresh pages cost more than the copying."""
    if _mallopt:
        _mallopt(_M_MMAP_MAX, 0)
        _mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


def trim() -> None:
    """Give free memory back to the system."""
    if _glibc:
        _glibc.malloc_trim(0)


def poison(byte: int, sizes: Sequence[int]) -> None:
    """Have the next allocations hold `byte`. `sizes` are those of the results to come, in bytes."""
    if _mallopt:
        # glibc fills each new block with the complement of the low byte; 0 would turn that off.
        _mallopt(_M_PERTURB, 0x100 | (byte ^ 0xFF))
    else:
        blocks = [np.full(size, byte, np.uint8) for size in sizes for _ in range(2)]
        del blocks


def stop_poisoning() -> None:
    """Undo `poison`."""
    if _mallopt:
        _mallopt(_M_PERTURB, 0)
