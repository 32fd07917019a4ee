"""The order in which `opvet guard` and `opvet repair` try remedies."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

_Remedy = TypeVar("_Remedy", bound=Callable[..., Any])
_RANKS: dict[Callable[..., Any], int] = {}


def ranked(rank: int) -> Callable[[_Remedy], _Remedy]:
    """Offer a remedy to the search, which tries low ranks first. A copy is about 2, twice the work 10."""

    def register(remedy: _Remedy) -> _Remedy:
        _RANKS[remedy] = rank
        return remedy

    return register


def ranks_in(module: ModuleType) -> dict[Callable[..., Any], int]:
    """The rank of each remedy that a module exports."""
    return {
        remedy: rank for remedy, rank in _RANKS.items() if remedy is getattr(module, remedy.__name__, None)
    }
