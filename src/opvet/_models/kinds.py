"""What kind of model a file holds, told without running it."""

from __future__ import annotations

import ast
import warnings
from pathlib import Path

from .._dialects.loading import ModelKind

_PROGRAM_MAKERS = frozenset(["program", "load", "parse_onnx", "parse_onnx_buffer"])


def kind_of(path: Path) -> ModelKind:
    """The kind of model in a file or folder. A suffix that opvet does not know counts as ONNX."""
    suffix = path.suffix.lower()
    if path.expanduser().is_dir():
        return ModelKind.PYTORCH
    if suffix == ".mxr" or (suffix == ".py" and _is_migraphx_script(path)):
        return ModelKind.MIGRAPHX
    return ModelKind.PYTORCH if suffix in (".py", ".pt2") else ModelKind.ONNX


def is_pytorch(path: Path) -> bool:
    return kind_of(path) is ModelKind.PYTORCH


def _is_migraphx_script(path: Path) -> bool:
    """Whether a script makes a program with `migraphx`. The driver's scripts do not import it."""
    try:
        source = path.expanduser().read_bytes()
        if b"migraphx" not in source:
            return False
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(source)))
    except OSError:
        return False
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return b"migraphx.program" in source
    if any(isinstance(node, ast.ImportFrom) and node.module == "migraphx" for node in nodes):
        return True
    aliases = (node for node in nodes if isinstance(node, ast.alias) and node.name == "migraphx")
    names = {"migraphx", *(alias.asname for alias in aliases)}
    return any(
        isinstance(node, ast.Attribute)
        and node.attr in _PROGRAM_MAKERS
        and getattr(node.value, "id", "") in names
        for node in nodes
    )
