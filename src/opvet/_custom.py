"""The meanings of the user's own operators. `import opvet` loads this module, so it imports no framework."""

from __future__ import annotations

import os
import runpy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ._errors import UsageError, first_line

Meaning = Callable[..., Any]

TORCH: dict[str, Meaning] = {}
"""PyTorch operators, by the name that a Node gives them: "mylib.scale"."""

ONNX: dict[tuple[str, str], Meaning] = {}
"""ONNX operators, by domain and operator type."""

_FILES = "_OPVET_OPERATOR_FILES"  # an environment variable, so that a sweep's processes load the same files
_loaded: list[str] = []


def register_operator(name: str, reference: Meaning, *, domain: str | None = None) -> None:
    """Say what a custom operator computes, so that opvet checks its kernels like any other.

    For PyTorch, `name` is the operator's name in `torch.library`, such as "mylib::scale". `reference` takes
    the operator's arguments, and computes its results with PyTorch's own operators.

    For ONNX, `name` is the node's operator type and `domain` its domain. `reference` takes the inputs as
    NumPy arrays and the attributes as keywords, and returns an array or a tuple of arrays.

    `reference` must accept floats in float64. Raises UsageError for a bad name or a standard operator.
    """
    if not callable(reference):
        raise UsageError(f"The reference of {name} is no function. Call register_operator(name, function).")
    if domain is not None:
        if domain in ("", "ai.onnx"):
            raise UsageError(f"{name} is in ONNX's standard domain, whose meanings cannot be replaced.")
        ONNX[domain, name] = reference
        return
    namespace, _, operator = str(name).partition("::")
    if not (namespace.isidentifier() and operator.isidentifier()):
        raise UsageError(
            f'{name!r} is not the name of a PyTorch operator. Write "namespace::name", '
            'or for an ONNX operator pass domain="its.domain".'
        )
    if namespace in ("aten", "prims", "autograd"):
        raise UsageError(f"{name} is one of PyTorch's own operators, whose meanings cannot be replaced.")
    TORCH[f"{namespace}.{operator}"] = reference


def load_operators(files: Iterable[str | os.PathLike[str]]) -> None:
    """Run Python files that call `register_operator`, each once. A sweep's processes will run them too."""
    for file in files:
        if (path := str(Path(file).resolve())) in _loaded:
            continue
        try:
            runpy.run_path(path)
        except (Exception, SystemExit) as error:
            raise UsageError(
                f"{file} failed to run: {type(error).__name__}: {first_line(error)}. "
                "It must be a Python file that calls opvet.register_operator."
            ) from error
        _loaded.append(path)
        os.environ[_FILES] = os.pathsep.join(_loaded)


def load_inherited_operators() -> None:
    """Run the files that the process that started this one gave to `load_operators`."""
    load_operators(filter(None, os.environ.get(_FILES, "").split(os.pathsep)))
