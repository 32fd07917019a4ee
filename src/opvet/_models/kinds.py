"""What kind of model a file holds, told without running it."""

from __future__ import annotations

import ast
import warnings
from pathlib import Path

_PROGRAM_MAKERS = frozenset(["program", "load", "parse_onnx", "parse_onnx_buffer"])


def is_pytorch(path: Path) -> bool:
    return path.suffix.lower() in (".py", ".pt2") and not is_migraphx(path)


def is_migraphx(path: Path) -> bool:
    """An `.mxr` file, or a script that makes a program with `migraphx`, imported or not."""
    if path.suffix.lower() != ".py":
        return path.suffix.lower() == ".mxr"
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
