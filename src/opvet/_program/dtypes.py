"""Element types by name. The names are NumPy's and ml_dtypes', plus "string"."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

_PARTS = {"complex64": "float32", "complex128": "float64"}
_MATRIX_DIGITS = {"tfloat32": 11, "tfloat32x3": 21, "scaled int8": 7}  # x3: one product made of three
_EXPONENT_BITS = 0x7FF << 52


@cache
def numpy_dtype(name: str) -> np.dtype:
    if name == "string":
        return np.dtype(object)
    found = getattr(ml_dtypes, name, None)
    dtype = np.dtype(found if isinstance(found, type) else name)
    if dtype.name != name or (found is None and dtype.kind not in "biufc"):
        raise TypeError(f"{name!r} is not an element type")
    return dtype


@cache
def name_of(dtype: np.dtype) -> str:
    return "string" if dtype.kind in "OUS" else dtype.name


@cache
def is_float(name: str) -> bool:
    """Whether values of this type are rounded. Complex types are."""
    return name.startswith(("float", "bfloat", "complex"))


def is_integer(name: str) -> bool:
    return name.startswith(("int", "uint"))


@dataclass(frozen=True)
class FloatFormat:
    digits: int  # of the significand, the implicit one included
    smallest_normal: float
    largest: float

    @property
    def roundoff(self) -> float:
        return 2.0**-self.digits


@cache
def float_format(name: str) -> FloatFormat:
    """The format of a float type, of a complex type's parts, or of one that only matrix units have."""
    if name in _MATRIX_DIGITS:
        single = float_format("float32")
        return FloatFormat(_MATRIX_DIGITS[name], single.smallest_normal, single.largest)
    info = ml_dtypes.finfo(numpy_dtype(_PARTS.get(name, name)))
    return FloatFormat(int(info.nmant) + 1, float(info.smallest_normal), float(info.max))


@cache
def integer_range(name: str) -> tuple[int, int]:
    if name == "bool":
        return 0, 1
    info = ml_dtypes.iinfo(numpy_dtype(name))
    return int(info.min), int(info.max)


def widen(values: np.ndarray) -> np.ndarray:
    """Floats as float64, complex numbers as complex128, the rest unchanged."""
    if values.dtype == np.float64 or not is_float(name_of(values.dtype)):
        return values
    with np.errstate(invalid="ignore"):
        return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64, copy=False)


def convert(values: np.ndarray, name: str) -> np.ndarray:
    """`values` in another type: floats round, and overflow without a warning."""
    dtype = numpy_dtype(name)
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        return values.astype(dtype)


def ulp(magnitude: np.ndarray, name: str) -> np.ndarray:
    """The spacing of a float type at these magnitudes."""
    form = float_format(name)
    spacing = np.asarray(np.fmax(magnitude, form.smallest_normal), np.float64)
    np.fmin(spacing, form.largest, out=spacing)
    spacing.view(np.int64)[...] &= _EXPONENT_BITS  # down to the power of two
    spacing *= 2 * form.roundoff
    return spacing
