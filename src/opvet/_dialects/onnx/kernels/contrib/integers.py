"""Operators on 8-bit numbers. Each dequantises, applies a standard operator, and may quantise again."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ....._program.operators import Tag
from ....contract import Trait
from ..choices import allow_readings
from ..matrices import matmul
from ..quantisation import dequantise, quantise, requantise
from ..registry import OnnxCall, Typed, axis_of, broadcast, broadcasts_to, claim, require, scalar, shaped
from .activations import approximated
from .entry import contrib, count, inner, off_by, plus, standard

_UNARY = "X:Q X_scale X_zero_point:Q? Y_scale Y_zero_point:Q? -> Y:Q"
_NAMED = "X:Q x_scale x_zero_point:Q? y_scale y_zero_point:Q? -> Y:Q"
_PER_AXIS = 13  # the opset from which a scale may be a vector
_LAYOUT = {"channels_last": 0}


def dequantised(codes: np.ndarray, scale: np.ndarray, zero: Any, by_column: bool = False) -> np.ndarray:
    def fitted(values: np.ndarray) -> np.ndarray:
        if by_column and values.size != 1:
            claim(values.ndim == 1, "scales that differ within a column")
            shaped(values, codes.shape[-1:], "a scale or zero point")
            return values
        return scalar(values, "a scale or zero point")

    return np.asarray((codes.astype(np.float64) - (0 if zero is None else fitted(zero))) * fitted(scale))


def _quantised(
    call: OnnxCall, real: Any, scale: Any, zero: Any, dtype: Any = None, size: Any = None
) -> Typed:
    """A tie may go either way. `size` is that of the terms whose sum `real` is."""
    scale, zero = scalar(scale, "the result's scale"), 0 if zero is None else scalar(zero, "its zero point")
    call.leave_open(lambda: not 0 < scale < np.inf)
    real = call.jitter(np.asarray(real), "float32", size)
    return requantise(call, real / scale, float(zero), dtype or call.dtype, "float32", False, scale)


@contrib(
    "QuantizeLinear",
    "x y_scale y_zero_point:any? -> y:any",
    {"axis": 1},
    Trait.QUANTISER,
    parameters=(0, 1, 2),
    keeps_table=True,
)
@contrib(
    "DequantizeLinear",
    "x:any x_scale x_zero_point:any? -> y",
    {"axis": 1},
    Trait.QUANTISER,
    parameters=(0, 2),
    keeps_table=True,
)
def linear_quantiser(call: OnnxCall, *operands: Any) -> Typed:
    function = quantise if call.node.op == "QuantizeLinear" else dequantise
    return function(replace(call, version=_PER_AXIS), *operands)


@contrib(
    "QLinearAdd QLinearMul",
    "A:Q A_scale A_zero_point:Q? B:Q B_scale B_zero_point:Q? C_scale C_zero_point:Q? -> C:Q",
    {},
    Trait.REQUANTISES,
)
def binary(call: OnnxCall, *operands: Any) -> Typed:
    a, b = dequantised(*operands[:3]), dequantised(*operands[3:6])
    broadcast(a.shape, b.shape)
    if call.node.op == "QLinearMul":
        return _quantised(call, a * b, *operands[6:])
    # A kernel may scale the codes, and take all zero points off afterwards.
    return _quantised(call, a + b, operands[6], operands[7], size=256 * (operands[1] + operands[4]).item())


@contrib("QLinearSigmoid", _UNARY, {}, Trait.REQUANTISES)
@contrib("QLinearLeakyRelu", _UNARY, {}, Trait.REQUANTISES, like="LeakyRelu")
def activation(call: OnnxCall, *operands: Any) -> Typed:
    op = call.node.op.removeprefix("QLinear")
    apply = approximated if op == "Sigmoid" else inner
    return _quantised(call, apply(call, op, dequantised(*operands[:3]), dtype="float32"), *operands[3:])


@contrib("QLinearSoftmax", _NAMED.replace("x_s", "X_s"), {"axis": -1, "opset": int}, Trait.REQUANTISES)
def softmax(call: OnnxCall, *operands: Any) -> Typed:
    x = dequantised(*operands[:3])
    axis = axis_of(call["axis"], x.ndim)
    rows = x if count(call, "opset") >= 13 else x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    shares = inner(call, "Softmax", rows, dtype="float32", axis=axis).reshape(x.shape)
    return _quantised(call, shares, *operands[3:])


@contrib("QLinearAveragePool", _NAMED, _LAYOUT, Trait.REQUANTISES, Tag.POOL, like="AveragePool")
@contrib("QLinearGlobalAveragePool", _NAMED, _LAYOUT, Trait.REQUANTISES, Tag.POOL)
def pool(call: OnnxCall, *operands: Any) -> Typed:
    x, channels = dequantised(*operands[:3]), -1 if call.flag("channels_last") else 1
    require(x.ndim >= 3, "the input must have rank 3 or more")
    claim(not (call["ceil_mode"] and call["count_include_pad"]), "whether cells beyond the padding count")
    op = call.node.op.removeprefix("QLinear")
    means = np.moveaxis(inner(call, op, np.moveaxis(x, channels, 1), dtype="float32"), 1, channels)
    return _quantised(call, means, operands[3], operands[4], size=256 * operands[1].item())


@contrib("QLinearConcat", "Y_scale Y_zero_point:Q inputs:any* -> Y:Q", {"axis": int})
def concat(call: OnnxCall, scale: np.ndarray, zero: np.ndarray, *operands: Any) -> Typed:
    triples = [operands[first : first + 3] for first in range(0, len(operands), 3)]
    kinds = (call.types[1], "float32", call.types[1]) * len(triples)
    require(call.types[2:] == kinds and call["axis"] is not None, "give an axis, and triples of operands")
    joined = inner(call, "Concat", *(dequantised(*triple) for triple in triples))
    return _quantised(call, joined, scale, zero, call.types[1])


@contrib(
    "QLinearWhere",
    "condition:bool X:Q x_scale x_zero_point:Q Y:Q y_scale y_zero_point:Q z_scale z_zero_point:Q -> Z:Q",
    controls=("condition",),
)
def where(call: OnnxCall, condition: np.ndarray, *operands: Any) -> Typed:
    x, y = dequantised(*operands[:3]), dequantised(*operands[3:6])
    broadcast(condition.shape, x.shape, y.shape)
    return _quantised(call, np.where(condition, x, y), operands[6], operands[7], call.types[1])


def _product(call: OnnxCall, a: Any, a_scale: Any, a_zero: Any, b: Any, b_scale: Any, b_zero: Any) -> Any:
    """The sums of whole numbers, and what each is scaled by."""
    one = np.ones(())
    a, b = dequantised(a, one, a_zero), dequantised(b, one, b_zero, by_column=True)
    total = matmul(call, a, b)
    if call.host.noise:  # a kernel may also dequantise first, and add up floats
        total = call.jitter(total, "float32", np.sqrt(matmul(call, a * a, b * b) * (1 + a.shape[-1] / 9)))
    call.leave_open(lambda: np.abs(total) >= 2**31)
    return total, dequantised(
        np.ones(b.shape[-1:] if b.ndim > 1 else ()), b_scale, None, True
    ) * a_scale.item()


@contrib(
    "QGemm",
    "A:Q a_scale a_zero_point:Q B:R b_scale b_zero_point:R C:int32? y_scale? y_zero_point:S? -> Y:any",
    {"alpha": 1.0, "transA": 0, "transB": 0},
    weights=("B",),
)
def gemm(call: OnnxCall, a: Any, a_scale: Any, a_zero: Any, b: Any, *rest: Any) -> Typed:
    b_scale, b_zero, c, y_scale, y_zero = rest
    require(a.ndim == b.ndim == 2, "the operands must be matrices")
    require((y_scale is None) == (y_zero is None), "give y_scale and y_zero_point, or neither")
    a, b = a.T if call.flag("transA") else a, b.T if call.flag("transB") else b
    total, factor = _product(call, a, scalar(a_scale, "a_scale"), a_zero, b, b_scale, b_zero)
    if c is not None:
        broadcasts_to(c, total.shape, "C")
    real = (total + (0 if c is None else c)) * factor * call["alpha"]
    return (
        Typed(real, "float32") if y_scale is None else _quantised(call, real, y_scale, y_zero, call.types[8])
    )


@contrib("MatMulIntegerToFloat", "A:Q B:R a_scale b_scale a_zero_point:Q? b_zero_point:R? bias? -> Y")
def matmul_to_float(call: OnnxCall, a: Any, b: Any, a_scale: Any, b_scale: Any, *rest: Any) -> Any:
    a_zero, b_zero, bias = rest
    claim(a_scale.size == 1 and (a_zero is None or a_zero.size == 1), "scales that differ within A")
    total, factor = _product(call, a, a_scale, a_zero, b, b_scale, b_zero)
    return plus(call, total * factor, bias)


@contrib("DynamicQuantizeMatMul", "A B:Q b_scale b_zero_point:Q? bias? -> Y", parameters=(0,), weights=("B",))
def dynamic_matmul(call: OnnxCall, a: Any, b: Any, b_scale: Any, b_zero: Any, bias: Any) -> Any:
    codes, scale, zero = inner(call, "DynamicQuantizeLinear", a)
    call.leave_open(lambda: not np.isfinite(a).all())
    result = matmul_to_float(call, codes.data, b, scale, b_scale, np.asarray(zero.data), b_zero, bias)

    def unquantised() -> np.ndarray:
        """Nothing says that A must be quantised."""
        return plus(call, matmul(call, a, dequantised(b, b_scale, b_zero, by_column=True)), bias)

    allow_readings(call, lambda: [[result], [unquantised()]])
    return result


@contrib(
    "DynamicQuantizeLSTM",
    "X W:Q R:Q B? sequence_lens:int32? initial_h? initial_c? P? W_scale W_zero_point:Q R_scale "
    "R_zero_point:Q -> Y? Y_h? Y_c?",
    {},
    Trait.MATRIX,
    like="LSTM",
)
def dynamic_lstm(call: OnnxCall, x: np.ndarray, w: np.ndarray, r: np.ndarray, *rest: Any) -> Any:
    """A kernel quantises the input, and the state at each step, to 8 bits over their ranges."""

    def real(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        require(
            codes.ndim == 3 and scales.shape[:1] == zeros.shape[:1] == codes.shape[:1], "a scale is amiss"
        )
        return np.stack(
            [dequantised(*way, by_column=True).T for way in zip(codes, scales, zeros, strict=True)]
        )

    w, r = real(w, *rest[5:7]), real(r, *rest[7:])
    x = off_by(call, x, lambda: (x.max(initial=0) - x.min(initial=0)) / 510)
    # The state's errors are put on its weights. Its range is some four times its typical value.
    return standard(call, "LSTM", x, w, off_by(call, r, lambda: np.abs(r) / 64), *rest[:5])


def _in_order(call: OnnxCall, **orders: int) -> None:
    """cuBLASLt's orders: 0 is by columns and 1 by rows. The others are tiled."""
    claim(
        all(call[f"order_{name}"] == order for name, order in orders.items()), "a tiled or transposed order"
    )


