"""Reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..._program import Recipe, Ref, Symbol, dtypes
from ..._program.recipes import OVERFLOWING
from ..draft import Draft
from ..form import (
    EVERY_DTYPE,
    FLOATS,
    MAGNITUDES,
    NON_FINITE,
    NORMALISED,
    NUMBERS,
    ORDINARY,
    POSITIVE,
    SELECTED,
    SIGNS,
    SUMMED,
    TIES,
    Data,
    Family,
    Form,
    Role,
    Seldom,
    with_large_squares,
)
from .axes import ALONG, PLACES, along
from .softmax import SCORES

_ONE_AXIS = PLACES | {"keep": (False, True)}
_AXES = _ONE_AXIS | {"axes": ("one", "all", "with first", "with last")}
_MAY_BE_EMPTY = ALONG | {"length": Role(ALONG["length"].usual, least=0)}
_WIDE = ("float32", "int64", "float16", "int32", "bfloat16", "float64")

_PROMOTED = ("uint8", "int8", "int16")  # PyTorch multiplies these in int64
_FEW_FACTORS = 17

_RANKED = replace(SELECTED, usual=(ORDINARY, TIES))
_FLAGS = Data((Recipe("zeros", 0, 0, 0.9), Recipe("zeros", 0, 0, 0.02)), MAGNITUDES)
_SQUARED = replace(SUMMED, first=("all negative", *SUMMED.first))
_NORM = with_large_squares(replace(_SQUARED, averages=True))
_ANY_WIDTH = Data(first=("extremes", "all widths"))
_MEAN = replace(SUMMED, averages=True)
# A long product stays in range only if its factors are ±1.
_MULTIPLIED = Data((SIGNS,), OVERFLOWING | MAGNITUDES | {"tiny", "subnormal"})
_LOGGED = Data(
    (POSITIVE,), _MULTIPLIED.avoid | NON_FINITE | {"all negative", "ties", "halves", "zeros"}, sums=True
)


def _operand(draft: Draft, shape: tuple[int, ...], axes: Sequence[int] | None = None) -> Ref:
    """`axes` are those that are reduced; None stands for all."""
    if "prod" not in draft.op.lower():
        return draft.operand("x", shape)
    factors = max(math.prod(shape if axes is None else (shape[axis] for axis in axes)), 1)
    if draft.aten and draft.dtype in _PROMOTED and factors <= _FEW_FACTORS:
        return draft.given("x", shape, Recipe("integers", 0, 2, 9))  # the product leaves the operand's type
    if dtypes.is_integer(draft.dtype):
        # The product comes near the type's limit, where a kernel that multiplies floats loses digits.
        most = 2 ** ((dtypes.integer_range(draft.dtype)[1].bit_length() - 1) // factors) - 1
        return draft.given("x", shape, Recipe("integers", 0, most // 2, most) if most > 1 else SIGNS)
    if factors > (24 if draft.dtype in ("float32", "float64") else 4):
        return draft.given("x", shape, SIGNS)
    return draft.operand("x", shape, usual=Recipe("spread", 0, 0.5, 2))


def _axes(draft: Draft, rank: int, axis: int) -> tuple[int, ...] | None:
    """None stands for all axes."""
    second = {"with first": 0, "with last": rank - 1}.get(draft["axes"], axis)
    if draft["axes"] == "all":
        return None
    return (axis,) if second % rank == axis % rank else (axis, second)


def _options(draft: Draft) -> dict[str, Any]:
    options = draft.pick("correction", "ord")
    if draft.get("result") and draft.dtype != "float64":
        options["dtype"] = Symbol("dtype", draft["result"])
    return options


def _over_axes(results: int = 1) -> Callable[[Draft], None]:
    def write(draft: Draft) -> None:
        shape, axis = along(draft)
        axes = _axes(draft, len(shape), axis) or tuple(range(len(shape)))
        draft.call_many(
            results, self=_operand(draft, shape, axes), dim=axes, keepdim=draft["keep"], **_options(draft)
        )

    return write


def _over_axis(results: int = 1) -> Callable[[Draft], None]:
    def write(draft: Draft) -> None:
        shape, axis = along(draft)
        keep = {"keepdim": draft["keep"]} if "keep" in draft.point.settings else {}
        draft.call_many(results, self=_operand(draft, shape, (axis,)), dim=axis, **keep, **_options(draft))

    return write


def _whole(draft: Draft) -> None:
    draft.call(self=_operand(draft, along(draft)[0]))


def _onnx_reduce(draft: Draft) -> None:
    shape, axis = along(draft)
    axes = _axes(draft, len(shape), axis)
    args: dict[str, Any] = {"data": _operand(draft, shape, axes)}
    as_input = draft.opset >= (13 if draft.op == "ReduceSum" else 18)
    if axes:
        args["axes"] = draft.literal("axes", axes) if as_input else axes
    elif as_input and draft["noop"]:
        args["noop_with_empty_axes"] = 1
    draft.call(**args, keepdims=int(draft["keep"]))


def _onnx_arg(draft: Draft) -> None:
    shape, axis = along(draft)
    x = draft.operand("x", shape)
    draft.call(data=x, axis=axis, keepdims=int(draft["keep"]), **draft.pick("select_last_index"))


def _onnx_cumsum(draft: Draft) -> None:
    shape, axis = along(draft)
    x = draft.operand("x", shape)
    draft.call(x=x, axis=draft.literal("axis", axis), **draft.pick("exclusive", "reverse"))


def _aten_forms() -> Iterator[Form]:
    widened: dict[str, Any] = {"result": Seldom((None, "float32", "float64"))}
    narrow = ("int32", *_PROMOTED)
    corrected = _AXES | {"correction": (None, 0, 2)}
    norms = _AXES | {"ord": (None, 2, 1, math.inf, 0, -math.inf)}
    long = ALONG | {"length": Role((4, 17), least=3)}
    # Positive terms do not cancel, so a narrow accumulator shows.
    summed = replace(SUMMED, first=("all positive", *SUMMED.first))
    mean, spread = replace(summed, averages=True), replace(NORMALISED, averages=True)
    yield Form("aten.sum.dim_IntList", _over_axes(), _MAY_BE_EMPTY, _AXES | widened, EVERY_DTYPE, summed, 10)
    # PyTorch adds these up in int64, so any of their values are in range.
    yield Form("aten.sum.dim_IntList", _over_axes(), ALONG, _AXES, narrow, _ANY_WIDTH, 0.5, name="widening")
    yield Form("aten.cumsum", _over_axis(), ALONG, PLACES, narrow, _ANY_WIDTH, 0.4, name="widening")
    yield Form("aten.mean.dim", _over_axes(), ALONG, _AXES | widened, FLOATS, mean, 6)
    yield Form("aten.nansum", _over_axes(), ALONG, _AXES, FLOATS, replace(SUMMED, first=("nan",)), 0.5)
    yield Form("aten.logsumexp", _over_axes(), ALONG, _AXES, FLOATS, SCORES, 2)
    yield Form("aten.linalg_vector_norm", _over_axes(), ALONG, norms, FLOATS, _NORM, 2)
    yield Form(
        "aten.prod.dim_int", _over_axis(), _MAY_BE_EMPTY, _ONE_AXIS | widened, NUMBERS, _MULTIPLIED, 1.5
    )
    for name, results, weight in (("var", 1, 3), ("std", 1, 2), ("var_mean", 2, 1)):
        yield Form(f"aten.{name}.correction", _over_axes(results), long, corrected, FLOATS, spread, weight)
    for name in ("max", "min"):
        weight = 3 if name == "max" else 2
        yield Form(f"aten.a{name}", _over_axes(), ALONG, _AXES, EVERY_DTYPE, _RANKED, weight)
        yield Form(f"aten.{name}.dim", _over_axis(2), ALONG, _ONE_AXIS, EVERY_DTYPE, _RANKED, weight)
        yield Form(f"aten.arg{name}", _over_axis(), ALONG, _ONE_AXIS, NUMBERS, _RANKED, weight + 1)
        yield Form(f"aten.{name}", _whole, ALONG, PLACES, EVERY_DTYPE, _RANKED)
        yield Form(f"aten.cum{name}", _over_axis(2), ALONG, PLACES, NUMBERS, _RANKED)
    for name in ("any", "all"):
        flags = ("bool", *NUMBERS)
        yield Form(f"aten.{name}.dim", _over_axis(), _MAY_BE_EMPTY, _ONE_AXIS, flags, _FLAGS)
    yield Form("aten.sum", _whole, _MAY_BE_EMPTY, PLACES, EVERY_DTYPE, summed, 2)
    yield Form("aten.mean", _whole, ALONG, PLACES, FLOATS, mean)
    yield Form("aten.count_nonzero", _over_axis(), ALONG, PLACES, EVERY_DTYPE, _FLAGS, 0.5)
    yield Form("aten.cumsum", _over_axis(), _MAY_BE_EMPTY, PLACES | widened, EVERY_DTYPE, SUMMED, 6)
    yield Form("aten.cumprod", _over_axis(), ALONG, PLACES | widened, NUMBERS, _MULTIPLIED, 1.5)
    yield Form("aten.logcumsumexp", _over_axis(), ALONG, PLACES, FLOATS, SCORES, 0.7)


def _onnx_forms() -> Iterator[Form]:
    reducing = _AXES | {"opset": (19, 13, 11)}
    for op, types, data, weight in (
        ("ReduceSum", _WIDE, SUMMED, 4),
        ("ReduceMean", _WIDE, _MEAN, 4),
        ("ReduceMax", NUMBERS[:-1], _RANKED, 3),
        ("ReduceMin", NUMBERS[:-1], _RANKED, 2),
        ("ReduceProd", _WIDE, _MULTIPLIED, 1.5),
        ("ReduceL1", _WIDE, _SQUARED, 1),
        ("ReduceL2", FLOATS, _NORM, 1.5),
        ("ReduceSumSquare", _WIDE, _SQUARED, 1),
        ("ReduceLogSum", FLOATS, _LOGGED, 0.7),
        ("ReduceLogSumExp", FLOATS, SCORES, 1.5),
    ):
        roles = ALONG if op in ("ReduceMean", "ReduceLogSum") else _MAY_BE_EMPTY
        yield Form(op, _onnx_reduce, roles, reducing | {"noop": (False, True)}, types, data, weight)
    for op in ("ArgMax", "ArgMin"):
        yield Form(op, _onnx_arg, ALONG, _ONE_AXIS | {"select_last_index": (None, 1)}, NUMBERS, _RANKED, 2)
    scanning = PLACES | {"exclusive": (None, 1), "reverse": (None, 1)}
    yield Form("CumSum", _onnx_cumsum, ALONG, scanning, _WIDE, SUMMED, 2.5)


FAMILY = Family("reduction", (*_aten_forms(), *_onnx_forms()), ("reduce", "scan"))
