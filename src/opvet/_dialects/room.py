"""A limit on the reference's memory, since a small case may have a result that would fill the machine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from .._errors import NoReference
from .contract import Evaluation

_T = TypeVar("_T")
_BYTES_AN_ELEMENT = 48  # that judging a result takes

_room: int | None = None


@contextlib.contextmanager
def in_room(room: int | None) -> Iterator[None]:
    """Let each new fork take this many bytes at most. A case that wants more is left undecided."""
    global _room
    before, _room = _room, room
    try:
        yield
    finally:
        _room = before


def given() -> int | None:
    """The room that is in force, for another process to take over."""
    return _room


def limit_memory() -> None:
    """In a fork: have allocations fail once it has outgrown its room. Linux would grant them."""
    import resource

    if _room:
        used = 1024 * int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0])
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or used + _room < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (used + _room, hard))


def fitting(result: _T) -> _T:
    """What a call of the reference gave. Raises NoReference if judging that would take more room."""
    if _room and isinstance(result, Evaluation) and result.elements * _BYTES_AN_ELEMENT > _room:
        raise NoReference(f"its {result.elements:,} results would take too much memory")
    return result