@contrib(
    "QuantizeWithOrder",
    "input scale_input:float32 -> output:int8",
    {"order_input": int, "order_output": int},
    Trait.REQUANTISES,
)
def quantise_with_order(call: OnnxCall, x: np.ndarray, scale: np.ndarray) -> Typed:
    _in_order(call, input=1, output=1)
    return _quantised(call, call.jitter(x, call.dtype), scale, None, "int8")


@contrib(
    "DequantizeWithOrder",
    "input:int8 scale_input:float32 -> output",
    {"order_input": int, "order_output": int, "to": int},
)
def dequantise_with_order(call: OnnxCall, x: np.ndarray, scale: np.ndarray) -> Typed:
    _in_order(call, input=1, output=1)
    return Typed(dequantised(x, scale, None), str(call.named_type("to")))


@contrib(
    "QOrderedGelu",
    "X:int8 scale_X:float32 scale_Y:float32 -> Y:int8",
    {"order_X": 1, "order_Y": 1},
    Trait.REQUANTISES,
)
def ordered_gelu(call: OnnxCall, x: np.ndarray, scale: np.ndarray, y_scale: np.ndarray) -> Typed:
    _in_order(call, X=1, Y=1)
    return _quantised(
        call, approximated(call, "Gelu", dequantised(x, scale, None), dtype="float32"), y_scale, None
    )


