"""What the adapters of ONNX runtimes share: narrow element types, and refusals."""

from __future__ import annotations

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator

import numpy as np

from .. import wire

_REFUSAL = re.compile(
    r"not[ _](yet |currently )?(support|implement)|n't (yet )?support|unsupported|unimplemented|no support"
    r"|only support|supports? only|\bonly\b.{0,80}\bsupported|supported (only|for)|invalid[ _]?argument",
    re.IGNORECASE,
)
_NO_MEMORY = re.compile(r"bad_alloc|(failed to|cannot) allocate|out of (\w+ )?memory", re.IGNORECASE)


@contextlib.contextmanager
def declining() -> Iterator[None]:
    """Raise NotImplementedError or MemoryError in place of a runtime's error that means the same."""
    try:
        yield
    except (NotImplementedError, MemoryError):
        raise
    except Exception as error:
        decline_if_refused(str(error))
        raise


def decline_if_refused(said: str) -> None:
    """Raise NotImplementedError or MemoryError if that is what a runtime's words mean."""
    if _NO_MEMORY.search(said):
        raise MemoryError(said)
    if _REFUSAL.search(said):
        raise NotImplementedError(said)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the known word nearest to a misspelt one, or the empty string."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower, 1)
    return f" Did you mean {by_lower[nearest[0]]}?" if nearest else ""


def bits_of(dtype: str) -> int:
    """The size of one element as ONNX stores it."""
    narrow = re.fullmatch(r"u?int([24])|float(4)_\w+", dtype)
    return int(narrow[1] or narrow[2]) if narrow else 8 * wire.carrier(dtype).itemsize


def to_bytes(array: np.ndarray) -> np.ndarray:
    """The elements as ONNX stores them: types of under a byte are packed, low bits first."""
    data, bits = np.ascontiguousarray(array).reshape(-1).view(np.uint8), bits_of(wire.dtype_name(array.dtype))
    if bits >= 8:
        return data
    return np.packbits(np.unpackbits(data[:, None], axis=1, count=bits, bitorder="little"), bitorder="little")


def from_bytes(data: np.ndarray, dtype: str, shape: Iterable[int]) -> np.ndarray:
    """The inverse of `to_bytes`. The result is a copy."""
    shape, bits = tuple(shape), bits_of(dtype)
    if bits < 8:
        digits = np.unpackbits(data, count=int(np.prod(shape)) * bits, bitorder="little")
        data = np.packbits(digits.reshape(-1, bits), axis=1, bitorder="little")
    return data.reshape(-1).view(wire.carrier(dtype)).reshape(shape).copy()
