"""Dataclasses as JSON, by their annotations. Reading checks every value, and builds only what they name."""

from __future__ import annotations

import base64
import enum
import math
import types
import zlib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import numpy as np

from .._program import Program, dtypes, store
from .._program.store import all_typed, typed
from .._program.trigger import Trigger
from .._report.harmless import require_harmless

T = TypeVar("T")


def encoded(value: Any, hint: Any = None) -> Any:
    """`hint` is the annotation that `decoded` will be given, if it is not the value's class."""
    if value is None:
        return None
    hint = hint or type(value)
    kind, items = _parts(hint)
    if kind is Program:
        return store.to_text(value)
    if kind is Trigger:
        return value.to_json()
    if kind is np.ndarray:
        return _packed(np.asarray(value))
    if hints := _hints(kind):
        return {name: encoded(getattr(value, name), own) for name, own in hints.items()}
    if issubclass(kind, enum.Enum):
        return value.value
    if issubclass(kind, Mapping):
        return {key: encoded(item, items[1]) for key, item in value.items()}
    return [encoded(item, items[0]) for item in value] if items else kind(value)


def decoded(entry: Any, hint: type[T]) -> T:
    """Call it inside `store.reading`."""
    found: T = _decoded(entry, hint)
    return found


def _decoded(entry: Any, hint: Any) -> Any:
    if entry is None and types.NoneType in get_args(hint):
        return None
    kind, items = _parts(hint)
    if kind is Program:
        program = store.from_text(entry)
        require_harmless(program)
        return program
    if kind is Trigger:
        return Trigger.from_json(entry)
    if kind is np.ndarray:
        return _unpacked(*entry)
    if known := _hints(kind).items():
        return kind(**{name: _decoded(entry[name], own) for name, own in known if name in typed(entry, dict)})
    if issubclass(kind, enum.Enum):
        return kind(entry)
    if issubclass(kind, Mapping):
        return {key: _decoded(item, items[1]) for key, item in typed(entry, dict).items()}
    return tuple(_decoded(item, items[0]) for item in typed(entry, list)) if items else typed(entry, kind)


@cache
def _parts(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """The class that an annotation names besides None, and the annotations of its items."""
    if types.NoneType in get_args(hint):
        (hint,) = set(get_args(hint)) - {types.NoneType}
    return get_origin(hint) or hint, get_args(hint)


@cache
def _hints(kind: Any) -> dict[str, Any]:
    """Those of a dataclass's fields; none for another class."""
    if not is_dataclass(kind):
        return {}
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in fields(kind)}


def _packed(array: np.ndarray) -> list[Any]:
    plain = store.portable(np.asarray(array, order="C"))
    data = base64.b64encode(zlib.compress(plain.tobytes(), 1)).decode()
    return [dtypes.name_of(array.dtype), plain.dtype.str, list(array.shape), data]


def _unpacked(name: str, stored: str, extents: list[int], data: str) -> np.ndarray:
    shape, plain = all_typed(extents, int), np.dtype(typed(stored, str))
    size = min(max(math.prod(shape) * plain.itemsize, 1), store.MOST_ARRAY_BYTES)
    unpacked = zlib.decompressobj().decompress(base64.b64decode(data), size)
    values = np.frombuffer(bytearray(unpacked), plain).reshape(shape)
    return values.astype(object) if name == "string" else values.view(dtypes.numpy_dtype(name))
