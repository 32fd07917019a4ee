"""A stored Program may compute, and nothing else: it names no file, and calls nothing but operators."""

from __future__ import annotations

from typing import Any

from .._errors import InvalidProgram
from .._program import GRADIENT, Blob, Node, Program


def require_harmless(program: Program) -> None:
    """Raises ValueError otherwise."""
    for node in program.nodes:
        (_check_aten if program.dialect == "aten" else _check_onnx)(node)
    for earlier in program.earlier:
        require_harmless(earlier)


def _check_aten(node: Node) -> None:
    from .._dialects.aten.schema import signature

    try:
        known = node.args.keys() if node.op == GRADIENT else signature(node).names
    except InvalidProgram as error:
        raise ValueError(str(error)) from error
    if strange := node.args.keys() - set(known):
        raise ValueError(f"{node.op} has no argument {min(strange)!r}")


def _check_onnx(node: Node) -> None:
    import onnx
    from google.protobuf.message import DecodeError

    _check_operator(node.op)
    for arg in node.args.values():
        for blob in arg if isinstance(arg, tuple) else (arg,):
            try:
                if isinstance(blob, Blob):
                    _check_inside(node.op, onnx.AttributeProto.FromString(blob.data))
            except DecodeError as error:
                raise ValueError(f"an attribute of {node.op} is damaged") from error


def _check_inside(op: str, message: Any) -> None:
    """A runtime loads every subgraph, also one that the reference never enters."""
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
