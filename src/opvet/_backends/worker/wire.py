"""Carries messages between opvet and a worker, as JSON with arrays and bytes attached.

A worker has only NumPy, of any release, and must never be sent a pickle, so no library does this for us.

A worker may lack ml_dtypes, so a type that NumPy does not have is held there as a structured
dtype with one field of that name: `np.dtype([("bfloat16", "u2")])`, one byte an element for
narrower types.
"""

from __future__ import annotations

import json
import math
import struct
import zlib
from collections.abc import Callable
from functools import cache
from typing import IO, Any

import numpy as np

_LENGTH = struct.Struct("<Q")
_OPENING = b"\0opvet worker\0\n"
_MOST_TEXT = 1 << 30
_NATIVE = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)


@cache
def carrier(name: str) -> np.dtype:
    """The NumPy dtype that holds elements of this type in a worker."""
    return np.dtype(name if name in _NATIVE else [(name, "u2" if name == "bfloat16" else "u1")])


@cache
def dtype_name(dtype: np.dtype) -> str:
    """The inverse of `carrier`."""
    return dtype.names[0] if dtype.names else dtype.name


def checksum(array: np.ndarray) -> int:
    """A CRC of the elements, which can be sent in place of a weight that the worker should have."""
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def open_with(stream: IO[bytes]) -> None:
    """Mark the place where the worker's messages begin."""
    stream.write(_OPENING)


def await_opening(stream: IO[bytes]) -> None:
    """Skip what a wrapper script or a `sitecustomize` printed before the worker took the stream."""
    while not (line := stream.readline()).endswith(_OPENING):
        if not line:
            raise EOFError


def send(stream: IO[bytes], message: Any) -> None:
    """Write one message. Raises TypeError, before it writes anything, for a value that it cannot send."""
    attached: list[Any] = []

    def attach(value: Any) -> Any:
        if isinstance(value, bytes):
            attached.append(value)
            return {"$bytes": len(value)}
        if not isinstance(value, (np.ndarray, np.generic)):
            raise TypeError(f"cannot send a {type(value).__name__}")
        if value.dtype.kind in "OUS":
            texts = [
                item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in value.flat
            ]
            return {"$strings": texts, "shape": value.shape}
        native = None if value.dtype.isnative else value.dtype.newbyteorder("=")
        attached.append(np.ascontiguousarray(value, native).reshape(-1).view(np.uint8).data)
        return {"$array": dtype_name(value.dtype), "shape": value.shape}

    text = json.dumps(message, default=attach, check_circular=False).encode()
    stream.write(_LENGTH.pack(len(text)) + text)
    for data in attached:
        stream.write(data)
    stream.flush()


def receive(stream: IO[bytes], dtype_of: Callable[[str], np.dtype] = carrier) -> Any:
    """The next message. Raises EOFError if the other side has gone, ValueError if it is garbled."""

    def read(size: int) -> bytes:
        if type(size) is not int or size < 0:  # which would read until the other side ends
            raise ValueError("garbled message")
        data = stream.read(size)
        if len(data) != size:
            raise EOFError
        return data

    def detach(entry: dict[str, Any]) -> Any:
        if "$array" in entry:
            dtype = dtype_of(entry["$array"])
            data = np.empty(math.prod(entry["shape"]) * dtype.itemsize, np.uint8)
            if data.size and stream.readinto(data.data) != data.size:  # type: ignore[attr-defined]
                raise EOFError
            return data.view(dtype).reshape(entry["shape"])
        if "$bytes" in entry:
            return read(entry["$bytes"])
        if "$strings" in entry:
            return np.array(entry["$strings"], dtype=object).reshape(entry["shape"])
        return entry

    (length,) = _LENGTH.unpack(read(_LENGTH.size))
    if length > _MOST_TEXT:
        raise ValueError("garbled message")
    try:
        return json.loads(read(length), object_hook=detach)
    except (TypeError, KeyError, SyntaxError, MemoryError, OverflowError, RecursionError) as error:
        raise ValueError("garbled message") from error
