"""Shares a plan's cases among several checkers, so that each operator mostly stays with one of them.

A process pays for the first call of a kernel: a GPU loads it, or even compiles it, which can take seconds.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable

from ..._cases.case import SweepCase

Placed = tuple[int, SweepCase]

_BATCHES_AHEAD = 2  # for each checker
_MOST_HELD = 4096  # `ShardQueue` takes a far longer run of unsettled cases for the end of the plan


class Dealer:
    """Holds a few cases ahead for each checker. One that has too few of its own takes over another's.

    It is not thread-safe.
    """

    def __init__(self, checkers: Iterable[Hashable], draw: Callable[[], Placed | None]) -> None:
        """`draw` gives the plan's next case, or None if there is none for now."""
        self._draw = draw
        self._hands: dict[Hashable, deque[Placed]] = {checker: deque() for checker in checkers}
        self._owners: dict[tuple[str, ...], deque[Placed]] = {}  # by operator

    def deal(self, checker: Hashable, count: int) -> list[Placed]:
        """Up to `count` cases for a checker. Fewer only if no other case is left."""
        own, hands = self._hands[checker], self._hands.values()
        room = min(_BATCHES_AHEAD * count * len(hands), _MOST_HELD) - sum(map(len, hands))
        while len(own) < count and room > 0 and (found := self._draw()):
            if (operator := found[1].ops[:1]) not in self._owners:
                self._owners[operator] = min(hands, key=len)
            self._owners[operator].append(found)
            room -= 1
        dealt: list[Placed] = []
        while len(dealt) < count and (hand := own or max(hands, key=len)):
            dealt += [hand.popleft() for _ in range(min(count - len(dealt), len(hand)))]
        return dealt
