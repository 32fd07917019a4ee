"""Activations, alone and fused with sums."""

from __future__ import annotations

from typing import Any

import numpy as np

from ....contract import Trait
from ..activations import gate, sigmoid
from ..registry import OnnxCall, require, shaped
from .entry import contrib, inner, plus, standard

_SMOOTH = Trait.APPROXIMATED


def approximated(call: OnnxCall, op: str, x: np.ndarray, **attributes: Any) -> np.ndarray:
    """An activation inside a fused operator, with the absolute error that runtimes' approximations have."""
    result = inner(call, op, x, **attributes)
    return call.jitter(result, "float32", np.clip(np.abs(x), 1, 8) if op == "Gelu" else 1.0)


def swish(call: OnnxCall, x: np.ndarray, alpha: float = 1.0) -> np.ndarray:
    return np.asarray(x * approximated(call, "Sigmoid", alpha * x))


@contrib("Gelu", "X -> Y", {}, _SMOOTH, elementwise=True)
@contrib("BiasGelu", "A B -> C", {}, _SMOOTH | Trait.STAGED, elementwise=True, bias="B")
def gelu(call: OnnxCall, x: np.ndarray, bias: Any = None) -> Any:
    return standard(call, "Gelu", x if bias is None else plus(call, x, bias))


@contrib("FastGelu", "X bias? -> Y", {}, _SMOOTH | Trait.STAGED, elementwise=True)
def fast_gelu(call: OnnxCall, x: np.ndarray, bias: Any) -> Any:
    return standard(call, "Gelu", plus(call, x, bias), approximate="tanh")


@contrib("QuickGelu", "X -> Y", {"alpha": 1.702}, _SMOOTH | Trait.STAGED, elementwise=True)
def quick_gelu(call: OnnxCall, x: np.ndarray) -> Any:
    return gate(call, x, lambda x: x * sigmoid(call["alpha"] * x))


@contrib("BiasSplitGelu", "X bias -> Y")
def split_gelu(call: OnnxCall, x: np.ndarray, bias: np.ndarray) -> Any:
    require(x.ndim == 3 and x.shape[2] % 2 == 0, "the input must have rank 3, and an even width")
    left, right = np.split(plus(call, x, bias), 2, -1)
    call.leave_open(lambda: ~np.isfinite(right))
    return left * approximated(call, "Gelu", right)


@contrib("BiasAdd", "X bias skip -> Y", {}, Trait.STAGED, elementwise=True)
def bias_add(call: OnnxCall, x: np.ndarray, bias: np.ndarray, skip: np.ndarray) -> Any:
    shaped(skip, x.shape, "skip")
    return plus(call, x, bias) + skip


@contrib("GatedAdd", "X Y gate gate_weight? -> output")
def gated_add(call: OnnxCall, x: np.ndarray, y: np.ndarray, share: np.ndarray, weight: Any) -> Any:
    shaped(y, x.shape, "Y")
    if weight is not None:
        share = approximated(call, "Sigmoid", inner(call, "MatMul", share, weight))
    shaped(share, (*x.shape[:-1], 1), "the gate")
    return x + y * share
