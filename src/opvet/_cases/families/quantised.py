"""Quantising, dequantising, and products of quantised operands."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..._program import Recipe, Ref, dtypes
from ..._program.recipes import OVERFLOWING
from ..draft import Draft
from ..form import FILTERED, FLOATS, NON_FINITE, Data, Family, Form, Role
from . import convolution
from .axes import ALONG, PLACES, along, with_extent

BYTES = ("uint8", "int8")
WHOLE_RANGE = Recipe("integers", 0, -128, 255)

# Scales are powers of two and data are quarters of a step, so that a tie is a tie in any arithmetic.
_STEPS = Data(
    (Recipe("halves", 0, -40, 40), Recipe("integers", 0, -300, 300)),
    NON_FINITE | OVERFLOWING | {"subnormal"},
    ("large",),
)
# ONNX says that a quantiser saturates, however far out of range a value is.
_SATURATED = replace(_STEPS, avoid=_STEPS.avoid - {"huge", "infinities"}, first=("large", "huge"))
_CODES = Data((WHOLE_RANGE, Recipe("normal")), first=("extremes",))
_PRODUCT = {"k": Role((2, 17), most=32769), "n": Role((2, 9)), "m": Role((2, 9))}
_SCALING = {"scale": (1.0, 0.25, 2.0), "zero_point": (3, 0, 100, -20), "per_axis": (False, True)}


def _zero_point(draft: Draft, dtype: str, shape: tuple[int, ...] = (), name: str = "zero_point") -> Ref:
    zero = 0 if dtype == "int32" else draft["zero_point"]
    zero = abs(zero) if dtype.startswith("u") else zero
    spread = 2 if shape and zero else 0
    return draft.given(
        name, shape, Recipe("integers", 0, zero, zero + spread), dtype, constant=not draft.aten
    )


def _scale(draft: Draft, shape: tuple[int, ...] = (), dtype: str = "float32", name: str = "scale") -> Ref:
    recipe = Recipe("mask", 0, draft["scale"] / 2, draft["scale"])  # one or the other, at random
    return draft.given(name, shape, recipe, dtype, constant=not draft.aten)


def _granularity(draft: Draft, shape: tuple[int, ...], axis: int) -> tuple[tuple[int, ...], dict[str, int]]:
    """The shape of the scales, and the attributes that go with it."""
    if block := draft["block_size"]:
        draft.opset = 21
        return with_extent(shape, axis, -(-shape[axis] // block)), {"axis": axis, "block_size": block}
    return ((shape[axis],), {"axis": axis}) if draft["per_axis"] else ((), {})


def _quantize(draft: Draft) -> None:
    shape, axis = along(draft)
    scales, attributes = _granularity(draft, shape, axis)
    x, scale = draft.operand("x", shape), _scale(draft, scales, draft.dtype)
    if "16" in draft["codes"]:
        draft.opset = 21
    implied = draft["codes"] == "uint8" and not draft["zero_point"]
    zero = {} if implied else {"y_zero_point": _zero_point(draft, draft["codes"], scales)}
    draft.call(x=x, y_scale=scale, **zero, **attributes)


def _dequantize(draft: Draft) -> None:
    shape, axis = along(draft)
    scales, attributes = _granularity(draft, shape, axis)
    args = {"x": draft.weight("x", shape), "x_scale": _scale(draft, scales, draft["result"])}
    if draft["zero_point"]:
        args["x_zero_point"] = _zero_point(draft, draft.dtype, scales)
    if draft.dtype not in (*BYTES, "int32"):
        draft.opset = 21
    draft.call(**args, **attributes)


def _dynamic(draft: Draft) -> None:
    draft.call_many(3, x=draft.operand("x", along(draft)[0]))


def _fake(draft: Draft) -> None:
    shape, axis = along(draft)
    least, most = dtypes.integer_range(draft["codes"])
    args: dict[str, Any] = {"self": draft.operand("x", shape), "quant_min": least, "quant_max": most}
    zero = abs(draft["zero_point"])
    if "channel" in draft.op:
        zeros = draft.given("zero_point", (shape[axis],), Recipe("integers", 0, zero, zero + 2), "int32")
        draft.call(**args, scale=_scale(draft, (shape[axis],)), zero_point=zeros, axis=axis % len(shape))
    else:
        draft.call(**args, scale=draft["scale"], zero_point=zero)


def _product(draft: Draft, left: tuple[int, ...], right: tuple[int, ...], channels: int, **more: Any) -> None:
    """A matrix product or a convolution of codes, to int32 or requantised."""
    a, b, result = ("x", "w", "y") if "Conv" in draft.op else ("a", "b", "y")
    weights = draft["weights"] or draft.dtype
    x, w = draft.operand(a, left), draft.weight(b, right, weights)
    per_channel = (channels,) if draft["per_axis"] else ()
    x_zero = _zero_point(draft, draft.dtype, name=f"{a}_zero")
    zero = draft["weight_zero"]  # a convolution's is the same for each channel, as runtimes demand
    zeros = Recipe("integers", 0, zero if a == "x" else 0, zero)
    w_zero = draft.given(f"{b}_zero", per_channel, zeros, weights, constant=True)
    if "Integer" in draft.op:
        operands = {"x": x, "w": w} if a == "x" else {"A": x, "B": w}
        origins = (
            {f"{a}_zero_point": x_zero, f"{b}_zero_point": w_zero} if draft["zero_point"] or zero else {}
        )
        draft.call(**operands, **origins, **more)
        return
    args = {a: x, f"{a}_scale": _scale(draft, name=f"{a}_scale"), f"{a}_zero_point": x_zero}
    args |= {b: w, f"{b}_scale": _scale(draft, per_channel, name=f"{b}_scale"), f"{b}_zero_point": w_zero}
    wide = draft.point.usual is WHOLE_RANGE or draft.point.value_class
    step = draft["scale"] ** 2 * (1024 if wide else 8)  # keeps most results inside the range
    args[f"{result}_scale"] = draft.literal("y_scale", step, "float32")
    args[f"{result}_zero_point"] = _zero_point(draft, draft.dtype, name="y_zero")
    if a == "x" and draft["bias"]:
        args["B"] = draft.parameter("bias", (channels,), Recipe("integers", 0, -500, 500), "int32")
    draft.call(**args, **more)


def _matmul(draft: Draft) -> None:
    m, k, n = draft["m"], draft["k"], draft["n"]
    if draft.aten:
        draft.call(self=draft.operand("a", (m, k)), mat2=draft.operand("b", (k, n)))
    else:
        batched = draft["batched_weights"] and not draft["per_axis"]
        _product(draft, (*draft["batch"], m, k), (*draft["batch"] * batched, k, n), n)


def _weight_only(draft: Draft) -> None:
    """Floats by int8 weights with a scale for each row. Kernels read whole vectors along `k`, unchecked."""
    m, k, n = draft["m"], -(-draft["k"] // 32) * 32, draft["n"]
    x, weights = (
        draft.operand("x", (m, k)),
        draft.given("w", (n, k), Recipe("integers", 0, -128, 127), "int8"),
    )
    draft.call(self=x, mat2=weights, scales=draft.given("scales", (n,), Recipe("mask", 0, 2**-7, 2**-6)))


def _conv(draft: Draft) -> None:
    call = convolution.geometry(draft)
    _product(draft, call.input, call.weight, call.out_channels, **convolution.onnx_attributes(draft, call))


def _conv_form(op: str, grouping: str, weight: float) -> Form:
    roles, attributes = convolution.space(2, grouping)
    roles = {name: Role(role.usual, 1, 2049) for name, role in roles.items()}
    scaling = _WEIGHTS | ({"per_axis": (False,)} if op == "ConvInteger" else {})
    return Form(op, _conv, roles, attributes | scaling, BYTES, _CODES, weight, 2, name=grouping)


_LINEAR = PLACES | _SCALING | {"scale": (*_SCALING["scale"], 0.1), "block_size": (0, 2, 16)}
_WEIGHTS = _SCALING | {"weights": (None, "int8", "uint8"), "weight_zero": (0, 5)}
_BATCHED = _WEIGHTS | {"batch": ((), (2,)), "batched_weights": (False, True)}
_FAKE = PLACES | {"scale": _SCALING["scale"], "zero_point": _SCALING["zero_point"], "codes": BYTES}
_QUANTIZE = _LINEAR | {"codes": (*BYTES, "uint16", "int16")}
_DEQUANTIZE = _LINEAR | {"result": ("float32", "float16")}

FAMILY = Family(
    "quantised",
    (
        Form("aten.fake_quantize_per_tensor_affine", _fake, ALONG, _FAKE, ("float32",), _STEPS),
        Form("aten.fake_quantize_per_channel_affine", _fake, ALONG, _FAKE, ("float32",), _STEPS),
        Form("aten._int_mm", _matmul, _PRODUCT, {}, ("int8",), _CODES, 1.5, 2),
        Form("aten._weight_int8pack_mm", _weight_only, _PRODUCT, {}, FLOATS[:3], FILTERED),
        Form("QuantizeLinear", _quantize, ALONG, _QUANTIZE, ("float32", "float16"), _SATURATED, 3),
        Form(
            "DequantizeLinear",
            _dequantize,
            ALONG,
            _DEQUANTIZE,
            (*BYTES, "int32", "uint16", "int16", "int4", "uint4"),
            _CODES,
            3,
        ),
        Form("DynamicQuantizeLinear", _dynamic, ALONG, PLACES, ("float32",), Data(avoid=_STEPS.avoid)),
        Form("MatMulInteger", _matmul, _PRODUCT, _BATCHED, BYTES, _CODES, 2, 2),
        Form("QLinearMatMul", _matmul, _PRODUCT, _BATCHED, BYTES, _CODES, 2, 2),
        _conv_form("ConvInteger", "", 1.5),
        _conv_form("QLinearConv", "", 2),
        _conv_form("QLinearConv", "depthwise", 1),
    ),
    ("quantized", "quant"),
)
