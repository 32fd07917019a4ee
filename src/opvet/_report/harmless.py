"""A stored Program may compute, and nothing else: it names no file, and calls nothing but operators."""

from __future__ import annotations

import re
from typing import Any

from .._program import GRADIENT, Blob, Node, Program

_ATEN_NAMESPACES = ("aten", "prims", "quantized_decomposed")
_REACHES_OUT = re.compile(r"(?i)file|path|^_?(save|load|print|warn)$")  # in an operator's or argument's name


def require_harmless(program: Program) -> None:
    """Raises ValueError otherwise."""
    for node in program.nodes:
        (_check_aten if program.dialect == "aten" else _check_onnx)(node)
    for earlier in program.earlier:
        require_harmless(earlier)


def _check_aten(node: Node) -> None:
    import torch

    if node.op == GRADIENT:
        return
    namespace, _, name = node.op.partition(".")
    schemas = torch._C._jit_get_schemas_for_operator(f"{namespace}::{name}")
    variant = "" if node.variant == "default" else node.variant
    schema = next((schema for schema in schemas if schema.overload_name == variant), None)
    if schema is None or namespace not in _ATEN_NAMESPACES:
        raise ValueError(f"PyTorch {torch.__version__} has no operator {node.op}.{variant or 'default'}")
    arguments = [argument.name for argument in schema.arguments]
    if any(map(_REACHES_OUT.search, [name, *arguments])):
        raise ValueError(f"it calls {node.op}, which does more than compute")
    if strange := node.args.keys() - set(arguments):
        raise ValueError(f"{node.op} has no argument {min(strange)!r}")


def _check_onnx(node: Node) -> None:
    import onnx
    from google.protobuf.message import DecodeError

    for arg in node.args.values():
        for blob in arg if isinstance(arg, tuple) else (arg,):
            try:
                if isinstance(blob, Blob) and _has_external_data(onnx.AttributeProto.FromString(blob.data)):
                    raise ValueError(f"a tensor inside {node.op} keeps its values in another file")
            except DecodeError as error:
                raise ValueError(f"an attribute of {node.op} is damaged") from error


def _has_external_data(message: Any) -> bool:
    for field, value in message.ListFields():
        if field.name == "external_data":
            return True
        if field.message_type and any(
            map(_has_external_data, [value] if hasattr(value, "ListFields") else value)
        ):
            return True
    return False
