"""Maps the weights that a case names by their place in a file of opvet's.

Each mapping is copy-on-write, so what a backend writes to a weight reaches neither the file nor opvet.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from . import wire


class _File(mmap.mmap):
    spare: mmap.mmap  # a second mapping of the same file
    taken: list[range]  # the bytes of that which are in use


def is_reachable(file: Mapping[str, Any]) -> bool:
    """False on another machine or in a container, where the path leads nowhere or to something else."""
    try:
        _open(file)
    except OSError:
        return False
    return True


def resolved(case: Mapping[str, Any]) -> dict[str, Any]:
    """The case with an array in place of each reference to one of its "files". Raises OSError."""
    files = list(map(_open, case["files"]))

    def array(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return np.ndarray(given["shape"], wire.carrier(given["dtype"]), files[given["file"]], given["offset"])

    found = {**case, "inputs": [{**entry, "values": array(entry["values"])} for entry in case["inputs"]]}
    if "state" in case:
        found["state"] = {name: array(given) for name, given in case["state"].items()}
    return found


def is_mapped(values: np.ndarray) -> bool:
    return isinstance(values.base, _File)


def lazy_copy(values: np.ndarray) -> np.ndarray | None:
    """A copy of a mapped array that takes no memory until it is written to. None if there is none."""
    file = values.base
    if not isinstance(file, _File):
        return None
    start = values.ctypes.data - np.frombuffer(file, np.uint8).ctypes.data
    own = range(start, start + values.nbytes)
    if any(own.start < other.stop and other.start < own.stop for other in file.taken):
        return None
    file.taken.append(own)
    return np.ndarray(values.shape, values.dtype, file.spare, start)


def _open(file: Mapping[str, Any]) -> _File:
    status = os.stat(file["path"])
    if [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns] != list(file["identity"]):
        raise FileNotFoundError(f"{file['path']} is not the file that holds the weights")
    # Windows opens a file that goes when it is closed only for those who agree to that.
    descriptor = os.open(file["path"], os.O_RDONLY | getattr(os, "O_TEMPORARY", 0))
    try:
        mapping = _File(descriptor, 0, access=mmap.ACCESS_COPY)
        mapping.spare, mapping.taken = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY), []
    finally:
        os.close(descriptor)
    return mapping
