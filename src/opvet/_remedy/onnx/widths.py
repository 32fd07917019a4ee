"""Remedies that run an operator in a wider type, or make a cast in another way."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from ..._dialects import Tag, Trait
from ..._dialects.onnx import operator, traits
from ..._dialects.onnx.definitions import can_widen
from ..._program import dtypes
from .draft import FLOATS, HALVES, NodeDraft, Term, formal, remedy, require

_SHORT = ("int8", "uint8", "int16", "uint16")


def _widened(draft: NodeDraft, wider: Mapping[str, str]) -> list[Term]:
    require(can_widen(draft.node))
    schema, inputs, narrow = draft.signature, draft.inputs, {}
    for index, operand in enumerate(inputs):
        if operand is not None and operand.dtype in wider:
            narrow[formal(schema.inputs, index).variable] = operand.dtype
            inputs[index] = operand.cast(wider[operand.dtype])
    require(narrow)
    return [
        result.cast(narrow.get(formal(schema.outputs, index).variable, result.dtype))
        for index, result in enumerate(draft.again_all(*inputs))
    ]


def _on_floats(draft: NodeDraft) -> list[Term]:
    """Floats hold short integers exactly, so an operator that only selects or compares means the same."""
    require(Trait.EXACT in traits(draft.node) and not operator(draft.node).tags & (Tag.WRAPS | Tag.CAST))
    return _widened(draft, dict.fromkeys(_SHORT, "float32"))


def _ends_of_cast(draft: NodeDraft) -> tuple[Term, str]:
    return draft.inputs[0], draft.attribute("to").name


def _through_int64(draft: NodeDraft) -> Term:
    x, to = _ends_of_cast(draft)
    # The upper half of uint64 is out of int64's range for a float, and negative for a cast to one.
    require("int64" not in (x.dtype, to) and "uint64" not in (x.dtype, to) and "string" not in (x.dtype, to))
    require(dtypes.is_integer(to) or not dtypes.is_float(x.dtype))
    return x.cast("int64").cast(to)


def _wrapped(draft: NodeDraft) -> Term:
    x, to = _ends_of_cast(draft)
    require(dtypes.is_integer(x.dtype) and to in _SHORT)
    least, most = dtypes.integer_range(to)
    wide = x.cast("int32") if x.dtype in _SHORT else x
    rest = wide.then("Mod", most - least + 1).cast("int32")
    return ((rest > most).choose(rest - (most - least + 1), rest) if least else rest).cast(to)


def _by_comparison(draft: NodeDraft) -> Term:
    x, to = _ends_of_cast(draft)
    if x.dtype == "bool":
        return x.choose(draft.constant(1, to), 0)
    require(to == "bool")
    return ~x.equals(0)


def _rounded(draft: NodeDraft) -> Term:
    """Round and saturate by arithmetic, so that the cast to a narrower float only changes the type."""
    x, to = _ends_of_cast(draft)
    require(dtypes.is_float(to) and x.dtype in FLOATS)
    form, x = dtypes.float_format(to), x if x.dtype == "float64" else x.cast("float32")
    require(form.digits < dtypes.float_format(x.dtype).digits)
    if to.startswith("float8") and draft.attribute("saturate"):
        bounded = x.clamped(-form.largest, form.largest)
        x = bounded if draft.opset >= 24 or not to.endswith("fnuz") else x.then("IsInf").choose(x, bounded)
    low, high = (math.floor(math.log2(end)) for end in (form.smallest_normal, form.largest))
    size = x.then("IsNaN").choose(1, abs(x)).clamped(2.0**low, 2.0**high)
    exponent = (size.then("Log") / math.log(2)).then("Round").cast("int64") - low
    nearest = draft.constant(2.0 ** np.arange(low, high + 1), x.dtype).then("Gather", exponent)
    power = (nearest > size).choose(nearest * 0.5, nearest)
    if to == "float8_e8m0fnu":  # it has only the powers of two
        require(draft.attribute("saturate"))
        up = {"up": size > power, "nearest": ~(size < power * 1.5), "down": size < power}
        result = x.then("IsNaN").choose(x, up[draft.attribute("round_mode")].choose(power * 2, power))
    else:
        unit = 2.0 ** (form.digits - 1)
        result = (x / power * unit).then("Round") / unit * power
    return draft.again(result)


def _truncated(draft: NodeDraft) -> Term:
    x, to = _ends_of_cast(draft)
    require(dtypes.is_float(x.dtype) and dtypes.is_integer(to))
    return (x < 0).choose(x.then("Ceil"), x.then("Floor")).cast(to)


REMEDIES = (
    remedy("cast through int64", 3, _through_int64, ["Cast"]),
    remedy("cast by comparing or selecting", 3, _by_comparison, ["Cast"]),
    remedy("wrap integers before narrowing them", 5, _wrapped, ["Cast"]),
    remedy("truncate before casting", 5, _truncated, ["Cast"]),
    remedy("round before casting", 18, _rounded, ["Cast"]),
    remedy("select among integers as floats", 11, _on_floats),
    remedy("compute in float32", 10, partial(_widened, wider=dict.fromkeys(HALVES, "float32"))),
    remedy("compute in int32", 10, partial(_widened, wider=dict.fromkeys((*_SHORT, "bool"), "int32"))),
    remedy(
        "compute in int64", 14, partial(_widened, wider=dict.fromkeys((*_SHORT, "int32", "uint32"), "int64"))
    ),
    remedy("compute in float64", 30, partial(_widened, wider=dict.fromkeys((*HALVES, "float32"), "float64"))),
)
