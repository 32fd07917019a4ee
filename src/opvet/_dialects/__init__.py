"""What a Program means in each dialect. Every later stage is written once, against `Dialect`."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import cast

from .._errors import InvalidProgram, NoReference
from .._program import Program
from .contract import Dialect, Evaluation, Model, Trait, Value
from .noise import Noise
from .precision import Precision

__all__ = [
    "Dialect",
    "Evaluation",
    "Model",
    "Noise",
    "Precision",
    "Trait",
    "Value",
    "dialect",
    "try_evaluate",
]


@cache
def dialect(name: str) -> Dialect:
    """The package "aten" or "onnx", imported on first use."""
    return cast(Dialect, import_module(f"{__name__}.{name}"))


def try_evaluate(program: Program, noise: Noise | None = None) -> Evaluation | None:
    """The reference's results; None if the Program is invalid, or the reference has no answer."""
    try:
        return dialect(program.dialect).evaluate(program, noise)
    except (InvalidProgram, NoReference):
        return None