@contrib(
    "QOrderedLayerNormalization",
    "X:int8 scale_X:float32 scale B? scale_Y:float32 -> Y:int8",
    {"order_X": 1, "order_Y": 1, "axis": -1, "epsilon": 1e-5},
    Trait.REQUANTISES,
)
def ordered_layer_norm(call: OnnxCall, x: Any, scale: Any, gamma: Any, beta: Any, y_scale: Any) -> Typed:
    _in_order(call, X=1, Y=1)
    real = inner(call, "LayerNormalization", dequantised(x, scale, None), gamma, beta, dtype="float32")[0]
    return _quantised(call, real, y_scale, None)


@contrib(
    "QOrderedMatMul",
    "A:int8 scale_A:float32 B:int8 scale_B:float32 scale_Y:float32 bias:float32? C:int8? scale_C:float32? "
    "-> Y:int8",
    {"order_A": int, "order_B": int, "order_Y": int},
    Trait.REQUANTISES,
)
def ordered_product(call: OnnxCall, a: Any, a_scale: Any, b: Any, b_scale: Any, *rest: Any) -> Typed:
    y_scale, bias, c, c_scale = rest
    _in_order(call, A=1, B=0, Y=1)
    claim(b.ndim == 2, "the order of a batch of weights")
    require(
        a.ndim > 1 and a.shape[-1] == len(b) and (c is None or c_scale is not None), "the operands do not fit"
    )
    a, b = (
        dequantised(a, a_scale, None),
        dequantised(b.reshape(b.shape[::-1]).T, b_scale, None, by_column=True),
    )
    real = plus(call, a @ b, bias)
    if c is not None:
        broadcasts_to(c, real.shape, "C")
        real = call.jitter(real, "float32") + dequantised(c, c_scale, None)
    return _quantised(call, real, y_scale, None)
