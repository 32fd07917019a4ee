"""What the operator schemas say about a Node: its inputs, attributes and types."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from onnx import AttributeProto, defs, helper

from ..._errors import InvalidProgram
from ..._program import Arg, Blob, Node, Ref, Symbol
from . import elements

_OPTION = defs.OpSchema.FormalParameterOption
_TYPE_ATTRIBUTES = frozenset(["to", "dtype", "output_dtype", "output_datatype", "output_type"])
_NUMBERS = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS)
_ITEMS: dict[int, int] = {
    AttributeProto.INTS: AttributeProto.INT,
    AttributeProto.FLOATS: AttributeProto.FLOAT,
    AttributeProto.STRINGS: AttributeProto.STRING,
}


@dataclass(frozen=True)
class Formal:
    """An input or output of an operator."""

    name: str
    variable: str  # formals with the same variable have the same type; "" ties nothing
    types: frozenset[str]  # "float32", "seq(float32)", "optional(seq(float32))"
    optional: bool
    variadic: bool


@dataclass(frozen=True, eq=False)
class Signature:
    """One version of an operator's schema."""

    version: int  # the opset that last changed the operator
    deprecated: bool
    inputs: tuple[Formal, ...]
    outputs: tuple[Formal, ...]
    positions: Mapping[str, int]  # of the inputs, by name
    attributes: Mapping[str, int]  # the AttributeProto type of each
    required: frozenset[str]
    defaults: Mapping[str, Arg]


def _type_name(spelling: str) -> str:
    return re.sub(r"tensor\((\w+)\)", lambda match: elements.SPELLINGS.get(match[1], match[1]), spelling)


def _formal(parameter: Any) -> Formal:
    variadic = parameter.option == _OPTION.Variadic
    tied = "(" not in parameter.type_str and (parameter.is_homogeneous or not variadic)
    return Formal(
        parameter.name,
        parameter.type_str if tied else "",
        frozenset(map(_type_name, parameter.types)),
        parameter.option == _OPTION.Optional,
        variadic,
    )


@cache
def signature(op: str, opset: int, domain: str = "") -> Signature | None:
    """None if the installed onnx knows no such operator at that opset."""
    try:
        schema: Any = defs.get_schema(op, opset, domain)
    except (defs.SchemaError, TypeError):
        return None
    return Signature(
        schema.since_version,
        schema.deprecated,
        tuple(map(_formal, schema.inputs)),
        tuple(map(_formal, schema.outputs)),
        {parameter.name: index for index, parameter in enumerate(schema.inputs)},
        {name: attribute.type.value for name, attribute in schema.attributes.items()},
        frozenset(name for name, attribute in schema.attributes.items() if attribute.required),
        {
            name: plain_value(attribute.default_value, name)
            for name, attribute in schema.attributes.items()
            if attribute.default_value.type
        },
    )


DECLARED: dict[tuple[str, str], Signature] = {}
"""The schemas that onnx lacks and registry entries supply, by domain and operator."""


def signature_of(node: Node, opsets: Mapping[str, int]) -> Signature | None:
    found = signature(node.op, opsets.get(node.variant, 0), node.variant)
    return found or DECLARED.get((node.variant, node.op))


def plain_value(attribute: AttributeProto, name: str) -> Arg:
    """An attribute as a number, text, dtype or tuple; None if it is none of these."""
    if attribute.type not in _ITEMS and attribute.type not in _ITEMS.values():
        return None
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.INT and name in _TYPE_ATTRIBUTES and value in elements.NAMES:
        return Symbol("dtype", elements.NAMES[value])
    try:
        if isinstance(value, list):
            return tuple(item.decode() if isinstance(item, bytes) else item for item in value)
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return None


def _known(op: str, opset: int) -> Signature:
    found = signature(op, opset)
    if found is None:
        raise InvalidProgram(f"opset {opset} has no operator {op}")
    return found


def input_names(op: str, opset: int) -> tuple[str, ...]:
    """The formal names of an operator's inputs. Raises InvalidProgram if that opset lacks it."""
    return tuple(formal.name for formal in _known(op, opset).inputs)


def defaults(node: Node, opsets: Mapping[str, int]) -> Mapping[str, Arg]:
    """The attributes that have a default value in the schema."""
    found = signature_of(node, opsets)
    return found.defaults if found else {}


def name_inputs(found: Signature | None, inputs: Sequence[str | Ref | None]) -> dict[str, Arg]:
    """Positional inputs by their formal names. "" and None are left out."""
    refs = [Ref(item) if item and isinstance(item, str) else item or None for item in inputs]
    while refs and refs[-1] is None:
        refs.pop()
    formals = found.inputs if found else ()
    named: dict[str, Arg] = {}
    for index, ref in enumerate(refs):
        if index < len(formals) and formals[index].variadic:
            named[formals[index].name] = tuple(refs[index:])
            break
        named[formals[index].name if index < len(formals) else f"input{index}"] = ref
    return named


