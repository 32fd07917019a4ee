"""Merge streams of work so that each gets its share of every prefix."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def interleave(
    streams: Iterable[tuple[float, Iterator[Item]]], cost: Callable[[Item], float] = lambda _: 1
) -> Iterator[Item]:
    """Items of (weight, stream) pairs, such that the cost spent on a stream follows its weight.

    A stream is not touched before its turn. An item that costs more than 1 waits until its stream
    has earned half of the excess, so cheap items come before costly ones.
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
