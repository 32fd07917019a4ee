"""Refusing a call that PyTorch's kernel would trust, and on which it would corrupt or end the process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..._errors import InvalidProgram, NoReference

_DIVISORS = frozenset({"num_heads", "num_head", "embed_dim", "groups", "num_groups", "group", "hidden_size"})


class Unsafe(NoReference):
    """Not even the stock kernel may be given this call."""


def require(condition: Any, otherwise: str) -> None:
    """Raise InvalidProgram with this message unless the condition holds."""
    if not condition:
        raise InvalidProgram(otherwise)


def check_counts(args: Mapping[str, Any]) -> None:
    """Refuse a count of heads or groups that is not positive. Some kernels divide by it unchecked."""
    for key in _DIVISORS.intersection(args):
        require(type(args[key]) is not int or args[key] > 0, f"{key} must be above 0")
