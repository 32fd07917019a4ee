"""Remedies that express ONNX Runtime's fused operators by standard ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .draft import NodeDraft, Rewrite, Term, by_operator, require


def _plus(x: Term, *others: Term | None) -> Term:
    return sum(filter(None, others), x)


def _normalised(draft: NodeDraft, x: Term, axes: Sequence[int], centre: bool) -> tuple[Term, Term, Term]:
    """The normalised values, their mean, and the factor that they were scaled by."""
    mean = x.then("ReduceMean", axes=axes)
    x = x - mean if centre else x
    factor = 1 / ((x * x).then("ReduceMean", axes=axes) + draft.attribute("epsilon")).then("Sqrt")
    return x * factor, mean.cast("float32"), factor


def _rms_norm(draft: NodeDraft) -> list[Term]:
    x, scale = draft.inputs
    unit, _, factor = _normalised(
        draft, x.cast(scale.dtype), range(draft.attribute("axis") % x.rank, x.rank), False
    )
    return [unit * scale, factor.cast("float32")]


def _skip_norm(draft: NodeDraft) -> list[Term]:
    x, skip, gamma, *beta, bias = draft.inputs  # only the kind that centres has a beta
    total = _plus(x, skip, bias)
    unit, mean, factor = _normalised(draft, total, (x.rank - 1,), bool(beta))
    return [_plus(unit * gamma, *beta), mean, factor.cast("float32"), total]


def _gelu(draft: NodeDraft) -> Term:
    x = _plus(*draft.inputs)
    if draft.node.op == "QuickGelu":
        return x * (x * draft.attribute("alpha")).then("Sigmoid")
    if draft.node.op == "FastGelu":
        return x * (x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi)).then("Sigmoid")
    return x * 0.5 * (1 + (x * math.sqrt(0.5)).then("Erf"))


def _matmul(draft: NodeDraft) -> Term:
    require(not draft.attribute("transBatchA") and not draft.attribute("transBatchB"))
    a, b = (
        x.swapped(-1, -2, x.rank) if x.rank > 1 and draft.attribute(key) else x
        for x, key in zip(draft.inputs, ("transA", "transB"), strict=True)
    )
    return draft.op("Mul", a.then("MatMul", b), draft.attribute("alpha"))


def _low_bit_matmul(draft: NodeDraft) -> Term:
    """The weights stay packed in the file, and the graph unpacks them."""
    a, packed, scales, zeros, groups, bias = draft.inputs
    terms, columns, bits, block = map(draft.attribute, ("K", "N", "bits", "block_size"))
    require(bits in (2, 4, 8) and not draft.node.args.get("weight_prepacked"))

    def by_column(x: Term) -> Term:
        if x.dtype != "uint8":
            return x.cast(a.dtype).then("Reshape", (columns, -1))
        shifts = [2.0**-shift for shift in range(0, 8, bits)]
        high = (x.cast("float32").then("Reshape", (columns, -1, 1)) * shifts).then("Floor")
        return (
            (high - (high * 2.0**-bits).then("Floor") * 2**bits).then("Reshape", (columns, -1)).cast(a.dtype)
        )

    places = groups.slice(0, 0, terms) if groups else draft.places(draft.constant(terms)) / block
    zero = by_column(zeros).then("Gather", places, axis=1) if zeros else 2 ** (bits - 1)
    weight = (by_column(packed).slice(1, 0, terms) - zero) * by_column(scales).then("Gather", places, axis=1)
    return _plus(a.then("MatMul", weight.then("Transpose")), bias)


_CONTRIB: dict[str, Rewrite] = {
    "SkipLayerNormalization SkipSimplifiedLayerNormalization": _skip_norm,
    "Gelu BiasGelu FastGelu QuickGelu": _gelu,
    "FusedMatMul TransposeMatMul": _matmul,
    "MatMulNBits": _low_bit_matmul,
}

REMEDIES = (
    by_operator(
        "use standard operators",
        14,
        {
            "SimplifiedLayerNormalization": _rms_norm,
            **{f"com.microsoft.{op}": rewrite for ops, rewrite in _CONTRIB.items() for op in ops.split()},
        },
        widen=True,
    ),
)
