"""The arrays of a stored Program: in an `.npz` file, or inside its JSON text."""

from __future__ import annotations

import base64
import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from .. import dtypes
from .documents import all_typed, require

MOST_ARRAY_BYTES = 1 << 33  # in one file, unpacked


def write_arrays(file: Path | IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    """An `.npz` file. Weights would take seconds to compress and hardly shrink, so a sample decides."""
    with zipfile.ZipFile(file, "w", compresslevel=1) as archive:
        for key, values in arrays.items():
            sample = values.flat[: 1 << 12].tobytes()
            shrinks = len(zlib.compress(sample, 1)) < len(sample) / 2
            archive.compression = zipfile.ZIP_DEFLATED if shrinks else zipfile.ZIP_STORED
            with archive.open(f"{key}.npy", "w", force_zip64=values.nbytes > 1 << 30) as stream:
                np.lib.format.write_array(stream, values, allow_pickle=False)


def portable(values: np.ndarray) -> np.ndarray:
    """`values` in a type that NumPy stores by itself: text as Unicode, ml_dtypes' types as their bits."""
    if values.dtype.kind in "OS":
        texts = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in values.flat]
        return np.array(texts, dtype=str).reshape(values.shape)
    return values if _is_numpy(values.dtype) else values.view(f"u{values.dtype.itemsize}")


def _is_numpy(dtype: np.dtype) -> bool:
    return dtype.type.__module__ == "numpy"


def _restored(values: np.ndarray, dtype: str) -> np.ndarray:
    """The inverse of `portable`."""
    return values.astype(object) if dtype == "string" else values.view(dtypes.numpy_dtype(dtype))


def inlined(arrays: Mapping[str, np.ndarray]) -> dict[str, list[str]]:
    """Arrays in a form that JSON can hold."""
    return {
        key: [array.dtype.str, base64.b64encode(array.tobytes()).decode()] for key, array in arrays.items()
    }


class ArraySource(Protocol):
    """Where a stored Program's arrays are read from."""

    def take(self, key: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """Each array is handed out once, so that a small file cannot claim much memory."""


def _require_declared(fits: bool, found: np.dtype, key: str, shape: tuple[int, ...], dtype: str) -> None:
    wanted = portable(np.empty(0, dtypes.numpy_dtype(dtype))).dtype
    alike = found.kind == "U" if dtype == "string" else found == wanted
    require(alike and fits, f"the array {key} is not the {dtype}{list(shape)} that is declared")


class Archived:
    """The arrays in an `.npz` file that `write_arrays` wrote."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        require(sum(item.file_size for item in archive.infolist()) <= MOST_ARRAY_BYTES, "it is too large")
        self._archive = archive
        self._unread = {item.filename: item for item in archive.infolist()}

    def take(self, key: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        item = self._unread.pop(f"{key}.npy")
        with self._archive.open(item) as stream:
            require(np.lib.format.read_magic(stream) == (1, 0), f"the array {key} has an unknown header")
            found_shape, column_major, found = np.lib.format.read_array_header_1_0(stream)
            size = math.prod(shape) * found.itemsize
            fits = found_shape == shape and not column_major and math.prod(shape) <= size <= item.file_size
            _require_declared(fits, found, key, shape, dtype)
            return _restored(np.frombuffer(bytearray(stream.read(size)), found).reshape(shape), dtype)


class Inline:
    """The arrays that `inlined` has put into a JSON text."""

    def __init__(self, packed: Mapping[str, Any]) -> None:
        self._unread = dict(packed)

    def take(self, key: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        stored, data = all_typed(self._unread.pop(key), str)
        values = np.frombuffer(bytearray(base64.b64decode(data)), stored)
        _require_declared(values.size == math.prod(shape), values.dtype, key, shape, dtype)
        return _restored(values.reshape(shape), dtype)
