"""Merge streams so that each has its share of the work, wherever the merged stream is cut off."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def interleave(
    streams: Iterable[tuple[float, Iterator[Item]]], cost: Callable[[Item], float] = lambda _: 1
) -> Iterator[Item]:
    """Merge (weight, stream) pairs. The total cost of a stream's items is proportional to its weight.

    A stream is not read before its turn. An item that costs more than 1 is delayed by half of its excess,
    so cheap items come before costly ones.
    """
    listed = list(streams)
    waiting = [(0.5 / weight, place) for place, (weight, _) in enumerate(listed)]
    heapq.heapify(waiting)
    held: dict[int, Item] = {}
    while waiting:
        due, place = waiting[0]
        weight, stream = listed[place]
        if place in held:
            item = held.pop(place)
            heapq.heapreplace(waiting, (due + (cost(item) + 1) / 2 / weight, place))
            yield item
            continue
        try:
            held[place] = next(stream)
        except StopIteration:
            heapq.heappop(waiting)
        else:
            heapq.heapreplace(waiting, (due + (cost(held[place]) - 1) / 2 / weight, place))
