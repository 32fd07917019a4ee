"""Arithmetic, activations and other functions of each element."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ..._program import Recipe, dtypes
from ..._program.recipes import OVERFLOWING
from ..draft import Draft
from ..form import (
    EVERY_DTYPE,
    FLOATS,
    INTEGERS,
    MAGNITUDES,
    MAPPED,
    NUMBERS,
    ORDINARY,
    POSITIVE,
    SUMMED,
    Data,
    Family,
    Form,
)
from .axes import ALONG, ELEMENTS, PLACES, RANKS, along, elements, with_extent
from .operands import BROADCAST, MIXED, SCALAR, pair

Attributes = Mapping[str, Sequence[Any]]

ALIKE = {"past 2^16": 0.4}
"""Elementwise kernels share the code that walks their operands, so each needs fewer long cases."""

_SHAPING = frozenset({*MIXED, *SCALAR, "opset"})  # attributes that shape the case, and are not passed on
_SIGNED = tuple(dtype for dtype in NUMBERS if not dtype.startswith("u"))
_ONNX_INTEGERS = (*INTEGERS, "uint32", "uint64", "uint16")
_DIVISOR = Recipe("spread", 0, 2, 9)  # an integer divided by 0, or the least one by -1, may trap
_SHIFT = Recipe("integers", 0, 0, 6)

# The sine of a huge number, or the remainder of a huge quotient, has no correct digits to check.
_MODERATE = replace(
    MAPPED, avoid=frozenset({"huge", "extremes", "all magnitudes", "every kind", "subnormal"})
)
_ABOVE_ZERO = replace(MAPPED, usual=(Recipe("uniform", 0, 0.01, 30), *MAPPED.usual))
_WITHIN_ONE = Data((Recipe("uniform", 0, -0.99, 0.99), *MAPPED.usual))
_ROUNDED = replace(MAPPED, first=("every kind", "halves"))
_PRODUCTS = replace(MAPPED, avoid=OVERFLOWING | MAGNITUDES)  # for formulas with a product inside


def _attributes(draft: Draft) -> dict[str, Any]:
    return draft.pick(*(name for name in draft.point.settings if name not in _SHAPING | set(ELEMENTS)))


@cache
def onnx_inputs(op: str) -> list[str]:
    from onnx.defs import get_schema

    return [formal.name for formal in get_schema(op).inputs]


def unary(draft: Draft) -> None:
    name = "self" if draft.aten else onnx_inputs(draft.op)[0]
    draft.call(**{name: draft.operand("x", elements(draft))}, **_attributes(draft))


def binary(right: Recipe | None = None, second: str = "other") -> Callable[[Draft], None]:
    """Make a `write` function for two operands. `right` is the recipe of the second, for integers only."""

    def write(draft: Draft) -> None:
        names = ("self", second) if draft.aten else onnx_inputs(draft.op)
        operands = pair(draft, None if dtypes.is_float(draft.dtype) else right)
        draft.call(**dict(zip(names, operands, strict=True)), **_attributes(draft))

    return write


def _power(draft: Draft) -> None:
    """Whole exponents of any base, or any exponent of a positive base."""
    if not dtypes.is_float(draft.dtype):
        base, exponent = pair(draft, Recipe("integers", 0, 0, 3), Recipe("integers", 0, -5, 5))
    elif draft["whole"]:
        base, exponent = pair(draft, Recipe("integers", 0, -3, 4))
    else:
        base, exponent = pair(draft, left=POSITIVE)
    draft.call(**{"self": base, "exponent": exponent} if draft.aten else {"X": base, "Y": exponent})


def _mod(draft: Draft) -> None:
    a, b = pair(draft, _DIVISOR)
    draft.call(A=a, B=b, fmod=int(draft["fmod"] or dtypes.is_float(draft.dtype)))


def _prelu(draft: Draft) -> None:
    shape = (2, draft["rows"], *draft["between"], draft["length"])
    x, channels = draft.operand("x", shape), 1 if draft["shared"] else draft["rows"]
    if draft.aten:
        draft.call(self=x, weight=draft.parameter("slope", (channels,), ORDINARY))
    else:
        slope = shape[-1:] if draft["by_column"] else (channels, *[1] * (len(shape) - 2))
        draft.call(X=x, slope=draft.parameter("slope", slope, ORDINARY))


def _glu(draft: Draft) -> None:
    shape, axis = along(draft)
    draft.call(self=draft.operand("x", with_extent(shape, axis, 2 * shape[axis])), dim=axis)


def _ternary(*names: str) -> Callable[[Draft], None]:
    def write(draft: Draft) -> None:
        a, b = pair(draft)
        c = draft.given("c", elements(draft), Recipe("spread", 0, 0.25, 2))
        operands = {"data_0": (a, b, c)} if not names else dict(zip(names, (a, b, c), strict=True))
        draft.call(**operands, **_attributes(draft))

    return write


# ATen's name, ONNX's name, weight, dtypes, data
_FUNCTIONS: tuple[tuple[str, str, float, Sequence[str], Data], ...] = (
    ("relu", "Relu", 2, _SIGNED, MAPPED),
    ("sigmoid", "Sigmoid", 2, FLOATS, MAPPED),
    ("tanh", "Tanh", 2, FLOATS, MAPPED),
    ("silu", "", 3, FLOATS, MAPPED),
    ("exp", "Exp", 2, FLOATS, MAPPED),
    ("log", "Log", 1.5, FLOATS, _ABOVE_ZERO),
    ("sqrt", "Sqrt", 1.5, FLOATS, _ABOVE_ZERO),
    ("rsqrt", "", 1.5, FLOATS, _ABOVE_ZERO),
    ("erf", "Erf", 1, FLOATS, MAPPED),
    ("abs", "Abs", 1.5, NUMBERS, MAPPED),
    ("neg", "Neg", 1, _SIGNED, MAPPED),
    ("sign", "Sign", 1, NUMBERS, MAPPED),
    ("reciprocal", "Reciprocal", 1, FLOATS, MAPPED),
    ("round", "Round", 1.5, FLOATS, _ROUNDED),
    ("floor", "Floor", 1, FLOATS, _ROUNDED),
    ("ceil", "Ceil", 1, FLOATS, _ROUNDED),
    ("trunc", "", 0.7, FLOATS, _ROUNDED),
    ("frac", "", 0.4, FLOATS, _ROUNDED),
    ("sin", "Sin", 1, FLOATS, _MODERATE),
    ("cos", "Cos", 1, FLOATS, _MODERATE),
    ("tan", "Tan", 0.5, FLOATS, _MODERATE),
    ("asin", "Asin", 0.5, FLOATS, _WITHIN_ONE),
    ("acos", "Acos", 0.5, FLOATS, _WITHIN_ONE),
    ("atan", "Atan", 0.5, FLOATS, MAPPED),
    ("sinh", "Sinh", 0.5, FLOATS, MAPPED),
    ("cosh", "Cosh", 0.5, FLOATS, MAPPED),
    ("asinh", "Asinh", 0.5, FLOATS, MAPPED),
    ("acosh", "Acosh", 0.5, FLOATS, _ABOVE_ZERO),
    ("atanh", "Atanh", 0.5, FLOATS, _WITHIN_ONE),
    ("log1p", "", 0.7, FLOATS, replace(_ABOVE_ZERO, first=("tiny",))),
    ("expm1", "", 0.7, FLOATS, replace(MAPPED, first=("tiny",))),
    ("log2", "", 0.5, FLOATS, _ABOVE_ZERO),
    ("log10", "", 0.4, FLOATS, _ABOVE_ZERO),
    ("exp2", "", 0.4, FLOATS, MAPPED),
    ("erfc", "", 0.4, FLOATS, MAPPED),
    ("erfinv", "", 0.4, FLOATS, _WITHIN_ONE),
    ("hardswish", "HardSwish", 1, FLOATS, MAPPED),
    ("hardsigmoid", "", 0.7, FLOATS, MAPPED),
    ("mish", "Mish", 0.7, FLOATS, MAPPED),
    ("log_sigmoid", "", 0.7, FLOATS, MAPPED),
    ("", "Softplus", 1, FLOATS, MAPPED),
    ("", "Softsign", 0.5, FLOATS, MAPPED),
    ("bitwise_not", "BitwiseNot", 0.4, INTEGERS, MAPPED),
)

_ALPHAS = (None, 0.5, 2.0)
_ACTIVATIONS: tuple[tuple[str, float, Attributes], ...] = (
    ("aten.gelu", 4, {"approximate": (None, "tanh")}),
    ("aten.leaky_relu", 1, {"negative_slope": (*_ALPHAS, -1.0)}),
    ("aten.elu", 1, {"alpha": _ALPHAS}),
    ("aten.celu", 0.4, {"alpha": _ALPHAS}),
    ("aten.softplus", 1, {"beta": _ALPHAS, "threshold": (None, 1.25)}),
    ("aten.hardtanh", 1, {"min_val": (None, 0.0, -3.0), "max_val": (None, 6.0)}),
    ("aten.threshold", 0.4, {"threshold": (0.0, 0.5, -1.0), "value": (0.0, 7.0)}),
    ("aten.softshrink", 0.3, {"lambd": _ALPHAS}),
    ("aten.nan_to_num", 0.4, {"nan": (None, 2.0), "posinf": (None, 9.0)}),
    ("Gelu", 1.5, {"approximate": (None, "tanh"), "opset": (20,)}),
    ("LeakyRelu", 1, {"alpha": (*_ALPHAS, -1.0)}),
    ("Elu", 0.8, {"alpha": (*_ALPHAS, -1.0)}),
    ("Celu", 0.6, {"alpha": _ALPHAS}),
    ("Selu", 0.6, {"alpha": _ALPHAS, "gamma": _ALPHAS}),
    ("HardSigmoid", 1, {"alpha": _ALPHAS, "beta": (None, 0.25, -1.0)}),
    ("ThresholdedRelu", 0.5, {"alpha": (*_ALPHAS, -1.0)}),
    ("Shrink", 0.5, {"lambd": _ALPHAS, "bias": _ALPHAS}),
)


def _unary_forms() -> Iterator[Form]:
    for aten, onnx, weight, types, data in _FUNCTIONS:
        for op in filter(None, (aten and f"aten.{aten}", onnx)):
            yield Form(op, unary, ELEMENTS, RANKS, types, data, weight)
    for op, weight, attributes in _ACTIVATIONS:
        types = FLOATS[:1] if op == "Celu" else FLOATS  # its schema has no other
        yield Form(op, unary, ELEMENTS, {**attributes, **RANKS}, types, MAPPED, weight)
    yield Form("aten.glu", _glu, ALONG, PLACES, FLOATS, _PRODUCTS, 0.7)
    slopes = {"shared": (False, True), "between": ((3,), (), (2, 2))}
    yield Form("aten.prelu", _prelu, ELEMENTS, slopes, FLOATS, MAPPED)
    yield Form("PRelu", _prelu, ELEMENTS, slopes | {"by_column": (False, True)}, FLOATS, MAPPED, 1.5)


def _form(
    op: str,
    write: Callable[[Draft], None],
    weight: float,
    attributes: Attributes,
    types: Sequence[str] = NUMBERS,
    data: Data = MAPPED,
) -> Form:
    return Form(op, write, ELEMENTS, attributes, types, data, weight, 1 if "scalar" in attributes else 2)


def _binary_forms() -> Iterator[Form]:
    alpha = {"alpha": (None, 2, -3)}
    rounding = {"rounding_mode": ("floor", "trunc")}
    whole = {"whole": (True, False)}
    for name, write, weight, own, types, data in (
        ("add", binary(), 8, alpha, EVERY_DTYPE, MAPPED),
        ("mul", binary(), 6, {}, EVERY_DTYPE, MAPPED),
        ("sub", binary(), 4, alpha, NUMBERS, MAPPED),
        ("div", binary(), 4, {}, NUMBERS, MAPPED),
        ("remainder", binary(_DIVISOR), 1.5, {}, NUMBERS, _MODERATE),
        ("fmod", binary(_DIVISOR), 1, {}, NUMBERS, _MODERATE),
    ):
        yield _form(f"aten.{name}.Tensor", write, weight, own | MIXED, types, data)
        scalar = f"aten.{name}.{'Scalar' if data is _MODERATE else 'Tensor'}"
        # A factor that float16 cannot hold, as a loss scale is, must not be rounded to the tensor's dtype.
        wide = {"scalar": (*SCALAR["scalar"], 2.0**17)} if name in ("mul", "div") else {}
        yield replace(_form(scalar, write, weight / 3, own | SCALAR | wide, types, data), name="scalar")
    yield _form("aten.div.Tensor_mode", binary(_DIVISOR), 2, rounding | MIXED, data=_MODERATE)
    yield _form("aten.floor_divide", binary(_DIVISOR), 1, MIXED, data=_MODERATE)
    yield _form("aten.pow.Tensor_Tensor", _power, 1.5, whole | BROADCAST, data=_PRODUCTS)
    yield _form(
        "aten.pow.Tensor_Scalar", binary(second="exponent"), 2, SCALAR, (*FLOATS, "int64", "int32"), _PRODUCTS
    )
    for name in ("atan2", "hypot", "copysign.Tensor", "logaddexp", "xlogy.Tensor"):
        yield _form(f"aten.{name}", binary(), 0.5, BROADCAST, FLOATS)
    for name in ("and", "or", "xor"):
        yield _form(f"aten.bitwise_{name}.Tensor", binary(), 0.5, BROADCAST, (*INTEGERS, "bool"))
        yield _form(f"Bitwise{name.title()}", binary(), 0.4, BROADCAST, _ONNX_INTEGERS)
    for name in ("left", "right"):
        yield _form(f"aten.bitwise_{name}_shift.Tensor", binary(_SHIFT), 0.5, BROADCAST, INTEGERS)
    valued = {"value": (None, 0.5, -2)} | BROADCAST
    for name in ("addcmul", "addcdiv"):
        yield _form(f"aten.{name}", _ternary("self", "tensor1", "tensor2"), 1, valued, FLOATS, _PRODUCTS)
    weights = {"weight": (0.25, 0.75, -0.5, 1.5)} | BROADCAST
    yield _form("aten.lerp.Scalar", binary(second="end"), 0.7, weights, FLOATS, _PRODUCTS)
    yield _form("aten.rsub.Scalar", binary(), 0.5, alpha | SCALAR)
    yield _form("aten.lerp.Tensor", _ternary("self", "end", "weight"), 1, BROADCAST, FLOATS, _PRODUCTS)

    for op, weight in (("Add", 3), ("Mul", 3), ("Sub", 2)):
        yield _form(op, binary(), weight, BROADCAST)
    yield _form("Div", binary(_DIVISOR), 3, BROADCAST)
    yield _form("Mod", _mod, 2, {"fmod": (0, 1)} | BROADCAST, (*INTEGERS, *FLOATS), _MODERATE)
    exponents = {"other_dtype": (None, "int64", "float32", "int32")}
    yield _form("Pow", _power, 2.5, whole | exponents | BROADCAST, (*FLOATS, "int32", "int64"), _PRODUCTS)
    directions = {"direction": ("LEFT", "RIGHT")} | BROADCAST
    yield _form("BitShift", binary(_SHIFT), 0.5, directions, ("uint8", "uint32", "uint64", "uint16"))
    for op in ("Sum", "Mean"):
        yield _form(op, _ternary(), 0.7, BROADCAST, FLOATS, SUMMED)


FAMILY = Family("elementwise", (*_unary_forms(), *_binary_forms()), ("pointwise", "activation"), shares=ALIKE)
