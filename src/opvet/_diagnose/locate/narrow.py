"""Narrowing a failing window down to the few nodes that make it fail."""

from __future__ import annotations

from collections.abc import Callable

from .windows import Window

_SINGLY = 24  # in a window of up to so many nodes, they are left out one at a time, and not in chunks


def narrow(window: Window, fails: Callable[[Window], bool]) -> Window:
    """A subset that still `fails`. Recorded values take the place of the nodes that are left out."""
    nodes = sorted(window)
    # The shortest failing prefix ends at the fault, and its shortest failing suffix begins there.
    nodes = nodes[: _least(len(nodes), lambda count: fails(frozenset(nodes[:count])))]
    nodes = nodes[-_least(len(nodes), lambda count: fails(frozenset(nodes[-count:]))) :]
    size = max(len(nodes) // 4, 1) if len(nodes) > _SINGLY else 1
    while True:
        start = 1
        while start < len(nodes) - 1:
            rest = nodes[:start] + nodes[min(start + size, len(nodes) - 1) :]
            if fails(frozenset(rest)):
                nodes = rest
            else:
                start += size
        if size == 1 or len(nodes) > 4 * _SINGLY > 8 * size:
            return frozenset(nodes)
        size //= 2


def _least(most: int, holds: Callable[[int], bool]) -> int:
    """Find a small count for which `holds` is true, as it is for `most`. Small counts are tried first."""
    low, high = 1, 2  # a single node has passed already
    while high < most and not holds(high):
        low, high = high, high * 2
    high = min(high, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
