"""From a failing window to the few nodes that it takes."""

from __future__ import annotations

from collections.abc import Callable

from .windows import Window

_SINGLY = 24  # nodes, up to which each is tried on its own


def narrow(window: Window, fails: Callable[[Window], bool]) -> Window:
    """A subset that still `fails`. Those left out are replaced by their recorded values."""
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
    """A small count for which `holds`, as it does for `most`. Short windows are cheap, so they go first."""
    low, high = 1, 2  # a single node has passed already
    while high < most and not holds(high):
        low, high = high, high * 2
    high = min(high, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
