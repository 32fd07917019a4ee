"""Matrix products and convolutions, fused with transposes and activations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ....._program.operators import Tag
from .... import named_extents
from ....contract import Trait
from ..matrices import PRODUCT, matmul
from ..registry import OnnxCall, claim, largest, require, shaped
from .activations import approximated
from .entry import contrib, inner, plus

_TRANSPOSES = {"alpha": 1.0, "transA": 0, "transB": 0}
_BATCH_TRANSPOSES = _TRANSPOSES | {"transBatchA": 0, "transBatchB": 0}
_SMOOTH = ("Sigmoid", "Tanh", "Softplus", "Elu", "Selu")
_PIECEWISE = ("Relu", "LeakyRelu", "HardSigmoid", "HardSwish", "Softsign")
_CONVOLUTION = Trait.MATRIX | Trait.TRANSFORMED


def _transposed(call: OnnxCall, x: np.ndarray, side: str) -> np.ndarray:
    if call[f"transBatch{side}"]:
        require(x.ndim >= 3, "a transposed batch needs rank 3 or more")
        x = np.moveaxis(x, 0, -2)
    return x.swapaxes(-1, -2) if call[f"trans{side}"] and x.ndim > 1 else x


@contrib("FusedMatMul", "A B -> Y", _BATCH_TRANSPOSES, PRODUCT, Tag.MATRIX_PRODUCT)
@contrib("TransposeMatMul", "A B -> Y", _TRANSPOSES, PRODUCT, Tag.MATRIX_PRODUCT)
def fused_matmul(call: OnnxCall, a: np.ndarray, b: np.ndarray) -> Any:
    require(a.ndim == b.ndim or not (call["transBatchA"] or call["transBatchB"]), "the ranks must be equal")
    product = matmul(call, _transposed(call, a, "A"), _transposed(call, b, "B"))
    call.leave_open(lambda: (call["alpha"] == 0) & ~np.isfinite(product))
    return call["alpha"] * product


def _activated(call: OnnxCall, x: np.ndarray, name: str, parameters: Sequence[float | None]) -> np.ndarray:
    call.leave_open(lambda: ~(np.abs(x) <= largest(call.dtype)))
    if name == "Clip":
        require(len(parameters) == 2, "Clip takes two parameters")
        return np.asarray(np.clip(x, parameters[0], parameters[1]))
    claim(name in ("", *_SMOOTH, *_PIECEWISE), f"the activation {name}")
    keys = ("alpha", "beta", "gamma")
    given = {key: value for key, value in zip(keys, parameters, strict=False) if value is not None}
    bare = replace(call, attributes={})  # the product's alpha and beta are not the activation's
    return (approximated if name in _SMOOTH else inner)(bare, name, x, **given) if name else x


@contrib(
    "FusedGemm",
    "A B C? -> Y",
    {"activation": "", "activation_alpha": float, "activation_beta": float, "activation_gamma": float},
    Trait.MATRIX,
    like="Gemm",
    bias="C",
)
def fused_gemm(call: OnnxCall, a: np.ndarray, b: np.ndarray, c: Any) -> Any:
    parameters = [call[f"activation_{key}"] for key in ("alpha", "beta", "gamma")]
    return _activated(call, inner(call, "Gemm", a, b, c), call["activation"], parameters)


@contrib("GemmFastGelu", "X W bias? -> Y", {}, Trait.MATRIX)
def gemm_gelu(call: OnnxCall, x: np.ndarray, w: np.ndarray, bias: Any) -> Any:
    total = plus(call, matmul(call, x, w), bias)
    call.leave_open(lambda: ~np.isfinite(total))
    return approximated(call, "Gelu", total, approximate="tanh")


def _open_images(call: OnnxCall, x: np.ndarray, w: np.ndarray) -> None:
    """Fast convolutions spread an infinity or a NaN over its image."""
    call.leave_open(
        lambda: ~(np.isfinite(x).all(tuple(range(1, x.ndim)), keepdims=True) & np.isfinite(w).all())
    )


@contrib(
    "FusedConv",
    "X W B? Z? -> Y",
    {"activation": "", "activation_params": list[float]},
    _CONVOLUTION,
    Tag.CONVOLUTION,
    like="Conv",
    bias="B",
    roles=named_extents.convolution("X", "W", "group", False),
)
def fused_conv(call: OnnxCall, x: np.ndarray, w: np.ndarray, bias: Any, addend: Any) -> Any:
    total = inner(call, "Conv", x, w, bias)
    shaped(addend, total.shape, "Z")
    _open_images(call, x, w)
    total = total if addend is None else total + addend
    return _activated(call, total, call["activation"], call["activation_params"] or ())


@contrib("NhwcConv", "X W B? -> Y", {}, _CONVOLUTION, like="Conv", bias="B")
def channels_last_conv(call: OnnxCall, x: np.ndarray, w: np.ndarray, bias: Any) -> Any:
    require(x.ndim == w.ndim >= 3, "the input and the weight must have one rank, 3 or more")
    _open_images(call, x, w)
    return np.moveaxis(inner(call, "Conv", np.moveaxis(x, -1, 1), np.moveaxis(w, -1, 1), bias), 1, -1)
