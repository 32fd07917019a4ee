"""Which of a plan's cases a run checks. The set is the same however the sweep is split or interrupted.

Each case has a number in the plan, its *place*. Each place is hashed to one of a fixed number of *buckets*,
and a shard owns some of the buckets. Of N cases, each bucket supplies a fixed quota: its first valid ones.
So an invalid case is replaced from its own bucket, and no shard needs the results of another.
"""

from __future__ import annotations

import heapq
import math
import re
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count

from .._errors import OutOfTime, UsageError
from .case import SweepCase
from .plan import SweepPlan
from .schedule import interleave

_BUCKETS = 120
_MOST_IDLE = 20_000  # after so many places in a row with nothing to check, the plan has ended
_IDLE_AN_INVALID_CASE = 10  # an invalid case counts as so many places, since the reference had to run
_PLACES_A_SOURCE = 10**10
_MOST_VARIANTS = 16


@dataclass(frozen=True)
class Shard:
    """Part `index` of `count`, as `--shard` names it."""

    index: int = 1
    count: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.index <= self.count <= _BUCKETS:
            raise UsageError(
                f"--shard {self} is out of range. Shards count from 1, as in 1/4 to 4/4, "
                f"and there can be {_BUCKETS}."
            )

    @staticmethod
    def parse(text: str) -> Shard:
        found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
        if found is None:
            raise UsageError(f"--shard {text} is not of the form I/N. Write 2/4 for the second of four.")
        return Shard(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def quotas(self, cases: int | None) -> list[float]:
        """How many of the whole sweep's cases each bucket supplies to this shard."""
        quotas: list[float] = [0] * _BUCKETS
        for bucket in range(self.index - 1, _BUCKETS, self.count):
            quotas[bucket] = math.inf if cases is None else len(range(bucket, cases, _BUCKETS))
        return quotas


def places(plan: SweepPlan, counted: bool) -> Iterator[tuple[int, SweepCase]]:
    """The plan's cases, each with its place. `counted` means a sweep with `--cases`, whose places rise.

    A timed sweep does not wait for borrowed samples, so its order varies. Each source numbers its own cases.
    """
    if counted:
        yield from enumerate(plan.cases())
        return
    place = -1

    def numbered(first: int, cases: Iterator[SweepCase]) -> Iterator[tuple[int, SweepCase]]:
        numbers = count(first)
        return ((next(numbers) if case.ops else -1, case) for case in cases)

    def interleaved() -> Iterator[SweepCase]:
        nonlocal place
        for number, case in interleave(
            (share, numbered(index * _PLACES_A_SOURCE, source.stream(plan.selection)))
            for index, (share, source) in enumerate(plan.sources)
        ):
            place = number
            yield case

    last, variant = -1, 0
    for case in plan.fit(interleaved()):  # `fit` may turn one case into several variants
        variant = variant + 1 if place == last >= 0 else 0
        last = place
        yield place + variant * (_PLACES_A_SOURCE // _MOST_VARIANTS), case


def _bucket(place: int) -> int:
    """The bucket of a place. The offset varies, so that no bucket gets only the cases of one source."""
    return (place + (place // _BUCKETS) ** 2 * 2_654_435_761 % 1_000_003) % _BUCKETS


class ShardQueue:
    """The queue of one shard's cases: `take` one, check it, and `settle` it. It is not thread-safe."""

    def __init__(self, plan: SweepPlan, shard: Shard, cases: int | None) -> None:
        self._places = places(plan, cases is not None)
        self._counted = cases is not None
        self._room = shard.quotas(cases)
        self._open = sum(room > 0 for room in self._room)  # buckets that still have room
        self._out: set[int] = set()  # places that are taken and not yet settled
        self._reserved: Counter[int] = Counter()  # cases that are out or ready, by bucket
        self._spares: dict[int, deque[tuple[int, SweepCase]]] = {}  # to replace cases that prove invalid
        self._ready: list[tuple[int, SweepCase]] = []
        self._next: float = 0
        self._idle = 0

    @property
    def frontier(self) -> float:
        """The place before which every case is settled. Only a sweep with `--cases` has one."""
        ahead = self._next if self._open else math.inf
        return min((ahead, *self._out, *(place for place, _ in self._ready[:1])))

    def catch_up(self, settled: Mapping[int, bool], deadline: float) -> Iterator[tuple[int, SweepCase]]:
        """For `--resume`: skip the places that an earlier run settled, and yield the valid ones."""
        for place, valid in settled.items():
            self._room[_bucket(place)] -= valid
        self._open = sum(room > 0 for room in self._room)
        left = len(settled)
        while left and (found := self._step(deadline)):
            if found[0] not in settled:
                self._offer(*found)
                continue
            left -= 1
            self._idle = 0
            if settled[found[0]]:
                yield found

    def take(self, deadline: float) -> tuple[int, SweepCase] | None:
        """The next case and its place. None if there is no more, unless a taken one proves invalid."""
        while not self._ready:
            if not self._open or (found := self._step(deadline)) is None:
                return None
            self._offer(*found)
        self._out.add(self._ready[0][0])
        return heapq.heappop(self._ready)

    def settle(self, place: int, valid: bool, ran: bool) -> None:
        """Say whether a taken case was valid. `ran` is whether the reference had to run to find that out."""
        bucket = _bucket(place)
        self._out.remove(place)
        self._reserved[bucket] -= 1
        self._idle = 0 if valid else self._idle + ran * _IDLE_AN_INVALID_CASE
        if not valid:
            self._room[bucket] += 1
            self._open += self._room[bucket] == 1
            if spares := self._spares.get(bucket):
                self._offer(*spares.popleft())
        if not self._reserved[bucket]:
            self._spares.pop(bucket, None)

    def _step(self, deadline: float) -> tuple[int, SweepCase] | None:
        if time.monotonic() > deadline:
            raise OutOfTime
        spent = self._next == math.inf or self._idle > _MOST_IDLE
        found = None if spent else next(self._places, None)
        self._next = found[0] + 1 if found else math.inf
        self._idle += 1
        return found

    def _offer(self, place: int, case: SweepCase) -> None:
        if place < 0:
            return
        bucket = _bucket(place)
        if self._room[bucket] > 0:
            self._room[bucket] -= 1
            self._open -= self._room[bucket] == 0
            self._reserved[bucket] += 1
            heapq.heappush(self._ready, (place, case))
        elif self._counted and self._reserved[bucket]:
            self._spares.setdefault(bucket, deque()).append((place, case))
