"""Remedies that express an elementwise operator by a formula that neither overflows nor cancels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

from ..._program import dtypes
from .draft import NodeDraft, Rewrite, Term, by_operator, require

_TERMS = range(16)
_ASINH = [(-1) ** n * math.comb(2 * n, n) / 4**n / (2 * n + 1) for n in _TERMS]
_ATANH = [1 / (2 * n + 1) for n in _TERMS]
_ATAN = [(-1) ** n / (2 * n + 1) for n in _TERMS]
_SINH = [1 / math.factorial(2 * n + 1) for n in _TERMS]


def _roundoff(x: Term) -> float:
    require(dtypes.is_float(x.dtype))
    return dtypes.float_format(x.dtype).roundoff


def _odd(x: Term, series: Sequence[float], of_size: Callable[[Term], Term]) -> Term:
    """An odd function: its Taylor series near zero, where a closed form cancels, else `of_size(|x|)`."""
    series = series if x.dtype == "float64" else series[: len(series) // 2]
    reach = min((_roundoff(x) / abs(series[-1])) ** (1 / (2 * len(series) - 2)), 1.0)
    square, total = x * x, x.builder.constant(series[-1], x.dtype)
    for coefficient in reversed(series[:-1]):
        total = total * square + coefficient
    far = of_size(abs(x))
    return (abs(x) < reach).choose(x * total, (x < 0).choose(-far, far))


def _inverse_hyperbolic(x: Term, root: Term) -> Term:
    """log(x + root), without overflow for huge x, where root is about x."""
    huge = x > _roundoff(x) ** -0.5
    return huge.choose(x.then("Log") + math.log(2), (x + root).then("Log"))


def _asinh(x: Term) -> Term:
    return _odd(x, _ASINH, lambda size: _inverse_hyperbolic(size, (size * size + 1).then("Sqrt")))


def _acosh(x: Term) -> Term:
    return _inverse_hyperbolic(x, (x - 1).then("Sqrt") * (x + 1).then("Sqrt"))


def _half_exp(x: Term) -> Term:
    root = (x * 0.5).then("Exp")
    return (root * 0.5) * root


def _sinh(x: Term) -> Term:
    return _odd(x, _SINH, lambda size: _half_exp(size) - _half_exp(-size))


def _log1p(x: Term) -> Term:
    """log(1 + x), for x from -0.5 to 1."""
    return 2 * _atanh(x / (x + 2))


def _atanh(x: Term) -> Term:
    return _odd(x, _ATANH, lambda size: ((1 + size) / (1 - size)).then("Log") * 0.5)


def _atan(x: Term) -> Term:
    size = abs(x)
    tangent = (size > 1).choose(1 / size.clamped(1, None), size)
    for _ in range(2):  # of half the angle
        tangent = tangent / (1 + (tangent * tangent + 1).then("Sqrt"))
    angle = 4 * _odd(tangent, _ATAN, lambda size: size)
    angle = (size > 1).choose(math.pi / 2 - angle, angle)
    return (x < 0).choose(-angle, angle)


def _log_of_successor(x: Term) -> Term:
    return (abs(x) < 0.5).choose(_log1p(x.clamped(-0.5, 0.5)), (x + 1).then("Log"))


def _expm1(x: Term) -> Term:
    """exp(x) - 1."""
    half = x.clamped(-1, 1) * 0.5
    return (abs(x) > 1).choose(x.then("Exp") - 1, 2 * half.then("Exp") * _sinh(half))


def _tanh(x: Term) -> Term:
    shortfall = _expm1(abs(x) * -2)
    negative = shortfall / (shortfall + 2)
    return (x < 0).choose(negative, -negative)


def _sigmoid(x: Term) -> Term:
    small = (-abs(x)).then("Exp")
    return (x < 0).choose(small, 1) / (small + 1)


def _softplus(x: Term) -> Term:
    return (x < 0).choose(0, x) + _log1p((-abs(x)).then("Exp"))


def _round(x: Term) -> Term:
    low = x.then("Floor")
    odd = low - (low * 0.5).then("Floor") * 2 > 0
    return ((x - low > 0.5) | (odd & (x - low).equals(0.5))).choose(low + 1, low)


def _clip(draft: NodeDraft) -> Term:
    x: Term = draft.inputs[0]
    given = draft.inputs[1:]
    low, high = given or (draft.attribute("min"), draft.attribute("max"))
    return x.clamped(low, high)


def _extreme(draft: NodeDraft, beats: Callable[[Term, Term], Term]) -> Term:
    def better(a: Term, b: Term) -> Term:
        wins = beats(a, b) | a.then("IsNaN") if dtypes.is_float(a.dtype) else beats(a, b)
        return wins.choose(a, b)

    return reduce(better, draft.inputs)


def _floored_mod(draft: NodeDraft) -> Term:
    a, b = draft.inputs
    if dtypes.is_integer(a.dtype):
        rest = a - a / b * b
    else:  # on magnitudes, the two kinds of remainder agree
        size = abs(a).then("Mod", abs(b), fmod=1)
        rest = (a < 0).choose(-size, size)
    if draft.attribute("fmod"):
        return rest
    return (((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))).choose(rest + b, rest)


def _power(draft: NodeDraft) -> Term:
    """The kernel gets the base's magnitude, and an exponent of its type. The sign goes by parity."""
    base, exponent = draft.inputs
    require(dtypes.is_float(base.dtype))
    exponent = exponent.cast(base.dtype)
    size, half = draft.again(abs(base), exponent), exponent * 0.5
    fraction = half - half.then("Floor")
    signed = (fraction.equals(0.5) & ((base < 0) | (1 / base < 0))).choose(-size, size)
    undefined = (base < 0) & ~base.then("IsInf") & (exponent > exponent.then("Floor"))
    return undefined.choose(math.nan, signed)


