"""What can be said of a dialect without running a Program: its names, and what its operators take."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cache
from importlib import import_module
from typing import Protocol, cast

from .._program import Arg, Node


class Vocabulary(Protocol):
    """The module `vocabulary` of a dialect's package."""

    def standard_operators(self) -> Collection[str]:
        """The names of the operators that the installed PyTorch or onnx defines."""

    def has_own_kernel(self, op: str) -> bool:
        """Whether backends write a kernel for the operator, and do not get it by calls of others."""

    def arguments(self, op: str) -> Mapping[str, Arg]:
        """The arguments of all overloads or versions of an operator, each with its default.

        Raises ValueError if there is no such operator.
        """

    def operand_dtypes(self, node: Node, key: str, opsets: Mapping[str, int]) -> Collection[str] | None:
        """The dtypes that the schema allows for one operand of a call. None if it does not say."""

    def require_harmless(self, node: Node) -> None:
        """Raise ValueError if running this stored node could read a file or run other code."""


@cache
def vocabulary(dialect: str) -> Vocabulary:
    """Import a dialect's vocabulary. That loads PyTorch or onnx."""
    return cast(Vocabulary, import_module(f"{__package__}.{dialect}.vocabulary"))
