"""Remedies that express a quantised operator by plain arithmetic, or give it other integers."""

from __future__ import annotations

import math
from typing import Any

from ..._program import Symbol, dtypes
from .draft import NodeDraft, Term, by_operator, remedy, require

_EXACT_SUM = 2**22  # float32 holds such a sum exactly, with room for a kernel that rounds on the way
# The positions of a product's two operands, each with that of its zero point.
_FACTORS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), ((0, 2), (1, 3))),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv"), ((0, 2), (3, 5))),
}


def _named_type(draft: NodeDraft, key: str, default: str) -> str:
    given = draft.attribute(key)
    return given.name if isinstance(given, Symbol) else default


def _aligned(parameter: Term, dtype: str, axis: int, rank: int) -> Term:
    """A scale or a zero point in this dtype, shaped to broadcast along an axis if it is a vector."""
    if parameter.shape == (1,):
        return parameter.cast(dtype).then("Reshape", ())
    return parameter.cast(dtype).along(axis, rank) if parameter.rank == 1 else parameter.cast(dtype)


def _spread(draft: NodeDraft, parameter: Term | None, dtype: str) -> Any:
    """A quantiser's scale or zero point, for each element of its operand."""
    x, axis, block = draft.inputs[0], draft.attribute("axis", 0), draft.attribute("block_size")
    if parameter and block:
        blocks = draft.places(draft.count(x, axis)) / block
        return parameter.cast(dtype).then("Gather", blocks, axis=axis % x.rank)
    return _aligned(parameter, dtype, axis, x.rank) if parameter else 0


def _to_integers(real: Term, zero: Any, dtype: str) -> Term:
    whole = real.clamped(-(2**20), 2**20).then("Round") + zero
    return whole.clamped(*dtypes.integer_range(dtype)).cast("int32").cast(dtype)


def _quantise(draft: NodeDraft) -> Term:
    x, scale, zero = draft.inputs
    dtype = _named_type(draft, "output_dtype", zero.dtype if zero else "uint8")
    held = _named_type(draft, "precision", scale.dtype)
    real = (x.cast(held) / _spread(draft, scale, held)).cast("float32")
    if dtypes.is_integer(dtype):
        return _to_integers(real, _spread(draft, zero, "float32"), dtype)
    shifted: Term = real + _spread(draft, zero, "float32")
    return shifted.then("Cast", to=Symbol("dtype", dtype), saturate=draft.attribute("saturate"))


def _dequantise(draft: NodeDraft) -> Term:
    x, scale, zero = draft.inputs
    real: Term = (x.cast("float32") - _spread(draft, zero, "float32")) * _spread(draft, scale, "float32")
    return real.cast(_named_type(draft, "output_dtype", scale.dtype))


def _centred(x: Term, zero: Term | None, axis: int, dtype: str) -> Term:
    return x.cast(dtype) - _aligned(zero, dtype, axis, x.rank) if zero else x.cast(dtype)


def _integer_matmul(draft: NodeDraft) -> Term:
    a, b, a_zero, b_zero = draft.inputs
    return _centred(a, a_zero, -2, "int32").then("MatMul", _centred(b, b_zero, -1, "int32"))


def _integer_convolution(draft: NodeDraft) -> Term:
    """Convolve in float32, with so few bits of the weights at a time that each sum is exact."""
    x, w, x_zero, w_zero = draft.inputs
    terms = math.prod(map(w.fixed, range(1, w.rank)))
    bits = (_EXACT_SUM // (256 * max(terms, 1))).bit_length() - 1
    require(bits > 0)
    image, rest = _centred(x, x_zero, 0, "float32"), _centred(w, w_zero, 0, "float32")

    def convolved(rest: Term, left: int) -> Term:
        high = (rest * 2.0**-bits).then("Floor")
        digit = rest - high * 2**bits if left > bits else rest
        low = (image.then("Conv", digit, **draft.attributes) + 0.5).then("Floor").cast("int32")
        return convolved(high, left - bits) * 2**bits + low if left > bits else low

    return convolved(rest, 8)


def _requantised(draft: NodeDraft) -> Term:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero, *bias = draft.inputs
    rank = max(a.rank, b.rank)
    op, axis = ("ConvInteger", 1) if draft.node.op == "QLinearConv" else ("MatMulInteger", -1)
    total = draft.op(op, a, b, a_zero, b_zero, **draft.attributes)
    total = total + bias[0].by_channel(rank) if any(bias) else total
    first, second, last, zero = (
        _aligned(parameter, "float32", along, rank)
        for parameter, along in ((a_scale, -2), (b_scale, axis), (y_scale, 0), (y_zero, 0))
    )
    return _to_integers(total.cast("float32") * (first * second / last), zero, y_zero.dtype)


def _unsigned(draft: NodeDraft) -> Term:
    """Add 128 to signed weights and their zero point. Some processors saturate on mixed signs only."""
    inputs, ((first, _), (second, zero)) = draft.inputs, _FACTORS[draft.node.op]
    require((inputs[first].dtype, inputs[second].dtype) == ("uint8", "int8"))
    for index in (second, zero):
        inputs[index] = ((inputs[index] or draft.constant(0, "int8")).cast("int32") + 128).cast("uint8")
    return draft.again(*inputs)


REMEDIES = (
    remedy("make the weights unsigned", 6, _unsigned, _FACTORS),
    by_operator(
        "spell out the quantised arithmetic",
        17,
        {
            "QuantizeLinear": _quantise,
            "DequantizeLinear": _dequantise,
            "MatMulInteger": _integer_matmul,
            "ConvInteger": _integer_convolution,
            "QLinearMatMul QLinearConv": _requantised,
        },
    ),
)
