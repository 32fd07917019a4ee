"""What a Program means in each dialect. Every later stage is written once, against `Dialect`."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import cast

from .._errors import InvalidProgram, NoReference
from .._program import Node, Program
from .._program.operators import Operator, Tag, operator_of, use_registry
from .contract import Dialect, Evaluation, Model, Trait, Value
from .features import FEATURES, dialect_of, full_name, short_name
from .noise import Noise
from .precision import Precision

__all__ = [
    "FEATURES",
    "Dialect",
    "Evaluation",
    "Model",
    "Noise",
    "Operator",
    "Precision",
    "Tag",
    "Trait",
    "Value",
    "dialect",
    "dialect_of",
    "full_name",
    "has_tag",
    "operator_named",
    "operator_of",
    "short_name",
    "try_evaluate",
]


@cache
def dialect(name: str) -> Dialect:
    """The package "aten" or "onnx", imported on first use."""
    return cast(Dialect, import_module(f"{__name__}.{name}"))


def operator_named(op: str) -> Operator:
    """As `operator_of`, for when there is no node."""
    return operator_of(Node(op, {}, ()))


def has_tag(program: Program, tags: Tag) -> bool:
    """Whether any node's operator has one of these tags."""
    return any(operator_of(node).tags & tags for node in program.nodes)


def try_evaluate(program: Program, noise: Noise | None = None) -> Evaluation | None:
    """The reference's results; None if the Program is invalid, or the reference has no answer."""
    try:
        return dialect(program.dialect).evaluate(program, noise)
    except (InvalidProgram, NoReference):
        return None


use_registry(lambda node: dialect(dialect_of(node.op)).operator(node))
