"""Quantised operators. Those that round a computed float take their noise before the rounding."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...._program import dtypes
from ...._program.operators import Tag
from ... import named_extents
from ...contract import Trait
from ...noise import APPROXIMATION_FLOOR
from .casts import as_numbers, to_small_float
from .convolution import convolve
from .matrices import matmul
from .registry import OnnxCall, Typed, axis_of, claim, kernel, largest, power_of_two, require, scalar, shaped


def _single(values: np.ndarray) -> bool:
    return values.size == 1 and values.ndim <= 1


def _spread(call: OnnxCall, x: np.ndarray, scale: np.ndarray, zero: Any) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the zero point, shaped to broadcast against `x`."""
    zero = np.zeros(scale.shape) if zero is None else zero
    zero = zero if zero.dtype.kind == "f" else as_numbers(zero).astype(np.float64)
    block = call["block_size"] or 0
    require(block >= 0, "block_size is negative")
    if _single(scale):
        claim(not block, "whether a single scale is for the tensor or for a block")
        return scale.reshape(()), scalar(zero, "the zero point")
    require(call.version >= 13, "the scale must be a scalar at this opset")
    shaped(zero, scale.shape, "the zero point")
    axis = axis_of(call["axis"], x.ndim)
    if not block:
        shaped(scale, (x.shape[axis],), "the scale")
        shape = (-1, *[1] * (x.ndim - axis - 1))
        return scale.reshape(shape), zero.reshape(shape)
    shaped(scale, (*x.shape[:axis], -(-x.shape[axis] // block), *x.shape[axis + 1 :]), "the scale")
    blocks = np.arange(x.shape[axis]) // block
    return np.take(scale, blocks, axis), np.take(zero, blocks, axis)


def requantise(call: OnnxCall, real: Any, zero: Any, dtype: str, held: str, exact: Any, scale: Any) -> Typed:
    """Round a quotient that is computed in the type `held`, add the zero point, and saturate."""
    if call.host.quantise and scale is not None:
        return Typed(call.host.quantise(call, np.asarray(real), zero, scale, dtype), dtype)
    call.host.rounds_to(held)
    stored = dtypes.widen(dtypes.convert(np.asarray(real), held))
    stored = np.where(np.isfinite(stored), stored, real)
    # Before rounding, a kernel may add the zero point, and count from the type's lowest value.
    signed = dtypes.is_integer(dtype) and held == "float32"
    shift = np.abs(zero) - (dtypes.integer_range(dtype)[0] if signed else 0)
    real = call.jitter(stored, held, 2 * np.abs(real) + shift, exact)
    if dtypes.is_float(dtype):
        return Typed(to_small_float(call, np.asarray(real + zero), dtype), dtype)
    if call.host.noise:
        real = real + call.host.noise.steps(np.shape(real))
    call.leave_open(lambda: np.isnan(real) | (np.isfinite(real) & (np.abs(real) > largest(held))))
    low, high = dtypes.integer_range(dtype)
    return Typed(np.clip(np.nan_to_num(np.rint(real)) + zero, low, high).astype(np.int64), dtype)


@kernel("QuantizeLinear", Trait.QUANTISER, parameters=(0, 1, 2), keeps_table=True, bound_to_width=True)
def quantise(call: OnnxCall, x: np.ndarray, scale: np.ndarray, zero: Any) -> Typed:
    asked = call.named_type("output_dtype")
    require(not asked or call.types[2] in (None, asked), "output_dtype is not the zero point's type")
    dtype = asked or call.types[2] or "uint8"
    held = call.named_type("precision") or str(call.types[1])
    claim(dtypes.is_float(held), "a division of integers")
    held = "float32" if held == "float8_e8m0fnu" else held
    scale, zero = _spread(call, x, scale.astype(np.float64), zero)
    call.leave_open(lambda: ~(np.isfinite(scale) & (scale > 0)))
    exact = power_of_two(scale) & (held == call.dtype)
    return requantise(call, x / scale, zero, dtype, held, exact, scale)


@kernel("DequantizeLinear", Trait.QUANTISER, parameters=(0, 2), keeps_table=True, bound_to_width=True)
def dequantise(call: OnnxCall, x: np.ndarray, scale: np.ndarray, zero: Any) -> Typed:
    scale, zero = _spread(call, x, scale, zero)
    require(call.dtype != "int32" or not zero.any(), "int32 has no zero point")
    dtype = call.named_type("output_dtype") or str(call.types[1])
    real = x if call.floats else as_numbers(x)
    call.leave_open(lambda: np.abs(real - zero) > largest(dtype))
    # A kernel may scale the zero point beforehand, and round that.
    return Typed(call.jitter((real - zero) * scale, dtype, np.abs(zero * scale), power_of_two(scale)), dtype)


@kernel("DynamicQuantizeLinear", Trait.QUANTISER, parameters=(0,))
def quantise_dynamically(call: OnnxCall, x: np.ndarray) -> Any:
    claim(x.size, "the range of an empty tensor")
    if call.host.noise and call.host.noise.stepping and np.abs(x).max() < APPROXIMATION_FLOOR:
        x = np.zeros_like(x)  # as an approximated function gives them, and then the scale is another
    low, high = x.min(initial=0), x.max(initial=0)
    span = high - low
    usable = 255 * dtypes.float_format("float32").smallest_normal < span <= largest("float32")
    for output in range(3):  # releases of the specification differ on the scale of all zeros
        if not usable and (span or output == 1):
            call.leave_open(lambda: True, output)
    scale = np.float64(np.float32(span / 255)) if usable else np.float64(1)
    exact = power_of_two(scale) and scale * 255 == span
    zero = requantise(call, -low / scale, 0, "uint8", "float32", exact, None)
    # A zero point that rounds the other way moves every element, and leaves what they stand for alone.
    return [requantise(call, x / scale, zero.data, "uint8", "float32", exact, scale), scale, zero]


def _centred(x: np.ndarray, zero: Any) -> np.ndarray:
    """In float64, which holds any sum of products of 8-bit integers, and which BLAS takes."""
    return np.asarray(np.subtract(x, zero, dtype=np.float64))


def _by_line(values: Any, matrix: np.ndarray, axis: int, name: str) -> Any:
    """A parameter of a matrix: one number, or one for each row (axis -2) or column (axis -1)."""
    if values is None or _single(values):
        return 0 if values is None else values.reshape(())
    require(matrix.ndim >= 2, f"{name} must be a scalar")
    shape = list(matrix.shape)
    shape[-3 - axis] = 1
    if values.ndim == 1:
        shaped(values, (matrix.shape[axis],), name)
        return values.reshape(shape[-2:])
    shaped(values, tuple(shape), name)
    return values


def _by_filter(values: Any, w: np.ndarray, trailing: int, name: str) -> Any:
    if values is None or _single(values):
        return 0 if values is None else values.reshape(())
    shaped(values, w.shape[:1], name)
    return values.reshape(-1, *[1] * trailing)


def _accumulated(call: OnnxCall, total: np.ndarray) -> np.ndarray:
    """The specification lets a 32-bit accumulator overflow."""
    call.leave_open(lambda: np.abs(total) >= 2**31)
    return total if call.floats or call.host.quantise else total.astype(np.int64)


@kernel("MatMulInteger", Trait.EXACT, Tag.MATRIX_PRODUCT, roles=named_extents.batched_product("A", "B"))
def integer_matmul(call: OnnxCall, a: np.ndarray, b: np.ndarray, a_zero: Any, b_zero: Any) -> np.ndarray:
    left = _centred(a, _by_line(a_zero, a, -2, "a_zero_point"))
    right = _centred(b, _by_line(b_zero, b, -1, "b_zero_point"))
    return _accumulated(call, matmul(call, left, right))


@kernel(
    "ConvInteger", Trait.EXACT, Tag.CONVOLUTION, roles=named_extents.convolution("x", "w", "group", False)
)
def integer_conv(
    call: OnnxCall, x: np.ndarray, w: np.ndarray, x_zero: Any, w_zero: Any, bias: Any = None
) -> Any:
    x = _centred(x, 0 if x_zero is None else scalar(x_zero, "x_zero_point"))
    w = _centred(w, _by_filter(w_zero, w, w.ndim - 1, "w_zero_point"))
    return _accumulated(call, convolve(call, x, w, bias))


def _rescaled(call: OnnxCall, total: np.ndarray, scales: list[Any], zero: np.ndarray) -> Typed:
    first, second, last = scales[0], scales[1], scalar(scales[2], "y_scale")
    factor = first * second / last
    call.leave_open(lambda: ~(np.isfinite(factor) & (first > 0) & (second > 0) & (last > 0)))
    exact = power_of_two(first) & power_of_two(second) & power_of_two(last) & (np.abs(total) < 2**24)
    zero = scalar(zero, "y_zero_point").astype(np.float64)
    # The text does not say whether the zero point is added before a tie is rounded, or after.
    dtype, held = str(call.types[7]), str(call.types[1])
    exact = exact & (zero % 2 == 0) & (held == "float32")
    return requantise(call, total * factor, zero, dtype, held, exact, last)


@kernel(
    "QLinearMatMul",
    tags=Tag.MATRIX_PRODUCT,
    parameters=tuple(range(8)),
    roles=named_extents.batched_product("a", "b"),
)
def quantised_matmul(call: OnnxCall, *operands: np.ndarray) -> Typed:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = operands
    require(a_scale.size == a_zero.size and b_scale.size == b_zero.size, "a scale and its zero point differ")
    scales = [_by_line(a_scale, a, -2, "a_scale"), _by_line(b_scale, b, -1, "b_scale"), y_scale]
    claim(min(a.ndim, b.ndim) > 1 or a_scale.size == b_scale.size == 1, "scales by line beside a vector")
    return _rescaled(call, integer_matmul(call, a, b, a_zero, b_zero), scales, y_zero)


@kernel(
    "QLinearConv",
    tags=Tag.CONVOLUTION,
    parameters=tuple(range(8)),
    roles=named_extents.convolution("x", "w", "group", False),
)
def quantised_conv(call: OnnxCall, *operands: np.ndarray) -> Typed:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = operands
    scales = [scalar(x_scale, "x_scale"), _by_filter(w_scale, w, w.ndim - 2, "w_scale"), y_scale]
    return _rescaled(call, integer_conv(call, x, w, x_zero, w_zero, bias), scales, y_zero)
