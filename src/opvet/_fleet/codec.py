"""Dataclasses as JSON, by their annotations. Reading checks each value, and builds only the named types."""

from __future__ import annotations

import base64
import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import cattrs
import numpy as np

from .._program import Program, dtypes, store
from .._program.store import all_typed, typed
from .._program.trigger import Trigger
from .._report.harmless import require_harmless

T = TypeVar("T")
_CONVERTER = cattrs.Converter(detailed_validation=False)


def encoded(value: object) -> Any:
    """A dataclass as what `json.dumps` takes. The keys are the names of its fields."""
    return _CONVERTER.unstructure(value)


def decoded(entry: Any, kind: type[T]) -> T:
    """The inverse of `encoded`. A field that is missing gets its default. Call it inside `store.reading`."""
    return _CONVERTER.structure(entry, kind)


def _program_from(text: str) -> Program:
    program = store.from_text(text)
    require_harmless(program)
    return program


def _packed(array: np.ndarray) -> list[Any]:
    array = np.asarray(array, order="C")
    plain = store.portable(array)
    data = base64.b64encode(zlib.compress(plain.tobytes(), 1)).decode()
    return [dtypes.name_of(array.dtype), plain.dtype.str, list(array.shape), data]


def _unpacked(entry: list[Any]) -> np.ndarray:
    name, stored, extents, data = entry
    shape, plain = all_typed(extents, int), np.dtype(typed(stored, str))
    size = min(max(math.prod(shape) * plain.itemsize, 1), store.MOST_ARRAY_BYTES)
    unpacked = zlib.decompressobj().decompress(base64.b64decode(data), size)
    values = np.frombuffer(bytearray(unpacked), plain).reshape(shape)
    return values.astype(object) if name == "string" else values.view(dtypes.numpy_dtype(name))


def _register(kind: type, write: Callable[[Any], Any], read: Callable[[Any], Any]) -> None:
    _CONVERTER.register_unstructure_hook(kind, write)
    _CONVERTER.register_structure_hook(kind, lambda entry, _: read(entry))


_register(Program, store.to_text, _program_from)
_register(Trigger, Trigger.to_json, Trigger.from_json)
_register(np.ndarray, _packed, _unpacked)
for _kind in (bool, int, float):  # NumPy's scalars are written as Python's, and "1" is not read as 1
    _register(_kind, _kind, partial(typed, kind=_kind))
_CONVERTER.register_structure_hook(str, lambda entry, kind: kind(typed(entry, str)))  # also enums of strings
