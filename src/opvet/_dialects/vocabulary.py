"""What can be said of a dialect without running a Program: its names, and what its operators take."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Protocol, cast

from .._program import Arg, Node


@dataclass(frozen=True)
class Profile:
    """The facts of a dialect that are known without importing PyTorch or onnx."""

    title: str  # its name in messages
    package: str  # the distribution that defines its operators
    backend: str  # one that runs it, as an example in messages
    guarded: bool  # whether `opvet guard` can work around its faults
    giant: bool  # whether its backends can build and compare tensors on the device, as `--giant` needs


PROFILES = {
    "aten": Profile("PyTorch", "torch", "torch:cpu", guarded=True, giant=True),
    "onnx": Profile("ONNX", "onnx", "onnxruntime", guarded=False, giant=False),
}


class Vocabulary(Protocol):
    """The module `vocabulary` of a dialect's package."""

    def standard_operators(self) -> Collection[str]:
        """The names of the operators that the installed PyTorch or onnx defines."""

    def arguments(self, op: str) -> Mapping[str, Arg]:
        """The arguments of all overloads or versions of an operator, each with its default.

        Raises ValueError if there is no such operator.
        """

    def require_harmless(self, node: Node) -> None:
        """Raise ValueError if running this stored node could read a file or run other code."""


@cache
def vocabulary(dialect: str) -> Vocabulary:
    """Import a dialect's vocabulary. That loads PyTorch or onnx."""
    return cast(Vocabulary, import_module(f"{__package__}.{dialect}.vocabulary"))


def operator_named(text: str) -> str:
    """An operator that a user wrote, as `Node.op` spells it.

    `conv2d` and `aten::conv2d` are `aten.conv2d`. ONNX's operators start with a capital letter.
    """
    name = text.strip().replace("::", ".").removeprefix("torch.").removeprefix("ops.")
    return name if "." in name or name[:1].isupper() else f"aten.{name}"


def dialect_of(op: str) -> str:
    """The dialect of an operator, for files that hold only its name. Only PyTorch's have a namespace."""
    return "aten" if "." in op else "onnx"