def _is_infinite(draft: NodeDraft) -> Term:
    (x,) = draft.inputs
    largest = dtypes.float_format(x.dtype).largest
    above, below = (
        largest if draft.attribute(f"detect_{sign}") else math.inf for sign in ("positive", "negative")
    )
    return (x > above) | (x < -below)


def _of(function: Callable[..., Term]) -> Rewrite:
    return lambda draft: function(*draft.inputs)


def _below_zero(branch: Callable[[NodeDraft, Term], Term]) -> Rewrite:
    return lambda draft: (draft.inputs[0] < 0).choose(branch(draft, draft.inputs[0]), draft.inputs[0])


_elu = _below_zero(lambda draft, x: _expm1(x) * draft.attribute("alpha"))

REMEDIES = (
    by_operator(
        "spell out the formula",
        12,
        {
            "Asinh": _of(_asinh),
            "Acosh": _of(_acosh),
            "Atanh": _of(_atanh),
            "Atan": _of(_atan),
            "Asin": _of(lambda x: 2 * _atan(x / (1 + ((1 - x) * (1 + x)).then("Sqrt")))),
            "Acos": _of(lambda x: 2 * _atan(((1 - x) / (1 + x)).then("Sqrt"))),
            "Log1p": _of(_log_of_successor),
            "Expm1": _of(_expm1),
            "Pow": _power,
            "Sinh": _of(_sinh),
            "Cosh": _of(lambda x: _half_exp(x) + _half_exp(-x)),
            "Tanh": _of(_tanh),
            "Sigmoid": _of(_sigmoid),
            "Softplus": _of(_softplus),
            "Mish": _of(lambda x: x * _tanh(_softplus(x))),
            "Elu": _elu,
            "Selu": lambda draft: _elu(draft) * draft.attribute("gamma"),  # type: ignore[operator]
            "Celu": _below_zero(lambda d, x: _expm1(x / d.attribute("alpha")) * d.attribute("alpha")),
            "IsInf": _is_infinite,
            "IsNaN": _of(lambda x: ~((x < 1) | (x > 0))),
            "Neg": _of(lambda x: x * -1),
            "Abs": _of(lambda x: (x < 0).choose(0 - x, x + 0)),
            "Sign": _of(lambda x: (x > 0).choose(1, (x < 0).choose(-1, x))),
            "Round": _of(_round),
            "Ceil": _of(lambda x: -(-x).then("Floor")),
            "Floor": _of(lambda x: -(-x).then("Ceil")),
            "Reciprocal": _of(lambda x: 1 / x),
            "Tan": _of(lambda x: x.then("Sin") / x.then("Cos")),
            "Clip": _clip,
            "Max": lambda draft: _extreme(draft, Term.__gt__),
            "Min": lambda draft: _extreme(draft, Term.__lt__),
            "Mod": _floored_mod,
            "Sum": lambda draft: reduce(Term.__add__, draft.inputs),
            "Mean": lambda draft: reduce(Term.__add__, draft.inputs) / len(draft.inputs),
            "Greater": _of(lambda a, b: b < a),
            "Less": _of(lambda a, b: b > a),
            "Xor": _of(lambda a, b: (a | b) & ~(a & b)),
            "Where": _of(lambda condition, yes, no: (~condition).choose(no, yes)),
        },
        widen=True,
    ),
)
