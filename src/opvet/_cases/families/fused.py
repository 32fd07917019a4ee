"""ONNX Runtime's fused operators: activations, normalisations and products."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..._program import Recipe
from ..draft import Draft
from ..form import ASSORTED, BATCH, FILTERED, MAGNITUDES, NORMALISED, ORDINARY, Data, Family, Form, Role
from . import convolution

DOMAIN = "com.microsoft"
HALF_TOO = ("float32", "float16")
TOKENS = {"width": Role((2, 19)), "tokens": Role(), "batch": BATCH}
PRODUCT = {"k": Role((2, 17), most=32769), "n": Role((2, 9)), "m": Role((2, 9))}
BOUNDED = Data(avoid=FILTERED.avoid | MAGNITUDES, sums=True)
"""For an operator with a softmax or a gate inside, which large values make ill-conditioned."""

_GATED = Data((ASSORTED, ORDINARY), FILTERED.avoid, ("large",))
_SUMMED = Data(avoid=FILTERED.avoid, sums=True)
_ACTIVATIONS = {"Relu": (), "LeakyRelu": (0.25,), "Sigmoid": (), "Tanh": (), "HardSigmoid": (0.25, 0.375)}


def runtime_form(
    op: str,
    write: Callable[[Draft], object],
    roles: Mapping[str, Role],
    attributes: Mapping[str, Sequence[Any]],
    data: Data = BOUNDED,
    weight: float = 0.5,
    dtypes: Sequence[str] = HALF_TOO,
    domain: str = DOMAIN,
) -> Form:
    """The form of an operator that ONNX Runtime defines, and ONNX does not."""

    def in_domain(draft: Draft) -> None:
        draft.domain = domain
        write(draft)

    return Form(op, in_domain, roles, attributes, dtypes, data, weight, name=domain, dialect="onnx")


def tokens(draft: Draft) -> tuple[int, int, int]:
    return draft["batch"], draft["tokens"], draft["width"]


def parameters(draft: Draft, shape: Sequence[int], *names: str) -> dict[str, Any]:
    """An operand of this shape for each name, unless the case has an attribute of that name that is off."""
    return {name: draft.parameter(name, shape, ORDINARY) for name in names if draft.get(name, True)}


def _gelu(draft: Draft) -> None:
    x = draft.operand("x", tokens(draft))
    if draft.op == "BiasGelu":
        draft.call(A=x, **parameters(draft, [draft["width"]], "B"))
    else:
        bias = parameters(draft, [draft["width"]], "bias") if draft.get("bias") else {}
        draft.call(X=x, **bias, **draft.pick("alpha"))


def _rms_norm(draft: Draft) -> None:
    shape = tokens(draft)
    scale = parameters(draft, shape[draft["axis"] :], "scale")
    draft.call(X=draft.operand("x", shape), **scale, **draft.pick("axis", "epsilon"))


def _skip_norm(draft: Draft) -> None:
    shape = tokens(draft)
    skip = draft.given("skip", (1, *shape[1:]) if draft["shared_skip"] else shape, ORDINARY)
    names = ("gamma", "bias") if "Simplified" in draft.op else ("gamma", "beta", "bias")
    args = {"input": draft.operand("x", shape), "skip": skip, **parameters(draft, shape[2:], *names)}
    results = draft.call_many(4 if draft["sum"] else 1, **args, **draft.pick("epsilon"))
    draft.discard(*results[1:3])


def _gated_norm(draft: Draft) -> None:
    shape = (*tokens(draft)[:2], draft["heads"] * draft["width"])
    x, scale = draft.operand("x", shape), parameters(draft, [draft["width"]], "scale")
    draft.call(X=x, **scale, gate=draft.given("gate", shape, ORDINARY), **draft.pick("activation", "epsilon"))


def _embedding(draft: Draft) -> None:
    batch, length, width = tokens(draft)
    args: dict[str, Any] = parameters(draft, [width], "gamma", "beta")
    for table, ids, rows in (
        ("word", "input", 7),
        ("position", "position", length + 1),
        ("segment", "segment", 2),
    ):
        if table != "segment" or draft["segment_ids"]:
            args[f"{table}_embedding"] = draft.weight(table, (rows, width))
        if draft.get(f"{ids}_ids", True):
            args[f"{ids}_ids"] = draft.given(
                ids, (batch, length), Recipe("integers", 0, 0, rows - 1), "int32"
            )
    args["mask"] = draft.given("mask", (batch, length), Recipe("full"), "int32")
    draft.call_many(2 + draft["sum"], **args, **draft.pick("epsilon"))


def _matrices(draft: Draft, batch: tuple[int, ...]) -> dict[str, Any]:
    shapes = {"A": (draft["m"], draft["k"]), "B": (draft["k"], draft["n"])}
    args = draft.pick("transA", "transB", "alpha")
    for side, shape in shapes.items():
        rows, columns = shape[::-1] if draft[f"trans{side}"] else shape
        swapped = bool(batch and draft[f"transBatch{side}"])
        whole = (rows, *batch, columns) if swapped else (*batch, rows, columns)
        args[side] = (draft.operand if side == "A" else draft.weight)(side.lower(), whole)
        args |= {f"transBatch{side}": 1} if swapped else {}
    return args


def _matmul(draft: Draft) -> None:
    draft.call(**_matrices(draft, draft["batch"]))


def _gemm(draft: Draft) -> None:
    keys = ("activation_alpha", "activation_beta")
    settings = dict(zip(keys, _ACTIVATIONS[draft["activation"]], strict=False)) | draft.pick(
        "activation", "beta"
    )
    draft.call(**_matrices(draft, ()), **parameters(draft, [draft["n"]], "C"), **settings)


def _conv(draft: Draft) -> None:
    call = convolution.geometry(draft)
    args: dict[str, Any] = {"X": draft.operand("x", call.input), "W": draft.weight("w", call.weight)}
    if draft["bias"]:
        args |= parameters(draft, [call.out_channels], "B")
    if numbers := _ACTIVATIONS.get(draft["activation"], (-0.5, 2.0)):
        args["activation_params"] = numbers
    if draft["addend"]:
        axes = zip(
            call.input[2:], call.weight[2:], call.stride, call.dilation, call.before, call.after, strict=True
        )
        extents = [(n + before + after - (k - 1) * d - 1) // s + 1 for n, k, s, d, before, after in axes]
        args["Z"] = draft.given("z", (call.input[0], call.out_channels, *extents), ORDINARY)
    draft.call(**args, **convolution.onnx_attributes(draft, call), **draft.pick("activation"))


_ON, _OFF = (True, False), (False, True)
_EPSILON = {"epsilon": (None, 1e-5, 0.01)}
_SKIP = _EPSILON | {"sum": _OFF, "bias": _OFF, "shared_skip": _OFF}
_EMBEDDING = _EPSILON | {"segment_ids": _ON, "position_ids": _OFF, "sum": _OFF}
_GATED_NORM = _EPSILON | {"heads": (1, 3), "activation": (None, "sigmoid")}
_TRANSPOSED = {"transA": (0, 1), "transB": (0, 1), "alpha": (None, 0.125, -3.0)}
_MATMUL = _TRANSPOSED | {"batch": ((2,), (), (2, 3)), "transBatchA": _OFF, "transBatchB": _OFF}
_GEMM = _TRANSPOSED | {"activation": tuple(_ACTIVATIONS), "C": _ON, "beta": (None, 0.5)}
_IMAGE, _WINDOWS = convolution.space(2)
_CONV = _WINDOWS | {"activation": (*_ACTIVATIONS, "Clip"), "addend": _OFF, "auto_pad": (None,)}

FAMILY = Family(
    "fused",
    (
        runtime_form("SkipLayerNormalization", _skip_norm, TOKENS, _SKIP | {"beta": _ON}, NORMALISED, 1),
        runtime_form("SkipSimplifiedLayerNormalization", _skip_norm, TOKENS, _SKIP, NORMALISED, 1),
        runtime_form(
            "SimplifiedLayerNormalization",
            _rms_norm,
            TOKENS,
            _EPSILON | {"axis": (-1, 1)},
            NORMALISED,
            domain="",
        ),
        runtime_form("EmbedLayerNormalization", _embedding, TOKENS, _EMBEDDING, NORMALISED),
        runtime_form("GatedRMSNorm", _gated_norm, TOKENS, _GATED_NORM, NORMALISED, 0.2),
        runtime_form("Gelu", _gelu, TOKENS, {}, _GATED, 0.2),
        runtime_form("BiasGelu", _gelu, TOKENS, {}, _GATED),
        runtime_form("FastGelu", _gelu, TOKENS, {"bias": _ON}, _GATED),
        runtime_form("QuickGelu", _gelu, TOKENS, {"alpha": (None, 1.0, -0.5)}, _GATED, 0.2),
        runtime_form("FusedMatMul", _matmul, PRODUCT, _MATMUL, FILTERED),
        runtime_form("FusedGemm", _gemm, PRODUCT, _GEMM, _SUMMED),
        runtime_form("FusedConv", _conv, _IMAGE, _CONV, _SUMMED),
    ),
)
