"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...._program import dtypes
from ...._program.operators import Tag
from ...contract import Trait
from ...noise import SATURATED
from .choices import allow_for_nan, tolerate
from .registry import OnnxCall, broadcasts_to, claim, kernel, require, shaped


def _each(function: Callable[[float], float], x: np.ndarray) -> np.ndarray:
    """NumPy has no error function."""
    flat = np.ascontiguousarray(x, np.float64).reshape(-1)
    return np.fromiter(map(function, flat.data), x.dtype, x.size).reshape(x.shape)


def sigmoid(x: np.ndarray) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def softplus(x: np.ndarray) -> Any:
    return np.logaddexp(x, 0)


def _gelu(call: OnnxCall, x: np.ndarray) -> Any:
    if call.choice("approximate", "none", "tanh") == "tanh":
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
        return x * sigmoid(2 * call.computed_in(inner, "float32"))  # the function body's constants are in it
    return 0.5 * x * _each(math.erfc, -x / math.sqrt(2))


def _swish(call: OnnxCall, x: np.ndarray) -> Any:
    return x * sigmoid(call["alpha"] * x)


def gate(call: OnnxCall, x: np.ndarray, function: Callable[[np.ndarray], Any]) -> Any:
    """Where x·gate(x) is ∞·0, the formula gives NaN and its limit is 0. A gate that is nearly 0 gives ∞."""
    result = function(x)

    def lost() -> Any:
        return np.isinf(x) & np.isnan(result)

    call.allow(
        lambda: (
            [np.where(lost() & (function(np.clip(x, -1e30, 1e30)) == 0), 0, result)] if lost().any() else []
        )
    )
    tolerate(call, lost)
    return result


_SMOOTH: dict[str, Callable[[np.ndarray], Any]] = {"Tanh": np.tanh, "Sigmoid": sigmoid}
_GATED: dict[str, Callable[[OnnxCall, np.ndarray], Any]] = {
    "Gelu": _gelu,
    "Swish": _swish,
    "Mish": lambda call, x: x * np.tanh(softplus(x)),
}


@kernel("Tanh Sigmoid", Trait.APPROXIMATED, elementwise=True)
def smooth(call: OnnxCall, x: np.ndarray) -> Any:
    return _SMOOTH[call.node.op](x)


@kernel("Softplus", Trait.APPROXIMATED, elementwise=True, unstable_body=True)
def smooth_ramp(call: OnnxCall, x: np.ndarray) -> Any:
    """OpenVINO's formula cancels for a negative operand, and leaves about an ulp of that."""
    result, noise = softplus(x), call.host.noise
    offsets = noise.offsets(result, call.traits) if noise and call.dtype != "float64" else None
    return result if offsets is None else result + offsets * np.clip(-x / 6, 0, SATURATED - 1)


@kernel("Gelu Swish", Trait.APPROXIMATED, elementwise=True)
@kernel("Mish", Trait.APPROXIMATED, elementwise=True, unstable_body=True)
def gated(call: OnnxCall, x: np.ndarray) -> Any:
    return gate(call, x, lambda x: _GATED[call.node.op](call, x))


@kernel("GeGLU SwiGLU", Trait.APPROXIMATED, Tag.STEPS_OVERFLOW, elementwise=True)
def gated_unit(call: OnnxCall, a: np.ndarray, b: np.ndarray) -> Any:
    shaped(b, a.shape, "B")
    return gate(call, a, lambda a: (_gelu if call.node.op == "GeGLU" else _swish)(call, a) * b)


@kernel("Erf", Trait.APPROXIMATED, elementwise=True)
def erf(call: OnnxCall, x: np.ndarray) -> Any:
    claim(call.floats, "how the error function of an integer is rounded")
    return _each(math.erf, x)


@kernel("Relu", Trait.EXACT | Trait.BOUNDS, elementwise=True)
def relu(call: OnnxCall, x: np.ndarray) -> Any:
    result = np.maximum(x, 0)
    allow_for_nan(call, x, result, 0)
    return result


