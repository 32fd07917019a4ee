"""What a Program means in each dialect. Every later stage is written once, against `Dialect`."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import cast

from .contract import Dialect, Evaluation, Model, Trait, Value
from .noise import Noise, Precision

__all__ = ["Dialect", "Evaluation", "Model", "Noise", "Precision", "Trait", "Value", "dialect"]


@cache
def dialect(name: str) -> Dialect:
    """The package "aten" or "onnx", imported on first use."""
    return cast(Dialect, import_module(f"{__name__}.{name}"))
