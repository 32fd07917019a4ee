"""The names of ONNX's operators and of their arguments. This module is a `Vocabulary`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from ..._errors import did_you_mean
from ..._program import Arg, Blob, Node
from .schema import DECLARED, signature, signature_of


@cache
def standard_operators() -> frozenset[str]:
    return frozenset(schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain)


@cache
def _versions() -> dict[str, list[tuple[int, str]]]:
    """The opset and the domain of every definition of each operator."""
    versions: dict[str, list[tuple[int, str]]] = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        versions.setdefault(schema.name, []).append((schema.since_version, schema.domain))
    return versions


@cache
def arguments(op: str) -> dict[str, Arg]:
    declared = {key: found for key, found in DECLARED.items() if key[1] == op}
    if op not in _versions() and not declared:
        raise ValueError(f"ONNX has no operator {op!r}.{did_you_mean(op, _versions())}")
    found: dict[str, Arg] = {}
    standard = (signature(op, *version) for version in sorted(_versions().get(op, ())))
    for known in filter(None, (*declared.values(), *standard)):
        found = dict.fromkeys([*known.positions, *known.attributes]) | found | dict(known.defaults)
    return found


def operand_dtypes(node: Node, key: str, opsets: Mapping[str, int]) -> set[str]:
    found = signature_of(node, opsets)
    formals = [formal for formal in found.inputs if formal.name == key] if found else []
    return {dtype for formal in formals for dtype in formal.types}


def has_own_kernel(op: str) -> bool:
    """Runtimes have kernels even for the operators that ONNX defines by a function."""
    return True


def require_harmless(node: Node) -> None:
    """A runtime loads every subgraph, so those that the reference never enters are checked too."""
    _check_operator(node.op)
    for arg in node.args.values():
        for blob in arg if isinstance(arg, tuple) else (arg,):
            try:
                if isinstance(blob, Blob):
                    _check_inside(node.op, onnx.AttributeProto.FromString(blob.data))
            except DecodeError as error:
                raise ValueError(f"an attribute of {node.op} is damaged") from error


def _check_inside(op: str, message: Any) -> None:
    for field, value in message.ListFields():
        if field.name == "external_data":
            raise ValueError(f"a tensor inside {op} keeps its values in another file")
        if field.name == "op_type":
            _check_operator(value)
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                _check_inside(op, inner)


def _check_operator(op: str) -> None:
    if op == "EPContext":
        raise ValueError("it has an EPContext node, which makes ONNX Runtime load compiled code")
