"""Remedies for a runtime that computes some integer operators in float32, and so loses digits.

They rely only on exact addition, subtraction and multiplication, and on the sign of a number.
Such a runtime gets each added node right on its own, so the repaired model passes `verify`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from ..._dialects import Tag
from ..._dialects.onnx import tagged
from ..._program import dtypes
from .draft import NodeDraft, Term, by_operator, remedy, require

_BYTES = {"int32": 4, "int64": 8}
_LIMB = 256
_SIGNED = {"uint32": "int32", "uint64": "int64"}
_ORDERING = "ArgMax ArgMin Clip Max Min ReduceMax ReduceMin TopK"
_UNDERSHOOT = 1 - 2.0**-20  # outweighs the roundings of an estimate


def _pair(draft: NodeDraft) -> tuple[Term, Term]:
    require(len(draft.inputs) == 2 and draft.inputs[0].dtype in _BYTES)
    return draft.inputs[0], draft.inputs[1]


def _sign(x: Term) -> Term:
    return 1 - 2 * (x < 0).cast(x.dtype)


def _estimate(a: Term, b: Term | float) -> Term:
    """An estimate of a / b that has some 19 correct bits, and whose magnitude is never too large."""
    return (a.cast("float32") * _UNDERSHOOT / b).cast(a.dtype)


def _quotient(a: Term, b: Term) -> Term:
    """The exact quotient. Each estimate divides the remainder so far, and signs decide the last unit."""
    divisor = b.cast("float32")
    quotient = _estimate(a, divisor)
    for _ in range(_BYTES[a.dtype] // 2 - 1):
        quotient = quotient + _estimate(a - quotient * b, divisor)
    unit = _sign(a) * _sign(b)
    beyond = (a - quotient * b - unit * b) * _sign(a)
    return quotient + (~(beyond < 0)).cast(a.dtype) * unit


def _remainder(draft: NodeDraft) -> Term:
    a, b = _pair(draft)
    rest = a - _quotient(a, b) * b
    if draft.attribute("fmod"):
        return rest
    return rest + (((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))).cast(a.dtype) * b


def _less(a: Term, b: Term) -> Term:
    opposed = (a < 0) ^ (b < 0)  # only then can the difference overflow
    return (opposed & (a < 0)) | (~opposed & (a - b < 0))


def _select(a: Term, b: Term, first: Term) -> Term:
    return b + first.cast(a.dtype) * (a - b)


def _where(draft: NodeDraft) -> Term:
    condition, yes, no = draft.inputs
    require(yes.dtype in _BYTES)
    return yes * condition.cast(yes.dtype) + no * (~condition).cast(yes.dtype)


def _power(draft: NodeDraft) -> Term:
    """Square and multiply. Beyond six bits of the exponent, only the powers of 0, 1 and -1 fit any type."""
    base, exponent = draft.inputs
    require(base.dtype in _BYTES)
    require(dtypes.is_integer(exponent.dtype) or all(each.is_integer() for each in draft.listed(exponent)))
    exponent = exponent.cast("int64")
    rest = abs(exponent)
    rest = (rest > 63).choose(rest - (rest - 62) / 2 * 2, rest).cast(base.dtype)
    known = draft.known(rest)

    def or_one(flag: Term) -> Term:
        """The base where the flag is 1. It meets no scalar, which some runtimes would add as a float."""
        return draft.op("Add", base * flag, 1 - flag)

    result = ((exponent > -1) | ((base > -2) & (base < 2))).cast(base.dtype)
    for bit in range(6 if known is None else max(int(known.max(initial=1)).bit_length(), 1)):
        if bit:
            base = base * or_one((rest > 0).cast(base.dtype))  # no square that is not needed
        half = rest / 2
        result, rest = result * or_one(rest - half * 2), half
    return result


def _shift(draft: NodeDraft) -> Term:
    x, places = draft.inputs
    require(x.dtype in ("uint8", "uint16", "uint32"))
    bits = dtypes.integer_range(x.dtype)[1].bit_length()
    wide = "int64" if bits == 32 else "int32"
    powers = draft.constant([2**place for place in range(bits + 1)], wide)
    places = places.cast(wide).clamped(None, bits)
    if draft.attribute("direction") == "RIGHT":
        return (x.cast(wide) / powers.then("Gather", places)).cast(x.dtype)
    kept = x.cast(wide).then("Mod", powers.then("Gather", bits - places))
    return (kept * powers.then("Gather", places)).cast(x.dtype)


def _as_signed(draft: NodeDraft) -> list[Term]:
    """Flipping the top bit turns the order of unsigned integers into that of signed ones, and back."""
    unsigned = draft.inputs[0].dtype
    require(unsigned in _SIGNED)
    least, most = dtypes.integer_range(signed := _SIGNED[unsigned])

    def flipped(x: Term) -> Term:
        negative = (x < 0).cast(signed)
        return x + negative * most + negative + (1 - negative) * least

    inputs = [flipped(x.cast(signed)) if x and x.dtype == unsigned else x for x in draft.inputs]
    variables = [result.variable for result in draft.signature.outputs]
    return [
        flipped(result).cast(unsigned) if variable == draft.signature.inputs[0].variable else result
        for result, variable in zip(draft.again_all(*inputs), variables, strict=False)
    ]


def _of_pair(function: Callable[[Term, Term], Term]) -> Callable[[NodeDraft], Term]:
    return lambda draft: function(*_pair(draft))


def _limbs(x: Term) -> list[Term]:
    """Split `x` into digits of about a byte, lowest first: x is the sum of limb[i] * 256**i."""
    require(x.dtype in _BYTES)
    limbs = []
    for place in range(_BYTES[x.dtype] - 1, 0, -1):
        limbs.append(_estimate(x, float(_LIMB**place)))
        x = x - limbs[-1] * _LIMB**place
    return [x, *reversed(limbs)]


def _joined(limbs: Sequence[Term]) -> Term:
    return reduce(lambda high, low: high * _LIMB + low, reversed(limbs))


def _product_in_limbs(draft: NodeDraft) -> Term:
    left, right = map(_limbs, _pair(draft))
    places = range(len(left))  # higher ones wrap away
    products = [[draft.again(left[low], right[place - low]) for low in range(place + 1)] for place in places]
    return _joined([reduce(Term.__add__, terms) for terms in products])


def _linear_in_limbs(draft: NodeDraft) -> Term:
    require(draft.attribute("reduction", "none") in ("none", "add"))
    inputs, limbs = draft.inputs, {index: _limbs(x) for index, x in draft.carried.items()}
    require(limbs)
    layers = [dict(zip(limbs, layer, strict=True)) for layer in zip(*limbs.values(), strict=True)]
    return _joined([draft.again(*(layer.get(i, x) for i, x in enumerate(inputs))) for layer in layers])


REMEDIES = (
    remedy(
        "order the integers as signed ones", 15, _as_signed, {*tagged(Tag.COMPARISON), *_ORDERING.split()}
    ),
    by_operator(
        "correct the integer result by exact steps",
        20,
        {
            "Div": _of_pair(_quotient),
            "Mod": _remainder,
            "Pow": _power,
            "BitShift": _shift,
            "Where": _where,
            "Equal": _of_pair(lambda a, b: (a - b).equals(0)),
            "Less": _of_pair(_less),
            "Greater": _of_pair(lambda a, b: _less(b, a)),
            "LessOrEqual": _of_pair(lambda a, b: ~_less(b, a)),
            "GreaterOrEqual": _of_pair(lambda a, b: ~_less(a, b)),
            "Min": _of_pair(lambda a, b: _select(a, b, _less(a, b))),
            "Max": _of_pair(lambda a, b: _select(a, b, _less(b, a))),
        },
    ),
    remedy(
        "work on integers a byte at a time", 40, _linear_in_limbs, tagged(Tag.MOVES) | {"CumSum", "ReduceSum"}
    ),
    remedy("multiply integers a byte at a time", 60, _product_in_limbs, ["MatMul", "Mul"]),
)
