"""Weights that are mapped from disk, so that opvet, its forks and a local worker share one copy of them.

No process can write to a file through its mapping: that is either read-only or copy-on-write.
"""

from __future__ import annotations

import itertools
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np

from .._errors import UsageError

LEAST_BYTES = 1 << 16  # of an array that is worth mapping
ALIGNMENT = 4096
_ON_DISK = "/var/tmp"  # unlike /tmp, which many systems keep in memory

_files: weakref.WeakValueDictionary[int, MappedFile] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class MappedFile(mmap.mmap):
    """The whole of a file in memory. It lasts as long as any array that lies in it."""

    number: int
    address: int
    scratch: IO[bytes] | None  # the file, if opvet wrote it. Closing that removes it

    def array(self, offset: int, like: np.ndarray) -> np.ndarray:
        """The array of this shape and dtype that begins at `offset`."""
        return np.ndarray(like.shape, like.dtype, self, offset)

    @property
    def reference(self) -> dict[str, Any]:
        """Where a worker finds a file that opvet wrote, and how it knows that it has the right one."""
        assert self.scratch
        name, status = self.scratch.name, os.fstat(self.scratch.fileno())
        return {
            "path": f"/proc/{os.getpid()}/fd/{name}" if isinstance(name, int) else name,
            "identity": [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns],
        }


def of_file(path: Path) -> np.ndarray:
    """The bytes of a user's file, read-only. Raises OSError."""
    with path.open("rb") as file:
        return np.frombuffer(_map(file, None), np.uint8)


def copied_to_disk(arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Copies of these arrays in one temporary file. Raises UsageError if there is no room for it."""
    try:
        file = scratch_file("weights")
        places = [(append(file, array), array) for array in arrays]
        mapping = _map(file, file)
    except OSError as error:
        raise UsageError(
            f"A large model's weights are kept on disk while it is checked, and {_folder()} cannot take "
            f"them: {error.strerror}. Make room for as much as the weights take, or set TMPDIR to another "
            "folder."
        ) from None
    return [mapping.array(offset, array) for offset, array in places]


def scratch_file(purpose: str) -> IO[bytes]:
    """A temporary file on disk, which goes when it is closed. Raises OSError."""
    # On Linux the file has no name, and so it goes even if the process is killed.
    create: Any = tempfile.TemporaryFile if sys.platform == "linux" else tempfile.NamedTemporaryFile
    file: IO[bytes] = create(prefix=f"opvet-{purpose}-", dir=_folder())
    return file


def append(file: IO[bytes], array: np.ndarray) -> int:
    """Write an array at the next aligned offset, and give that. Raises OSError.

    Through a mapping, a full disk would be a signal and not an error.
    """
    offset = file.seek(-file.tell() % ALIGNMENT, os.SEEK_CUR)
    file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    file.flush()
    return offset


def _folder() -> str:
    return _ON_DISK if "TMPDIR" not in os.environ and os.access(_ON_DISK, os.W_OK) else tempfile.gettempdir()


def _map(file: IO[bytes], scratch: IO[bytes] | None) -> MappedFile:
    mapping = MappedFile(file.fileno(), 0, access=mmap.ACCESS_COPY if scratch else mmap.ACCESS_READ)
    mapping.number, mapping.scratch = next(_numbers), scratch
    mapping.address = np.frombuffer(mapping, np.uint8).ctypes.data
    _files[mapping.number] = mapping
    if scratch:
        weakref.finalize(mapping, scratch.close)
    return mapping


def files() -> list[MappedFile]:
    """All that are in use."""
    return list(_files.values())


def place_of(array: np.ndarray) -> tuple[MappedFile, int] | None:
    """The file that an array lies in, and the offset of its first element. None if it lies elsewhere."""
    if array.nbytes >= LEAST_BYTES:
        address = array.ctypes.data
        for mapping in files():
            if 0 <= address - mapping.address < len(mapping):
                return mapping, address - mapping.address
    return None


def found_again(
    number: int, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    """The array at a `place_of`, in the process that mapped the file or in a later fork of that."""
    return np.ndarray(shape, dtype, _files[number], offset, strides)


def page_out(mappings: Iterable[mmap.mmap] | None = None) -> None:
    """Give up the pages that this process has read. It gets them back from the disk cache, or the disk."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapping in files() if mappings is None else mappings:
            mapping.madvise(mmap.MADV_DONTNEED)
