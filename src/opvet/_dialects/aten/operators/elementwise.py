"""Arithmetic, comparisons, logic, activations and special functions."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ...._program.operators import Tag
from ...choices import Picker
from ...contract import Trait
from ..arrays import tensors_in
from ..calls import AtenCall, Tensors
from ..infinities import limits
from ..preconditions import Unsafe
from ..registry import Args, declare, exact_without
from ..schema import AtenSignature

declare("gt lt ge le", Trait.EXACT, Tag.COMPARISON, family="compare")
declare("eq ne", Trait.EXACT, Tag.COMPARISON | Tag.TESTS_ZERO, family="compare")
declare("greater greater_equal less less_equal", Trait.EXACT, Tag.COMPARISON)
declare("not_equal", Trait.EXACT, Tag.COMPARISON | Tag.TESTS_ZERO)
declare("logical_and logical_or logical_xor logical_not", Trait.EXACT, Tag.TESTS_ZERO)
declare("isnan isinf isfinite isposinf isneginf isreal signbit", Trait.EXACT)
declare("floor ceil trunc fix negative positive copysign sign heaviside", Trait.EXACT)
declare("nextafter nan_to_num", Trait.EXACT, dtype_bound=True)
declare("neg", Trait.EXACT, Tag.WRAPS)
declare("round", Trait.STAGED, refine=exact_without("decimals"))

_BOUNDS = Trait.EXACT | Trait.BOUNDS
declare("maximum minimum", _BOUNDS, family="extremum")
declare("fmax fmin clamp clamp_min clamp_max clip relu6 hardtanh", _BOUNDS)
# PyTorch's notes on autograd give a convex function its least subgradient, and these two keep to that.
declare("relu", _BOUNDS, settled_at_kink=True)
declare("abs", tags=Tag.WRAPS, settled_at_kink=True)


def _arithmetic_traits(args: Args, traits: Trait) -> Trait:
    """A factor `alpha` adds a rounding, and a Python number may be rounded before it is used."""
    if args.get("alpha", 1) != 1:
        return traits | Trait.STAGED
    numbers = any(isinstance(arg, (int, float, complex)) and arg != 1 for arg in args.values())
    return traits if numbers else traits | Trait.BASIC


_arithmetic = partial(declare, traits=Trait.POINTWISE, refine=_arithmetic_traits, keeps_whole=True)
_arithmetic("add sub", tags=Tag.WRAPS, family="arithmetic", ieee=True)
_arithmetic("mul", tags=Tag.WRAPS | Tag.SCALES, family="arithmetic", ieee=True)
_arithmetic("rsub", tags=Tag.WRAPS)
declare("square addcmul", tags=Tag.WRAPS)


def _division_traits(args: Args, traits: Trait) -> Trait:
    """Truncation applies to the quotient as it is stored, so the quotient is rounded first."""
    return traits | {"floor": Trait.WHOLE, "trunc": Trait.STAGED}.get(
        args.get("rounding_mode", ""), Trait.NONE
    )


def _quotient_fits(args: Args) -> None:
    dividend, divisor = args.get("self"), args.get("other")
    if not isinstance(dividend, torch.Tensor) or dividend.dtype not in (torch.int32, torch.int64):
        return
    if isinstance(divisor, int) or (isinstance(divisor, torch.Tensor) and not divisor.is_floating_point()):
        traps = (dividend == torch.iinfo(dividend.dtype).min) & (divisor == -1)
        if traps.any():
            raise Unsafe("the least integer divided by −1 has no result")


def _magnitudes_fit(args: Args) -> None:
    for operand in (args["self"], args["other"]):
        if operand.dtype.is_signed and (operand == torch.iinfo(operand.dtype).min).any():
            raise Unsafe("the least integer has no magnitude of its own type")


def _stored_quotient(call: AtenCall, picker: Picker) -> Tensors:
    """A quotient just short of a whole number reaches it when it is stored, and is truncated after that."""
    if call.arg("rounding_mode") != "trunc" or not call.results[0].is_floating_point():
        return limits(call, picker)
    quotient = torch.true_divide(call.args["self"], call.args["other"])
    stored = [dtype for dtype in _STORED if torch.finfo(dtype).eps / 2 in (call.roundoff, 2.0**-24)]
    others = (quotient.to(dtype).to(quotient.dtype).trunc() for dtype in stored if call.roundoff >= 2.0**-24)
    return {0: call.one_of(picker, 0, *others)}


_STORED = (torch.float32, torch.float16, torch.bfloat16)
_QUOTIENT = Trait.POINTWISE | Trait.DIVIDES
_division = partial(declare, tags=Tag.DIVISION, check=_quotient_fits, refine=_division_traits)
_division(
    "div", _QUOTIENT, tags=Tag.DIVISION | Tag.SCALES, family="arithmetic", ieee=True, choices=_stored_quotient
)
_division("divide", _QUOTIENT, choices=_stored_quotient)
_division("floor_divide", Trait.POINTWISE | Trait.WHOLE)
_division("fmod", Trait.POINTWISE, ieee=True)
_division("remainder", Trait.POINTWISE)
declare("true_divide", _QUOTIENT, Tag.SCALES)
declare("gcd lcm", check=_magnitudes_fit)
declare("bitwise_left_shift bitwise_right_shift __lshift__ __rshift__ ldexp", restricted=("other",))


def _root_or_power(call: AtenCall, picker: Picker) -> Tensors:
    """For an exponent of ±0.5 some kernels take a square root, which is NaN at −∞. C's `pow` is not."""
    base, power = call.args["self"], call.arg("exponent")
    is_root = isinstance(power, float) and abs(power) == 0.5
    if is_root and torch.is_tensor(base) and base.is_floating_point() and base.isinf().any():
        return {0: call.one_of(picker, 0, torch.where(base.isneginf(), base.abs() ** power, call.results[0]))}
    return limits(call, picker)


