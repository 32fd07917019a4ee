"""ONNX Runtime's operators on weights of few bits and on 8-bit numbers, and its mixtures of experts."""

from __future__ import annotations

from typing import Any

from ..._program import Recipe, Ref
from ..draft import Draft
from ..form import ORDINARY, Data, Family, Role
from .fused import PRODUCT, TOKENS, parameters, runtime_form, tokens
from .quantised import BYTES, WHOLE_RANGE

_PACKED = Recipe("integers", 0, 0, 255)
_STEPS = Recipe("uniform", 0, 0.01, 0.03)
_SEVEN_BITS = Recipe("integers", 0, -64, 63)  # whose products cannot saturate a 16-bit sum of two
_CODES = Data((WHOLE_RANGE, ORDINARY), first=("extremes",))


def _constant(draft: Draft, name: str, shape: tuple[int, ...], recipe: Recipe, dtype: str = "") -> Ref:
    return draft.given(name, shape, recipe, dtype, constant=True)


def _nbits(draft: Draft) -> None:
    k, n, bits, block = draft["k"], draft["n"], draft["bits"], draft["block_size"]
    blocks = -(-k // block)
    draft.work = n * blocks * block
    args: dict[str, Any] = {
        "A": draft.operand("a", (*draft["batch"], draft["m"], k)),
        "B": draft.parameter("b", (n, blocks, block * bits // 8), _PACKED, "uint8"),
        "scales": draft.parameter("scales", (n, blocks), Recipe("spread", 0, 0.005, 0.05)),
    }
    if draft["zeros"] == "packed":
        args["zero_points"] = draft.parameter("zeros", (n, -(-blocks * bits // 8)), _PACKED, "uint8")
    elif draft["zeros"]:
        args["zero_points"] = draft.parameter("zeros", (n, blocks), Recipe("uniform", 0, 0, 2**bits - 1))
    settings = draft.pick("bits", "block_size", "accuracy_level")
    draft.call(**args, **parameters(draft, [n], "bias"), K=k, N=n, **settings)


def _bnb4(draft: Draft) -> None:
    k, n = draft["k"], draft["n"]
    a, b = draft.operand("a", (draft["m"], k)), _constant(draft, "b", (-(-k * n // 2),), _PACKED, "uint8")
    scales = _constant(draft, "absmax", (-(-k * n // draft["block_size"]),), _STEPS)
    draft.call(A=a, B=b, absmax=scales, K=k, N=n, **draft.pick("block_size", "quant_type"))


def _gather(draft: Draft) -> None:
    dtype, bits = draft["codes"]
    per_byte, rows = 8 // bits if dtype == "uint8" else 1, draft["rows"]
    stored = -(-draft["width"] // per_byte)
    blocks, codes = -(-stored * per_byte // draft["block_size"]), Recipe("integers", 0, -128, 255)
    args: dict[str, Any] = {
        "data": _constant(draft, "table", (rows, stored), codes, dtype),
        "indices": draft.indices("ids", (2, draft["tokens"]), rows, negative=draft["negative"]),
        "scales": _constant(draft, "scales", (rows, blocks), _STEPS),
    }
    if draft["zeros"]:
        args["zero_points"] = _constant(draft, "zeros", (rows, -(-blocks // per_byte)), codes, dtype)
    draft.opset = 21
    draft.call(**args, bits=bits, **draft.pick("block_size"))


def _experts(draft: Draft) -> None:
    bits, block, experts = draft.get("expert_weight_bits"), draft.get("block_size"), draft["experts"]
    width, hidden = (
        -(-draft[role] // (block or 4)) * (block or 4) if bits else draft[role] for role in _WIDTHS
    )
    gated = draft["activation_type"] == "swiglu"
    draft.work = experts * width * hidden
    args: dict[str, Any] = {"input": draft.operand("x", (draft["tokens"], width))}
    args["router_probs"] = draft.given("logits", (draft["tokens"], experts), Recipe("distinct", 0, -2, 2))
    for layer, rows, terms in (("fc1", hidden * (1 + gated), width), ("fc2", width, hidden)):
        size = terms**-0.5
        if bits:
            shape: tuple[int, ...] = (experts, rows, terms * bits // 8)
            args[f"{layer}_experts_weights"] = _constant(draft, layer, shape, _PACKED, "uint8")
            shape = (experts, rows, terms // block) if block else (experts, rows)
            steps = Recipe("uniform", 0, 2 * size / 2**bits, 4 * size / 2**bits)
            args[f"{layer}_scales"] = _constant(draft, f"{layer}_scales", shape, steps)
        else:
            weights = Recipe("scaled", 0, 0, size)
            args[f"{layer}_experts_weights"] = draft.parameter(layer, (experts, rows, terms), weights)
        if draft["bias"]:
            args |= parameters(draft, (experts, rows), f"{layer}_experts_bias")
    if gated:
        args |= {"swiglu_fusion": 1, **draft.pick("activation_alpha", "activation_beta", "swiglu_limit")}
    settings = ("activation_type", "normalize_routing_weights", "expert_weight_bits", "block_size")
    draft.call(**args, k=min(draft["top"], experts), **draft.pick(*settings, "accuracy_level"))


def _scaling(
    draft: Draft, name: str, step: float, dtype: str = "", shape: tuple[int, ...] = ()
) -> dict[str, Ref]:
    """The scale and the zero point of an operand."""
    zeros = (
        Recipe("integers", 0, -20, 20) if (dtype or draft.dtype) == "int8" else Recipe("integers", 0, 0, 150)
    )
    steps = Recipe("uniform", 0, step / 2, step)
    return {
        f"{name}_scale": _constant(draft, f"{name}_scale", shape, steps, "float32"),
        f"{name}_zero_point": _constant(draft, f"{name}_zero", shape, zeros, dtype),
    }


def _binary(draft: Draft) -> None:
    shape = tokens(draft)
    args: dict[str, Any] = {
        "A": draft.operand("a", shape),
        "B": draft.operand("b", shape[draft["dropped"] :]),
    }
    step = 0.1 if draft.op == "QLinearAdd" else 0.2
    draft.call(
        **args, **_scaling(draft, "A", 0.05), **_scaling(draft, "B", 0.03), **_scaling(draft, "C", step)
    )


def _unary(draft: Draft) -> None:
    pools, normalises = "Pool" in draft.op, draft.op == "QLinearSoftmax"
    source, result = ("x", "y") if pools or normalises else ("X", "Y")
    args: dict[str, Any] = _scaling(draft, source, 0.05)
    args |= _scaling(draft, result, 1 / 128 if "Sigmoid" in draft.op else 0.05)
    if normalises:
        args["X_scale"], args["opset"] = args.pop("x_scale"), draft["softmax_opset"]
        args["y_scale"] = draft.literal("step", 1 / 256, "float32")  # as quantisers choose it
    if draft.get("taps"):
        taps = min(
            draft["taps"], draft["width"], draft["tokens"] if draft["channels_last"] else draft["width"]
        )
        args |= {"kernel_shape": (taps,), "pads": (taps // 2 * draft["padded"], 0)}
    settings = draft.pick("alpha", "axis", "channels_last", "strides", "count_include_pad")
    draft.call(X=draft.operand("x", tokens(draft)), **args, **settings)


def _product(draft: Draft) -> None:
    m, k, n = draft["m"], draft["k"], draft["n"]
    args: dict[str, Any] = {"A": draft.operand("a", (m, k))}
    args["B"] = draft.parameter("b", (n, k) if draft.get("transB") else (k, n), _SEVEN_BITS, "int8")
    args |= _scaling(draft, "b", 0.02, "int8", (n,) if draft["by_column"] else ())
    if draft.op != "DynamicQuantizeMatMul":
        args |= _scaling(draft, "a", 0.05)
    if draft.op == "QGemm":
        args |= _scaling(draft, "y", 0.05 * k**0.5) if draft["requantised"] else {}
        args |= (
            {"C": draft.parameter("c", (n,), Recipe("integers", 0, -500, 500), "int32")}
            if draft["bias"]
            else {}
        )
    elif draft["bias"]:
        args["bias"] = draft.parameter("bias", (n,), ORDINARY, "float32")
    draft.call(**args, **draft.pick("transB", "alpha"))


_ON, _OFF = (True, False), (False, True)
_BLOCKS = {"block_size": (32, 16, 128, 64, 256, 512)}
_LOW_BIT = {"k": Role((17, 140), most=32769), "n": Role((2, 20), most=32769), "m": Role((1, 6))}
_NBITS = _BLOCKS | {
    "bits": (4, 8, 2),
    "accuracy_level": (None, 4, 1),
    "zeros": (None, "packed", "floats"),
    "bias": _OFF,
    "batch": ((), (2,)),
}
_TABLE = {"width": Role((17, 140)), "rows": Role((2, 9)), "tokens": Role()}
_GATHER = _BLOCKS | {
    "codes": (("uint8", 4), ("int4", 4), ("uint4", 4), ("uint8", 8), ("uint8", 2)),
    "zeros": _OFF,
    "negative": _OFF,
}
_WIDTHS = ("width", "hidden")
_MIXTURE = {
    **dict.fromkeys(_WIDTHS, Role((4, 20), most=2049)),
    "tokens": Role(most=8193),
    "experts": Role(most=257),
}
_EXPERTS = {
    "activation_type": ("swiglu", "relu", "silu", "gelu", "identity"),
    "normalize_routing_weights": (1, 0),
    "top": (2, 1, 4),
    "bias": _OFF,
    "activation_alpha": (None, 1.702),
    "activation_beta": (None, 1.0),
    "swiglu_limit": (None, 1.0),
}
_FEW_BITS = {"expert_weight_bits": (4, 8, 2), "block_size": (None, 32, 16), "accuracy_level": (None, 4)}
_COLUMNS = {"by_column": _OFF, "bias": _ON}
_GEMM = _COLUMNS | {"transB": (0, 1), "alpha": (None, 0.5), "requantised": _ON}
_LAYOUT = {"channels_last": (0, 1)}
_POOL = _LAYOUT | {"taps": (2, 3), "padded": _OFF, "strides": (None, (2,)), "count_include_pad": (0, 1)}
_ON_BYTES: tuple[tuple[str, Any, Any, Any], ...] = (
    ("QLinearAdd", _binary, TOKENS, {"dropped": (0, 2, 3)}),
    ("QLinearMul", _binary, TOKENS, {"dropped": (0, 2, 3)}),
    ("QLinearSigmoid", _unary, TOKENS, {}),
    ("QLinearLeakyRelu", _unary, TOKENS, {"alpha": (None, 0.3)}),
    ("QLinearSoftmax", _unary, TOKENS, {"axis": (-1, 1), "softmax_opset": (13, 11)}),
    ("QLinearGlobalAveragePool", _unary, TOKENS, _LAYOUT),
    ("QLinearAveragePool", _unary, TOKENS, _POOL),
    ("QGemm", _product, PRODUCT, _GEMM),
    ("MatMulIntegerToFloat", _product, PRODUCT, _COLUMNS),
)

FAMILY = Family(
    "fused_quantised",
    (
        runtime_form("MatMulNBits", _nbits, _LOW_BIT, _NBITS, weight=3),
        runtime_form(
            "MatMulBnb4", _bnb4, _LOW_BIT, {"block_size": (64, 16, 256), "quant_type": (1, 0)}, weight=0.2
        ),
        runtime_form("GatherBlockQuantized", _gather, _TABLE, _GATHER),
        runtime_form("MoE", _experts, _MIXTURE, _EXPERTS),
        runtime_form("QMoE", _experts, _MIXTURE, _EXPERTS | _FEW_BITS),
        runtime_form("DynamicQuantizeMatMul", _product, PRODUCT, _COLUMNS, weight=0.2, dtypes=("float32",)),
        *(runtime_form(*form, _CODES, 0.2, BYTES) for form in _ON_BYTES),
    ),
    ("fused_quantized",),
)
