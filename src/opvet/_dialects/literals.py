"""Arrays as a repro's source text: uniform ones by a factory, small ones inline, the rest in a file."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np

from .._program import dtypes, store

DATA_FILE = "data.npz"
_FACTORIES = dict.fromkeys(("0", "0.0", "False"), "zeros") | dict.fromkeys(("1", "1.0", "True"), "ones")
_INLINE_ELEMENTS = 64
_INLINE_CHARACTERS = 320


class Attachments:
    """The files beside a script."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._files: dict[str, bytes] = {}

    def file(self, name: str, contents: bytes) -> str:
        """Add a file, and give an expression for its path."""
        self._files[name] = contents
        return f'os.path.join(HERE, "{name}")'

    def array(self, name: str, values: np.ndarray) -> str:
        """Add an array, and give an expression that loads it. `name` must be an identifier."""
        key = name if name not in self.arrays else f"{name}_{len(self.arrays)}"
        self.arrays[key] = store.portable(values)
        return f'data["{key}"]'

    def contents(self) -> dict[str, bytes]:
        """All the files, by name."""
        if not self.arrays:
            return self._files
        packed = io.BytesIO()
        store.write_arrays(packed, self.arrays)
        return {**self._files, DATA_FILE: packed.getvalue()}


def readable_dtype(name: str) -> str:
    """A type that NumPy has without ml_dtypes, and that holds the values of this one exactly."""
    if dtypes.numpy_dtype(name).type.__module__ == "numpy":
        return name
    return "float32" if dtypes.is_float(name) else "int8"


def readable(values: np.ndarray) -> np.ndarray:
    """The same values in their `readable_dtype`."""
    return dtypes.convert(values, readable_dtype(dtypes.name_of(values.dtype)))


def numpy_source(name: str, values: np.ndarray, attachments: Attachments) -> str:
    """An expression for an array of a type that NumPy has."""
    dtype = dtypes.name_of(values.dtype)
    kind = {"bool": "bool", "string": "object"}.get(dtype, f"np.{dtype}")
    if factory := factory_call(values, kind):
        return f"np.{factory}"
    if inline := nested(values):
        return f"np.array({inline}, {kind})"
    return attachments.array(name, values) + (".astype(object)" if dtype == "string" else "")


def factory_call(values: np.ndarray, keywords: str) -> str | None:
    """A call of `zeros`, `ones` or `full` that gives the array, unless a literal would be as short."""
    if values.size == 0:
        return f"zeros({values.shape}, {keywords})"
    if values.dtype.kind in "OUS" or values.ndim == 0:
        return None
    rows = np.ascontiguousarray(values).reshape(-1, 1).view(np.uint8)
    if not (rows == rows[0]).all():
        return None
    if (fill := _literal(values.reshape(-1)[0])) in _FACTORIES:
        return f"{_FACTORIES[fill]}({values.shape}, {keywords})"
    return f"full({values.shape}, {fill}, {keywords})" if values.size > 1 else None


def nested(values: np.ndarray) -> str | None:
    """The elements as nested lists that read back exactly, if they are few."""

    def write(part: Any) -> str:
        return f"[{', '.join(map(write, part))}]" if np.ndim(part) else _literal(part)

    if not 0 < values.size <= _INLINE_ELEMENTS:
        return None
    text = write(values[()])
    return text if len(text) <= _INLINE_CHARACTERS else None


def _literal(element: Any) -> str:
    if isinstance(element, str | bytes):
        return repr(element.decode(errors="replace") if isinstance(element, bytes) else str(element))
    if not dtypes.is_float(element.dtype.name):
        return repr(bool(element) if element.dtype.kind == "b" else int(element))
    if element.dtype.kind == "c":
        return f"complex({_literal(element.real)}, {_literal(element.imag)})"
    exact = float(element)
    if not math.isfinite(exact):
        return "np.nan" if math.isnan(exact) else "np.inf" if exact > 0 else "-np.inf"
    if exact == int(exact) and abs(exact) < 1e9:
        return repr(exact)
    # PyTorch makes a narrow float by way of float32, and NumPy directly: the literal must suit both.
    with np.errstate(over="ignore"):
        for short in (float(f"{exact:.{digits}g}") for digits in range(1, 10)):
            reads_back = all(float(element.dtype.type(way)) == exact for way in (short, np.float32(short)))
            if reads_back and abs(short) <= dtypes.float_format(element.dtype.name).largest:
                return repr(short)
    return repr(exact)