@kernel("ThresholdedRelu", Trait.EXACT, elementwise=True)
def thresholded_relu(call: OnnxCall, x: np.ndarray) -> Any:
    return _thresholded(call, x, call["alpha"], lambda alpha: np.where(x > alpha, x, 0))


def _thresholded(
    call: OnnxCall, x: np.ndarray, threshold: float, function: Callable[[Any], np.ndarray]
) -> Any:
    """The function bodies convert an attribute to the input's type, and the formulas do not."""
    result = function(threshold)
    if call.floats:
        call.allow(lambda: [function(dtypes.widen(dtypes.convert(np.asarray(threshold), call.dtype)))])
    allow_for_nan(call, x, result)
    return result


def _leaky(call: OnnxCall, x: np.ndarray, slope: Any) -> Any:
    result = np.where(x < 0, x * slope, x)
    allow_for_nan(call, x, result, 0)
    if call.floats:  # max(x, 0) + slope·min(x, 0) is the same function, but for 0·∞

        def others() -> list[np.ndarray]:
            indeterminate = ~np.isfinite(slope) | (np.isinf(x) & (slope == 0))
            return [np.where(indeterminate, np.nan, result), np.where(slope == 0, np.maximum(x, 0), result)]

        call.allow(others)
    return result


@kernel("LeakyRelu", elementwise=True)
def leaky_relu(call: OnnxCall, x: np.ndarray) -> Any:
    return _leaky(call, x, call["alpha"])


@kernel("PRelu", tags=Tag.WRAPS, elementwise=True)
def parametric_relu(call: OnnxCall, x: np.ndarray, slope: np.ndarray) -> Any:
    broadcasts_to(slope, x.shape, "slope")
    return _leaky(call, x, slope)


@kernel("Elu Selu", Trait.APPROXIMATED, elementwise=True)
def elu(call: OnnxCall, x: np.ndarray) -> Any:
    gamma = call.attributes.get("gamma", 1.0)
    result = gamma * np.where(x < 0, call["alpha"] * np.expm1(x), x)
    allow_for_nan(call, x, result, 0, -gamma * call["alpha"])
    return result


@kernel("Celu", Trait.APPROXIMATED, elementwise=True)
def celu(call: OnnxCall, x: np.ndarray) -> Any:
    alpha = call["alpha"]
    require(alpha != 0, "alpha cannot be 0")
    claim(alpha > 0, "Celu with a negative alpha, where its formula and its function body differ")
    result = np.where(x < 0, alpha * np.expm1(x / alpha), x)
    allow_for_nan(call, x, result, 0, -alpha)
    return result


@kernel("HardSigmoid", elementwise=True)
def hard_sigmoid(call: OnnxCall, x: np.ndarray) -> Any:
    line = call["alpha"] * x + call["beta"]
    result = np.clip(line, 0, 1)
    allow_for_nan(call, line, result, 0, 1)
    return result


@kernel("HardSwish", elementwise=True)
def hard_swish(call: OnnxCall, x: np.ndarray) -> Any:
    # The function body's constant is in float32.
    return gate(call, x, lambda x: x * np.clip(call.computed_in(x / 6, "float32") + 0.5, 0, 1))


@kernel("Softsign", elementwise=True)
def softsign(call: OnnxCall, x: np.ndarray) -> Any:
    result = x / (1 + np.abs(x))
    call.allow(lambda: [np.where(np.isinf(x), np.sign(x), result)])
    return result


@kernel("Shrink", elementwise=True)
def shrink(call: OnnxCall, x: np.ndarray) -> Any:
    bias, threshold = call["bias"], call["lambd"]
    claim(threshold >= 0, "Shrink with a negative lambd")
    if not call.floats:
        claim(bias == int(bias), "how a fractional bias is added to an integer")
        bias = np.asarray(int(bias)).astype(x.dtype)
        if x.dtype.kind == "u":  # a negative result, which runtimes convert from a float
            call.leave_open(lambda: (x > threshold) & (x < call["bias"]))
    return _thresholded(
        call, x, threshold, lambda edge: np.where(x < -edge, x + bias, np.where(x > edge, x - bias, 0))
    )
