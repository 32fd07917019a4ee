"""Declaring an operator for which onnx has no schema, and computing it from standard operators."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from onnx import AttributeProto

from ....._program import Symbol, dtypes
from ....._program.operators import Tag
from ....contract import Trait
from ... import elements, schema
from ..registry import KERNELS, Function, OnnxCall, OpenResult, kernel, require

DOMAIN = "com.microsoft"
_OPSET = 23  # whose standard operators the fused ones are made of
_VARIABLES = {
    **dict.fromkeys("TUV", ("float32", "float16", "bfloat16", "float64")),
    **dict.fromkeys("QRS", ("int8", "uint8")),
    "I": ("int32", "int64"),
    "any": tuple(elements.NAMES.values()),
}
_KINDS: dict[type, int] = {
    int: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    list[int]: AttributeProto.INTS,
    list[float]: AttributeProto.FLOATS,
}


def _formals(text: str) -> tuple[schema.Formal, ...]:
    return tuple(
        schema.Formal(
            name,
            kind if kind.isupper() else "",
            frozenset(_VARIABLES.get(kind, (kind,))),
            optional=mark == "?",
            variadic=mark == "*",
        )
        for name, given, mark in re.findall(r"(\w+):?(\w*)([?*]?)", text)
        for kind in [given or "T"]
    )


def declare_schema(
    op: str, form: str, attributes: Mapping[str, Any], like: str = "", domain: str = DOMAIN
) -> None:
    """Give an operator a schema.

    `form` is "inputs -> outputs". Each is `name:type`, then `?` if it is optional or `*` if it is a list.
    A type is a dtype, `any`, or a letter that ties operands: T (the default), U and V stand for floats,
    Q, R and S for 8-bit integers, and I for indices.

    `attributes` has the default of each, or its type if it has none. Those of the standard operator
    `like` are added.
    """
    inputs, outputs = map(_formals, form.split("->"))
    base = schema.signature(like, _OPSET)
    kinds, defaults = (dict(base.attributes), dict(base.defaults)) if base else ({}, {})
    for name, value in attributes.items():
        kinds[name] = _KINDS.get(value) or _KINDS[type(value)]
        if value not in _KINDS:
            defaults[name] = float(np.float32(value)) if isinstance(value, float) else value
    positions = {formal.name: place for place, formal in enumerate(inputs)}
    required = base.required if base else frozenset()
    signature = schema.Signature(1, False, inputs, outputs, positions, kinds, required, defaults)
    schema.DECLARED[domain, op] = signature


def contrib(
    ops: str,
    form: str,
    attributes: Mapping[str, Any] | None = None,
    traits: Trait = Trait.NONE,
    tags: Tag = Tag.NONE,
    *,
    like: str = "",
    domain: str = DOMAIN,
    **fields: Any,
) -> Callable[[Function], Function]:
    """As `kernel`, with a schema. A call that has more than the schema knows of gets no reference."""
    for op in ops.split():
        declare_schema(op, form, attributes or {}, like, domain)
    return kernel(ops, traits, tags, domain=domain, **{"settings": (), "controls": (), **fields})


def standard(call: OnnxCall, op: str, *operands: Any, dtype: str = "", **attributes: Any) -> Any:
    """The result of a standard operator on values of `dtype`, as the last step of a fused one.

    It gets the call's own attributes too, and what it leaves open is open in the call's first result.
    """
    found = schema.signature(op, _OPSET)
    assert found
    defaults = {
        k: elements.code_of(v.name) if isinstance(v, Symbol) else v for k, v in found.defaults.items()
    }
    own = {name: value for name, value in call.attributes.items() if name in found.attributes}
    doubts: list[OpenResult] = []
    step = replace(
        call,
        node=replace(call.node, op=op),
        version=found.version,
        attributes={**defaults, **own, **attributes},
        types=(dtype or call.dtype,) * len(found.inputs),
        doubts=doubts,
    )
    missing = sum(not formal.variadic for formal in found.inputs) - len(operands)
    result = KERNELS[op].function(step, *operands, *[None] * missing)
    call.doubts.extend(doubt for doubt in doubts if not doubt.output)
    return result


def inner(call: OnnxCall, op: str, *operands: Any, **keywords: Any) -> Any:
    """As `standard`, for an earlier step. The caller says what is open."""
    return standard(replace(call, doubts=[]), op, *operands, **keywords)


def count(call: OnnxCall, name: str) -> int:
    """An attribute that must be given, and be positive."""
    require((call[name] or 0) > 0, f"attribute {name} must be given, and be positive")
    return int(call[name])


def spans(edges: np.ndarray, tokens: int) -> list[slice]:
    """The rows of each sequence in a packed batch, from the cumulative lengths."""
    fits = edges.ndim == 1 and len(edges) > 1 and (edges[0], edges[-1]) == (0, tokens)
    require(fits and (np.diff(edges) >= 0).all(), "the cumulative lengths do not fit the tokens")
    return [slice(start, end) for start, end in pairwise(edges.tolist())]


def float_type(call: OnnxCall) -> str:
    """The type of the first operand that is a float."""
    return next(dtype for dtype in call.types if dtype and dtypes.is_float(dtype))


def off_by(call: OnnxCall, values: np.ndarray, size: Callable[[], Any]) -> np.ndarray:
    """Values that a correct kernel may miss by about `size`."""
    if call.host.noise is None:
        return values
    return np.asarray(
        values + (call.host.noise.factors(values.shape, 1.0) - 1) * np.nan_to_num(size(), posinf=0)
    )


def plus(call: OnnxCall, x: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    """Add an optional bias along the last axis."""
    if bias is None:
        return x
    require(x.ndim and bias.shape == x.shape[-1:], f"a bias of shape {list(bias.shape)} does not fit")
    return np.asarray(call.jitter(x, float_type(call)) + bias)
