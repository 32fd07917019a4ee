"""Operators that go element by element. Their operands have one shape: MIGraphX broadcasts explicitly."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from ....._program import dtypes
from ...kernels.registry import require
from ..builder import RULES, Builder, Shaped, rule
from ..instructions import dtype_of

_SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Neg Relu Sigmoid Sign Sin "
UNARY = {
    **{op.lower(): op for op in (_SAME_NAME + "Sinh Sqrt Tan Tanh").split()},
    "recip": "Reciprocal",
    "nearbyint": "Round",
    "isnan": "IsNaN",
    "isinf": "IsInf",
}
BINARY = {
    **{op.lower(): op for op in ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min")},
    "bitwise_and": "BitwiseAnd",
}
COMPARISONS = {"equal": "Equal", "greater": "Greater", "less": "Less"}
LOGIC = {"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor"}


def _alike(*operands: Shaped, types: bool = True) -> None:
    listed = " and ".join(f"{operand.dtype}{list(operand.lens)}" for operand in operands)
    require(len({operand.lens for operand in operands}) == 1, f"the shapes of {listed} differ")
    require(not types or len({operand.dtype for operand in operands}) == 1, f"the types of {listed} differ")


def _unary(op: str, g: Builder, x: Shaped, /) -> Shaped:
    return g.pointwise(op, x)


def _binary(op: str, g: Builder, x: Shaped, y: Shaped, /) -> Shaped:
    """In MIGraphX the result has the operands' type, even that of a comparison."""
    _alike(x, y)
    return g.cast(g.pointwise(op, x, y), x.dtype)


def _logic(op: str, g: Builder, x: Shaped, y: Shaped, /) -> Shaped:
    _alike(x, y)
    return g.cast(g.pointwise(op, g.cast(x, "bool"), g.cast(y, "bool")), x.dtype)


for _function, _table in ((_unary, UNARY), (_binary, BINARY | COMPARISONS), (_logic, LOGIC)):
    RULES.update({name: partial(_function, op) for name, op in _table.items()})


@rule("not")
def negation(g: Builder, x: Shaped) -> Shaped:
    return g.cast(g.pointwise("Not", g.cast(x, "bool")), x.dtype)


@rule()
def rsqrt(g: Builder, x: Shaped) -> Shaped:
    return g.pointwise("Reciprocal", g.pointwise("Sqrt", x))


@rule()
def log2(g: Builder, x: Shaped) -> Shaped:
    wide = g.cast(x, "float32" if x.dtype in ("float16", "bfloat16") else x.dtype)
    return g.cast(g.pointwise("Div", g.pointwise("Log", wide), g.constant(math.log(2), wide.dtype)), x.dtype)


@rule()
def elu(g: Builder, x: Shaped, *, alpha: float = 1.0) -> Shaped:
    return g.pointwise("Elu", x, alpha=alpha)


@rule()
def leaky_relu(g: Builder, x: Shaped, *, alpha: float = 0.01) -> Shaped:
    return g.pointwise("LeakyRelu", x, alpha=alpha)


@rule()
def prelu(g: Builder, x: Shaped, slope: Shaped) -> Shaped:
    _alike(x, slope)
    return g.add("PRelu", x, slope.source or slope)


@rule()
def sqdiff(g: Builder, x: Shaped, y: Shaped) -> Shaped:
    difference = _binary("Sub", g, x, y)
    return g.pointwise("Mul", difference, difference)


@rule()
def fmod(g: Builder, x: Shaped, y: Shaped) -> Shaped:
    _alike(x, y)
    return g.pointwise("Mod", x, y, fmod=1)


@rule()
def mod(g: Builder, x: Shaped, y: Shaped) -> Shaped:
    """The result has the sign of the divisor. ONNX's Mod does that only for integers."""
    if not dtypes.is_float(x.dtype):
        return _binary("Mod", g, x, y)
    rest, zero = fmod(g, x, y), g.constant(0, x.dtype)
    opposed = g.pointwise("Less", g.pointwise("Mul", rest, g.pointwise("Sign", y)), zero)
    return g.pointwise("Where", opposed, g.pointwise("Add", rest, y), rest)


@rule()
def clip(g: Builder, x: Shaped, least: Shaped, most: Shaped) -> Shaped:
    _alike(x, least, most)
    return g.pointwise("Min", g.pointwise("Max", x, least), most)


