"""Arrays as source text: uniform ones by a factory, small ones inline, the rest in a file."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np

from ..._program import dtypes, store

DATA_FILE = "data.npz"
_INLINE_ELEMENTS = 64
_INLINE_CHARACTERS = 320


class Attachments:
    """The files beside a script."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._files: dict[str, bytes] = {}

    def file(self, name: str, contents: bytes) -> str:
        """Source for the file's path."""
        self._files[name] = contents
        return f'os.path.join(HERE, "{name}")'

    def array(self, name: str, values: np.ndarray) -> str:
        """Source for the array. `name` is an identifier."""
        key = name if name not in self.arrays else f"{name}_{len(self.arrays)}"
        self.arrays[key] = store.portable(values)
        return f'data["{key}"]'

    def contents(self) -> dict[str, bytes]:
        if not self.arrays:
            return self._files
        packed = io.BytesIO()
        store.write_arrays(packed, self.arrays)
        return {**self._files, DATA_FILE: packed.getvalue()}


def numpy_source(name: str, values: np.ndarray, attachments: Attachments) -> str:
    """An expression for an array of a type that NumPy has."""
    dtype = dtypes.name_of(values.dtype)
    kind = {"bool": "bool", "string": "object"}.get(dtype, f"np.{dtype}")
    if (fill := uniform(values)) is not None:
        factory = factory_of(fill)
        return f"np.{factory}({values.shape}, {f'{fill}, ' if factory == 'full' else ''}{kind})"
    if inline := nested(values):
        return f"np.array({inline}, {kind})"
    return attachments.array(name, values) + (".astype(object)" if dtype == "string" else "")


def uniform(values: np.ndarray) -> str | None:
    """The literal that fills the whole array, if one does and writing it out would be no shorter."""
    if values.size == 0:
        return "0"
    if values.dtype.kind in "OUS" or values.ndim == 0:
        return None
    rows = np.ascontiguousarray(values).reshape(-1, 1).view(np.uint8)
    fill = _literal(values.reshape(-1)[0])
    return fill if (rows == rows[0]).all() and (values.size > 1 or factory_of(fill) != "full") else None


def factory_of(fill: str) -> str:
    return {"0": "zeros", "0.0": "zeros", "False": "zeros", "1": "ones", "1.0": "ones", "True": "ones"}.get(
        fill, "full"
    )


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
