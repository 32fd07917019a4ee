"""Shrinking passes for the earlier calls of the same loaded model."""

from __future__ import annotations

from ..search import Likeness, Search
from ..sequences import with_a_plainer_call, with_fewer_calls


def drop_calls(search: Search) -> None:
    while search.best.same_model and search.attempt_any(with_fewer_calls(search.best), Likeness.VERDICT):
        pass


def plainer_calls(search: Search) -> None:
    for place in range(len(search.best.earlier) if search.best.same_model else 0):
        while search.attempt_any(with_a_plainer_call(search.best, place)):
            pass