@rule()
def where(g: Builder, condition: Shaped, x: Shaped, y: Shaped) -> Shaped:
    _alike(x, y)
    if math.prod(condition.lens) == 1:
        condition = g.reshape(condition, (1,))
    else:
        _alike(condition, x, types=False)
    return g.pointwise("Where", g.cast(condition, "bool"), x, y)


def limits(dtype: str) -> tuple[Any, Any]:
    """The lowest and the highest finite value of a dtype."""
    if not dtypes.is_float(dtype):
        return dtypes.integer_range(dtype)
    largest = dtypes.float_format(dtype).largest
    return -largest, largest


def _saturated(g: Builder, x: Shaped, dtype: str) -> Shaped:
    """Cast, and clip what lies outside the new type's range."""
    (least, most), (own_least, own_most) = limits(dtype), limits(x.dtype)
    if own_least < least or most < own_most:
        if not dtypes.is_float(x.dtype) or x.dtype.startswith("float8"):
            x = g.cast(x, "float32")
        held = dtypes.numpy_dtype(x.dtype)
        bounds = []
        for limit in (max(least, own_least), min(most, own_most)):
            bound = np.array(float(limit)).astype(held)
            inside = bound if abs(float(bound)) <= abs(limit) else np.nextafter(bound, np.zeros((), held))
            bounds.append(g.constant(inside, x.dtype))
        x = g.pointwise("Clip", x, *bounds)
    return g.cast(x, dtype)


@rule()
def convert(g: Builder, x: Shaped, *, target_type: Any = "half_type") -> Shaped:
    """Casts to a float type saturate. Casts to an integer type do so only from float32 and float64."""
    dtype = dtype_of(target_type)
    if dtype == "bool" or not (dtypes.is_float(dtype) or x.dtype in ("float32", "float64")):
        return g.cast(x, dtype)
    return _saturated(g, x, dtype)


def _steps(g: Builder, x: Shaped, *settings: Shaped) -> tuple[list[Shaped], int | None] | None:
    """A scale and zero point as ONNX takes them, with their axis. None if they vary along several."""
    _alike(x, *settings, types=False)
    compact = [setting.source or setting for setting in settings]
    varying = {axis - len(v.lens) for v in compact for axis, extent in enumerate(v.lens) if extent != 1}
    if not varying:
        return [g.reshape(value, ()) for value in compact], None
    if len(varying) > 1:
        return None
    axis = len(x.lens) + varying.pop()
    flat = [g.reshape(value, (math.prod(value.lens),)) for value in compact]
    return [g.expand(value, (x.lens[axis],)) for value in flat], axis


@rule()
def quantizelinear(
    g: Builder, x: Shaped, scale: Shaped, zero: Shaped | None = None, *, out_type: Any = None
) -> Shaped:
    _alike(x, scale)
    dtype = zero.dtype if zero else dtype_of("uint8" if out_type is None else out_type)
    zero = zero or g.expand(g.constant([0], dtype), x.lens)
    steps = _steps(g, x, scale, zero)
    if steps and dtype in ("int8", "uint8") and x.dtype in ("float32", "float16"):
        return g.add("QuantizeLinear", x, *steps[0], axis=steps[1])
    ratio = g.pointwise("Div", x, scale)
    if not dtypes.is_float(dtype):
        ratio = g.pointwise("Round", ratio) if dtypes.is_float(x.dtype) else ratio
    wide = "float32" if dtypes.numpy_dtype(dtype).itemsize < 4 and x.dtype != "float64" else "float64"
    return _saturated(g, g.pointwise("Add", g.cast(ratio, wide), g.cast(zero, wide)), dtype)


@rule()
def dequantizelinear(g: Builder, x: Shaped, scale: Shaped, zero: Shaped | None = None) -> Shaped:
    if zero:
        _alike(x, zero)
    steps = _steps(g, x, scale, *([zero] if zero else []))
    plain = x.dtype in ("int8", "uint8") or (x.dtype == "int32" and not zero)
    if steps and plain and scale.dtype in ("float32", "float16"):
        return g.add("DequantizeLinear", x, *steps[0], axis=steps[1])
    wide = "float32" if dtypes.numpy_dtype(x.dtype).itemsize < 4 and scale.dtype != "float64" else "float64"
    shifted = g.pointwise("Sub", g.cast(x, wide), g.cast(zero, wide)) if zero else g.cast(x, wide)
    return g.cast(g.pointwise("Mul", shifted, g.cast(scale, wide)), scale.dtype)
