"""Conversions between element types."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...._program import dtypes
from ...._program.operators import Tag
from ...contract import Trait
from .. import elements
from .registry import OnnxCall, Typed, claim, kernel, largest, require


def as_numbers(values: np.ndarray) -> np.ndarray:
    """Integers narrower than a byte in a type that NumPy computes on."""
    return values.astype(np.int8) if values.dtype.isbuiltin == 2 else values


def _nearest(x: np.ndarray, dtype: str) -> np.ndarray:
    """Rounded once."""
    wide = x.astype(np.float64)
    spacing = dtypes.ulp(np.abs(wide), dtype)
    return dtypes.convert(np.asarray(np.rint(wide / spacing) * spacing), dtype)


def _unrounded(x: np.ndarray, rounded: np.ndarray, dtype: str) -> np.ndarray:
    """Left to be rounded like any result where that gives `rounded`, so the judge sees how far it is off."""
    wide = x.astype(np.float64)
    return np.where(dtypes.convert(wide, dtype) == rounded, wide, dtypes.widen(rounded))


def to_small_float(call: OnnxCall, x: np.ndarray, dtype: str) -> np.ndarray:
    """Round to a float type of 8 bits or fewer, which saturates unless told otherwise."""
    x = x.astype(np.float64)
    saturates = bool(call.attributes.get("saturate", 1))
    if not dtype.startswith("float8"):  # these have neither NaN nor infinity
        call.leave_open(lambda: np.isnan(x))
        saturates = True
    elif dtype.endswith("fnuz") and call.version < 24:  # since then an infinity saturates too
        x = np.where(np.isinf(x), np.nan, x)
    return _nearest(np.clip(x, -largest(dtype), largest(dtype)) if saturates else x, dtype)


def _to_exponent(call: OnnxCall, x: np.ndarray) -> np.ndarray:
    """Round to float8_e8m0fnu, whose values are the powers of two."""
    mode = call.choice("round_mode", "up", "down", "nearest")
    x = x.astype(np.float64)
    call.leave_open(lambda: np.signbit(x) & ~np.isnan(x))
    least, most = 2.0**-127, 2.0**127
    fraction, exponent = np.frexp(np.clip(np.abs(x), least / 4, most * 4))
    up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[mode]
    power = np.where(np.isnan(x), np.nan, np.ldexp(0.5, exponent + up))
    if call.attributes.get("saturate", 1):
        return np.clip(power, least, most)
    if mode != "nearest":  # the table leaves these out, so the range may be tested after rounding
        call.allow(lambda: [np.where((power < least) | (power > most), np.nan, power)])
    return np.where((np.abs(x) < least) | (np.abs(x) > most), np.nan, power)


def _to_float(call: OnnxCall, x: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "float8_e8m0fnu":
        return _to_exponent(call, x)
    if dtypes.float_format(dtype).digits < 8:
        if call.host.quantise:
            return call.host.quantise(call, x.astype(np.float64), 0, 1.0, dtype)
        return to_small_float(call, x, dtype)
    if dtype in ("float32", "float64"):
        return x if call.floats else _unrounded(x, dtypes.convert(x, dtype), dtype)
    # Libraries reach the half types through float32, and so round twice.
    single = dtypes.convert(x, "float32")
    call.allow(lambda: [single])
    if dtype == "bfloat16" and call.version < 19:  # ONNX's own tests truncated until then
        call.allow(lambda: [(single.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)])
    return _unrounded(x, _nearest(x, dtype), dtype)


def _to_integer(call: OnnxCall, x: np.ndarray, dtype: str) -> np.ndarray:
    if not call.floats:
        return x if dtypes.numpy_dtype(dtype).isbuiltin == 1 else x.astype(np.int8)
    low, high = dtypes.integer_range(dtype)
    whole = np.trunc(x)
    inside = (whole >= float(low)) & (whole < float(high + 1))
    call.leave_open(lambda: ~inside)
    if high < 127:  # ONNX's reference has both rounded and truncated to these
        call.allow(lambda: [np.where(inside, np.rint(x), 0).astype(np.int8)])
    if dtype == "uint64":
        return np.where(inside, whole, 0).astype(np.uint64)
    return np.where(np.abs(whole) <= 2.0**63, whole, 0).astype(np.int64)


@kernel("Cast", Trait.EXACT, Tag.CAST | Tag.ELEMENTWISE, passes_indices=True, keeps_table=True)
@kernel("CastLike", Trait.EXACT, Tag.CAST, bound_to_width=True)
def cast(call: OnnxCall, x: np.ndarray, like: Any = None) -> Typed:
    dtype = call.named_type("to") if like is None else call.types[1]
    require(dtype and not dtype.startswith("complex"), f"cannot cast to {dtype}")
    assert dtype is not None
    if dtype == call.dtype and not dtype.startswith("float8"):
        return Typed(x, dtype)
    claim("string" not in (dtype, call.dtype), "how numbers are written as text")
    x = as_numbers(x)
    if dtype == "bool":
        return Typed(x != 0, dtype)
    return Typed((_to_float if dtypes.is_float(dtype) else _to_integer)(call, x, dtype), dtype)


@kernel("BitCast", Trait.EXACT, moves=True, signed_zero=True, bound_to_width=True)
def bit_cast(call: OnnxCall, x: np.ndarray) -> Typed:
    dtype = call.named_type("to") or "string"
    require(
        dtype != "string" and elements.bits(dtype) == elements.bits(call.dtype), "the types differ in width"
    )
    held = dtypes.convert(x, call.dtype)
    if dtype == "bool":
        claim((held.view(np.uint8) <= 1).all(), "a boolean whose byte is neither 0 nor 1")
    if call.floats:
        call.leave_open(lambda: np.isnan(x))
    return Typed(held.copy().view(dtypes.numpy_dtype(dtype)), dtype)
