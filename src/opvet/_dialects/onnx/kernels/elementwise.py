"""Arithmetic, comparisons and logic, element by element."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from ...._program import dtypes
from ...._program.operators import Tag
from ...contract import Trait
from .choices import allow_for_nan, tolerate
from .registry import OnnxCall, claim, kernel, largest, require, scalar

_ARITHMETIC: dict[str, Callable[..., Any]] = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
_ROUNDED: dict[str, Callable[..., Any]] = {
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
}
_EXACT: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "IsNaN": np.isnan,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "BitwiseNot": np.invert,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
}


@kernel("Mul", tags=Tag.WRAPS | Tag.SCALES, elementwise=True, keeps_whole=True, family="arithmetic")
@kernel("Add Sub", tags=Tag.WRAPS, elementwise=True, keeps_whole=True, family="arithmetic")
def arithmetic(call: OnnxCall, a: np.ndarray, b: np.ndarray) -> Any:
    return _ARITHMETIC[call.node.op](a, b)


@kernel("Sin Cos Asin Acos Atan", Trait.CIRCULAR, elementwise=True)
@kernel("Reciprocal", elementwise=True, signed_zero=True)
@kernel("Expm1 Log1p", tags=Tag.STEPS_OVERFLOW, elementwise=True)
@kernel("Sqrt Exp Log Tan Sinh Cosh Asinh Acosh Atanh", elementwise=True)
def rounded(call: OnnxCall, *operands: np.ndarray) -> Any:
    return _ROUNDED[call.node.op](*operands)


@kernel("Equal", Trait.EXACT, Tag.COMPARISON | Tag.TESTS_ZERO, elementwise=True, family="compare")
@kernel(
    "Greater Less GreaterOrEqual LessOrEqual", Trait.EXACT, Tag.COMPARISON, elementwise=True, family="compare"
)
@kernel("Abs Neg", Trait.EXACT, Tag.WRAPS, elementwise=True)
@kernel("Floor Ceil Round IsNaN Not And Or Xor", Trait.EXACT, elementwise=True)
@kernel("BitwiseNot BitwiseAnd BitwiseOr BitwiseXor", Trait.EXACT, elementwise=True)
def exact(call: OnnxCall, *operands: np.ndarray) -> Any:
    return _EXACT[call.node.op](*operands)


def _claim_divisor(call: OnnxCall, a: np.ndarray, b: np.ndarray) -> None:
    """A runtime may stop at such a division, so not even the other elements can be asked for."""
    least = dtypes.integer_range(call.dtype)[0]
    claim(b.all() or not a.size, "an integer division by zero")
    claim(not (least and ((a == least) & (b == -1)).any()), "the least integer divided by -1")


@kernel(
    "Div", Trait.DIVIDES, Tag.DIVISION | Tag.SCALES, elementwise=True, signed_zero=True, family="arithmetic"
)
def divide(call: OnnxCall, a: np.ndarray, b: np.ndarray) -> Any:
    if call.floats:
        return a / b
    _claim_divisor(call, a, b)
    return (a - np.fmod(a, b)) // b


@kernel("Mod", tags=Tag.DIVISION, elementwise=True)
def modulo(call: OnnxCall, a: np.ndarray, b: np.ndarray) -> Any:
    truncates = call.flag("fmod")
    if call.floats:
        require(truncates or call.version >= 28, "floats need fmod=1 at this opset")
    else:
        _claim_divisor(call, a, b)
    return np.fmod(a, b) if truncates else np.mod(a, b)


@kernel("Pow", tags=Tag.WRAPS | Tag.STEPS_OVERFLOW, elementwise=True, signed_zero=True, parameters=(1,))
def power(call: OnnxCall, x: np.ndarray, y: np.ndarray) -> Any:
    real = np.power(x.astype(np.float64), y.astype(np.float64))
    if call.floats:
        if call.types[1] != call.dtype:  # an exponent of another type may be converted to the base's
            call.allow(lambda: [np.power(x, dtypes.widen(dtypes.convert(y, call.dtype)))])
        # A square root in place of the power, as most libraries take, differs at -inf.
        call.allow(lambda: [np.where(np.isneginf(x) & (np.abs(y) == 0.5), np.nan, real)])
        return real
    whole = (y >= 0) & (y == np.floor(y))
    # Runtimes go by way of a float, which has no defined conversion if it does not fit.
    call.leave_open(lambda: ~(np.abs(real) < largest(call.dtype)))
    tolerate(call, lambda: ~whole, lambda actual: np.abs(actual - real) < 1 + np.abs(real) * 2.0**-20)
    exponent = np.where(whole, y, 0).astype(np.uint64)
    wrapped = np.power(x.astype(np.uint64), exponent).astype(x.dtype)
    return np.where(whole, wrapped, np.nan_to_num(real).astype(x.dtype))


@kernel("BitShift", Trait.EXACT, elementwise=True, restricted=("Y",), bound_to_width=True)
def shift(call: OnnxCall, x: np.ndarray, y: np.ndarray) -> Any:
    left = call.choice("direction", "LEFT", "RIGHT") == "LEFT"
    beyond = (y < 0) | (y >= 8 * x.dtype.itemsize)
    if call.version < 28:
        call.leave_open(lambda: beyond)
    if left:
        return np.where(beyond, x.dtype.type(0), x << y)
    return np.where(beyond, -(x < 0).astype(x.dtype), x >> y)


@kernel("Sign", Trait.EXACT, elementwise=True)
def sign(call: OnnxCall, x: np.ndarray) -> Any:
    result = np.sign(x)
    allow_for_nan(call, x, result, 0, 1, -1)
    return result


@kernel("IsInf", Trait.EXACT, elementwise=True)
def is_infinite(call: OnnxCall, x: np.ndarray) -> Any:
    return (np.isposinf(x) & call.flag("detect_positive")) | (np.isneginf(x) & call.flag("detect_negative"))


def _check_variadic(call: OnnxCall, operands: tuple[np.ndarray, ...]) -> None:
    require(call.version >= 8 or len({x.shape for x in operands}) == 1, "shapes must be equal at this opset")


@kernel("Max Min", Trait.EXACT | Trait.BOUNDS, elementwise=True, family="extremum")
def extreme(call: OnnxCall, *operands: np.ndarray) -> Any:
    _check_variadic(call, operands)
    if call.floats:  # nothing says whether a NaN is kept or skipped
        call.allow(lambda: [reduce(np.fmax if call.node.op == "Max" else np.fmin, operands)])
    return reduce(np.maximum if call.node.op == "Max" else np.minimum, operands)


@kernel("Mean", Trait.SUMS | Trait.STAGED, Tag.STEPS_OVERFLOW, elementwise=True, averages=True)
@kernel("Sum", Trait.SUMS | Trait.STAGED, Tag.WRAPS | Tag.STEPS_OVERFLOW, elementwise=True)
def total(call: OnnxCall, *operands: np.ndarray) -> Any:
    _check_variadic(call, operands)
    call.sums(len(operands))
    result = reduce(np.add, operands)
    return result / len(operands) if call.node.op == "Mean" else result


@kernel("Clip", Trait.EXACT | Trait.BOUNDS, Tag.ELEMENTWISE)
def clip(call: OnnxCall, x: np.ndarray, low: Any = None, high: Any = None) -> Any:
    if call.version < 11:
        low, high = np.asarray(call["min"], x.dtype), np.asarray(call["max"], x.dtype)
        unbounded = "min" not in call.node.args, "max" not in call.node.args
    else:
        unbounded = low is None, high is None
    bounds = [scalar(bound, "a bound") for bound in (low, high) if bound is not None]
    result = x if unbounded[0] else np.maximum(x, bounds[0])
    result = result if unbounded[1] else np.minimum(result, bounds[-1])

    def others() -> Iterator[np.ndarray]:
        """Either bound may skip a NaN, and come first.

        A missing one is the largest finite number by the text, and no bound by ONNX's reference.
        """
        lost = np.isnan(result)
        for most in (largest("float32" if call.version < 11 else call.dtype), np.inf):
            least, greatest = -most if unbounded[0] else bounds[0], most if unbounded[1] else bounds[-1]
            yield np.minimum(np.maximum(x, least), greatest)
            for above, below in product((np.maximum, np.fmax), (np.minimum, np.fmin)) if lost.any() else ():
                yield np.where(lost, below(above(x, least), greatest), result)
                yield np.where(lost, above(below(x, greatest), least), result)

    if call.floats:
        call.allow(others)
    return result
