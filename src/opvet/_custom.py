"""The meanings of the user's own operators. `import opvet` loads this module, so it imports no framework."""

from __future__ import annotations

import pickle
import runpy
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._errors import UsageError, first_line

Meaning = Callable[..., Any]

TORCH: dict[str, Meaning] = {}
"""PyTorch operators, by the name that a Node gives them: "mylib.scale"."""

ONNX: dict[tuple[str, str], Meaning] = {}
"""ONNX operators, by domain and operator type."""

FILES: list[Path] = []
"""The files that `load_operators` ran. They are inputs, which no output may replace."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """A user's kernel as an operator, while `opvet kernel` checks it."""

    file: str  # that the worker opens
    source: str  # KernelBench's problem, or ""
    is_file: bool  # whether the user wrote that file, and opvet did not pickle it
    names: Sequence[str]  # of its arguments
    indices: Collection[str]  # those that hold places
    controls: Collection[str]  # those that hold masks, lengths or offsets
    reference: Callable[[Mapping[str, Any]], Sequence[Any]]  # from arguments by name to result tensors
    # These raise InvalidProgram for a Program that the kernel need not handle: before and after evaluation.
    require_claimed: Callable[[Any], None]
    require_defined: Callable[[Any, Any], None]


KERNELS: dict[str, Kernel] = {}
"""By the name that a Node gives them: "kernel.softmax"."""


def is_kernel(op: str) -> bool:
    """Whether an operator's name is that of a user's kernel, registered or not."""
    return op.startswith("kernel.") and op not in TORCH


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
        if not str(name).isidentifier():
            raise UsageError(f'{name!r} is not an ONNX operator type. Give it without its domain: "Scale".')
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


def load_operators(files: Iterable[Path]) -> None:
    """Run the files that were given to `--operators`. Like a script, each may import its neighbours."""
    for file in files:
        if not file.is_file():
            raise UsageError(f"--operators {file}: there is no such file. Name a Python file.")
        if (folder := str(file.resolve().parent)) not in sys.path:
            sys.path.append(folder)
        try:
            runpy.run_path(str(file))
        except (Exception, SystemExit) as error:
            raise UsageError(
                f"--operators {file} failed to run: {type(error).__name__}: {first_line(error)}"
            ) from error
        FILES.append(file.absolute())
        if not (TORCH or ONNX):
            raise UsageError(f"--operators {file} registers nothing. It must call opvet.register_operator.")


def pack_operators() -> bytes:
    """All that is registered, for `unpack_operators` in another process of opvet's. Raises UsageError."""
    if not (TORCH or ONNX):
        return b""
    import cloudpickle  # unlike pickle, it takes a lambda, and a function of the user's script

    schemas = [str(overload._schema) for op in TORCH for overload in _overloads(op)]
    try:
        return bytes(cloudpickle.dumps((TORCH, ONNX, schemas)))
    except Exception as error:
        raise UsageError(
            f"A registered reference cannot be sent to another process: {first_line(error)}. "
            "Define it at the top level of a module that can be imported, or use one job."
        ) from error


def unpack_operators(packed: bytes) -> None:
    """Register what another process packed. Raises UsageError if a module that it needs is missing."""
    try:
        for_torch, for_onnx, schemas = pickle.loads(packed) if packed else ({}, {}, [])
    except Exception as error:
        raise UsageError(f"A registered reference cannot be loaded: {first_line(error)}") from error
    TORCH.update(for_torch)
    ONNX.update(for_onnx)
    defined = {str(overload._schema) for op in for_torch for overload in _overloads(op)}
    for schema in set(schemas) - defined:  # the reference needs no more of the library that defines it
        import torch

        name, bracket, rest = schema.partition("(")
        torch.library.define(name, bracket + rest)


def _overloads(op: str) -> list[Any]:
    """Empty if PyTorch does not have the operator in this process."""
    import torch

    namespace, _, name = op.partition(".")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []
