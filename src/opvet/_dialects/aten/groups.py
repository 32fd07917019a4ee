"""The registry's answers by an operator's stem, for the modules that add rounding errors and record calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..._program.operators import Tag
from .registry import AtenOperator, entry, statistics_of, stem, tests_for_zero, traits

__all__ = ["statistics_of", "stem", "tests_for_zero", "traits"]


@dataclass(frozen=True)
class _Group:
    holds: Callable[[AtenOperator], bool]

    def match(self, name: str) -> bool:
        return self.holds(entry(name))

    __contains__ = match

    def __or__(self, other: _Group) -> _Group:
        return _Group(lambda own: self.holds(own) or other.holds(own))


ATTENTION = _Group(lambda own: own.attention)
BY_NORM = _Group(lambda own: own.by_norm)
CASTS = _Group(lambda own: Tag.CAST in own.tags)
FACTORISES = _Group(lambda own: own.factorises)
INTERPOLATES = _Group(lambda own: own.interpolates)
KEEP_WHOLE = _Group(lambda own: own.keeps_whole)