declare("pow", Trait.POINTWISE, Tag.WRAPS, choices=_root_or_power)
declare("hypot", Trait.POINTWISE)
declare("sqrt log log2 log10 tan", ieee=True)
declare("sin cos", Trait.CIRCULAR, ieee=True)
declare("asin acos atan arcsin arccos arctan arctan2", Trait.CIRCULAR)
declare("atan2", Trait.CIRCULAR | Trait.POINTWISE)


def _gated(declared: AtenSignature, args: Args) -> torch.Tensor:
    """In two steps, since backward kernels take the gate's slope from the sigmoid as it was stored."""
    if not args["self"].requires_grad:
        return declared.overload(**args)  # type: ignore[no-any-return]
    values, gate = args["self"].chunk(2, args.get("dim", -1))
    return values * gate.sigmoid()  # type: ignore[no-any-return]


declare("glu", Trait.APPROXIMATED, meaning=_gated)
declare("tanh sigmoid erf gelu silu", Trait.APPROXIMATED)
declare("erfc log_sigmoid", Trait.POINTWISE)  # these exist to keep the digits of results near 0
declare("tanh_backward sigmoid_backward gelu_backward silu_backward mish_backward", Trait.APPROXIMATED)
declare("mish softplus", Trait.APPROXIMATED | Trait.STAGED)
declare("logit celu elu selu hardswish hardsigmoid softshrink", Trait.STAGED)


def _series(args: Args) -> int:
    """A special function is summed from a series, a continued fraction or a recurrence. Each step rounds."""
    return 64


def _modest_degree(args: Args) -> None:
    degrees = torch.as_tensor(args["n"]).double()
    if not (degrees.abs() <= 10_000).all():  # each degree is a turn of a loop, and NaN is none at all
        raise Unsafe("the degree is no modest number")


_special = partial(declare, tags=Tag.SPECIAL_FUNCTION, terms=_series)
_special("special_* digamma polygamma lgamma i0")
_special("igamma igammac special_gammainc special_gammaincc special_zeta", Trait.POINTWISE)
_polynomial = partial(_special, check=_modest_degree, counts=("n",))
_polynomial("special_*_polynomial_*", Trait.POINTWISE)
# Beyond the first degrees it is cos(n·acos x), whose error is absolute.
_polynomial("special_*chebyshev_polynomial_*", Trait.POINTWISE | Trait.APPROXIMATED)
_special("special_expit special_erf special_erfc special_ndtr special_logsumexp", Trait.APPROXIMATED)
_special("special_entr", Trait.STAGED)
_special("mvlgamma", Trait.STAGED, restricted=("self",))
_special("special_softmax", Trait.NORMALISES, tags=Tag.SPECIAL_FUNCTION | Tag.SOFTMAX)
_special(
    "special_log_softmax", Trait.NORMALISES | Trait.APPROXIMATED, tags=Tag.SPECIAL_FUNCTION | Tag.SOFTMAX
)
declare("erfinv", terms=_series)
declare("sinc", Trait.STAGED, Tag.SPECIAL_FUNCTION)


def _hyperbolic(declared: AtenSignature, args: Args) -> Any:
    """The CPU's vector kernels overflow with the exponential, while half of it is still finite."""
    sizes = [None if each.is_complex() else each.detach().double().abs() for each in tensors_in(args["self"])]
    returned = declared.overload(**args)
    results = tensors_in(args.get("out", args["self"]) if returned is None else returned)
    for size, result in zip(sizes, results, strict=True):
        if size is not None and result.isinf().any():
            root, values = (size / 2).exp(), result.data
            values.copy_(torch.where(values.isinf(), values.sign() * root * (root / 2), values))
    return returned


declare("sinh cosh", meaning=_hyperbolic)