def call(
    op: str, opset: int, /, *inputs: str | Ref | None, outputs: Sequence[str] = ("y",), **attributes: Arg
) -> Node:
    """`call("Conv", 18, "x", "w", pads=(1, 1))`: a Node with the schema's names for its inputs."""
    given = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in attributes.items()
        if value is not None
    }
    return Node(op, {**name_inputs(_known(op, opset), inputs), **given}, tuple(outputs))


def qualified_name(node: Node) -> str:
    """The operator's name, with its domain if that is not the standard one."""
    return f"{node.variant}.{node.op}" if node.variant else node.op


def copy_node(source: str, result: str) -> Node:
    """A node that copies a value."""
    return Node("Identity", {"input": Ref(source)}, (result,))


def without_argument(node: Node, key: str) -> Iterator[Node]:
    """The node without an attribute or an input. Inputs go by position, so one that is left out is None."""
    if isinstance(node.args[key], Ref):
        yield replace(node, args={**node.args, key: None})
    else:
        yield replace(node, args={other: arg for other, arg in node.args.items() if other != key})


def split_args(node: Node, found: Signature | None) -> tuple[list[str], dict[str, Any]]:
    """A node's inputs in order, with "" for one left out, and its attributes as they are serialised."""
    kinds = found.attributes if found else {}
    given: dict[str, Sequence[Ref | None]] = {}
    attributes = {}
    for name, arg in node.args.items():
        if isinstance(arg, Ref) or (arg is None and name not in kinds):
            given[name] = (arg,)
        elif isinstance(arg, tuple) and arg and any(isinstance(item, Ref) for item in arg):
            given[name] = arg
        elif arg is not None and not (arg == () and found and name in found.positions):
            attributes[name] = _coerced(name, arg, kinds.get(name))
    groups = list(given.values())
    if found and given.keys() <= found.positions.keys():
        groups = [given.get(formal.name, (None,)) for formal in found.inputs]
    inputs = [ref.name if isinstance(ref, Ref) else "" for group in groups for ref in group]
    while inputs and not inputs[-1]:
        inputs.pop()
    return inputs, attributes


def _coerced(name: str, arg: Arg, kind: int | None) -> Any:
    if isinstance(arg, Symbol):
        arg = elements.code_of(arg.name)
    if kind is None or (isinstance(arg, Blob) and kind not in _NUMBERS):
        return arg
    if kind in _ITEMS and isinstance(arg, (tuple, list)):
        return tuple(_coerced(name, item, _ITEMS[kind]) for item in arg)
    if kind == AttributeProto.INT and isinstance(arg, (int, np.integer)) and -(2**63) <= arg < 2**63:
        return int(arg)
    if kind == AttributeProto.FLOAT and isinstance(arg, (int, float, np.number)):
        with np.errstate(over="ignore"):
            return float(np.float32(arg))
    if kind == AttributeProto.STRING and isinstance(arg, str):
        return arg
    raise InvalidProgram(f"attribute {name} is not of type {AttributeProto.AttributeType.Name(kind)}")


def check_arity(found: Signature, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    for what, formals, names in (("input", found.inputs, inputs), ("output", found.outputs, outputs)):
        if len(names) > len(formals) and not (formals and formals[-1].variadic):
            raise InvalidProgram(f"{len(names)} {what}s are too many")
        for index, formal in enumerate(formals):
            present = index < len(names) and (names[index] or what == "output")
            if not (present or formal.optional or (formal.variadic and index)):
                raise InvalidProgram(f"{what} {formal.name} is missing")


def check_attributes(found: Signature, attributes: Mapping[str, Any]) -> None:
    for name in attributes.keys() - found.attributes.keys():
        raise InvalidProgram(f"there is no attribute {name} at this opset")
    for name in found.required - attributes.keys():
        raise InvalidProgram(f"attribute {name} is missing")


@cache
def result_types(found: Signature, operands: tuple[str | None, ...]) -> tuple[str | None, ...]:
    """The type of each formal output, where these input types settle it. Raises InvalidProgram."""
    bound: dict[str, str] = {}
    for index, dtype in enumerate(operands):
        formal = found.inputs[min(index, len(found.inputs) - 1)]
        if dtype is None:
            if formal.variadic and not formal.optional:
                raise InvalidProgram(f"an item of input {formal.name} is missing")
            continue
        if dtype not in formal.types:
            raise InvalidProgram(f"input {formal.name} cannot be {dtype} at this opset")
        if formal.variable and bound.setdefault(formal.variable, dtype) != dtype:
            raise InvalidProgram(f"input {formal.name} is {dtype}, and must be {bound[formal.variable]}")
    return tuple(
        next(iter(formal.types)) if len(formal.types) == 1 else bound.get(formal.variable)
        for formal in found.outputs
    )
