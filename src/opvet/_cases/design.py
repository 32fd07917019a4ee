"""A greedy covering design: each choice of a case is the one that meets the most new pairs of conditions.

A *factor* is something that a case chooses, such as its dtype, and a *condition* is a factor with one of its
values. Many faults need two conditions at once. A case that has ten conditions tries 45 pairs.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import TypeVar

Level = TypeVar("Level", bound=Hashable)

_NEW_CONDITION = 12  # the gain from a condition that no case has had; most faults need only one
_NEW_PAIR = 2  # besides 1 for a pair that has met at most once, as a third condition may have hidden a fault


class Design:
    """The pairs that the cases of one kernel have had. Call `choose` for each factor, and then `end_case`.

    A set of conditions is an integer with one bit for each, so a choice costs a few microseconds.
    """

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self._unmet: list[int] = []  # by a condition's number, those that it has not met, with itself
        self._seldom: list[int] = []  # those that it has not met twice
        self._numbers: defaultdict[Hashable, defaultdict[Hashable, int]] = defaultdict(
            partial(defaultdict, self._new_condition)
        )
        self._case = 0
        self._members: list[int] = []

    def choose(self, factor: Hashable, chances: Mapping[Level, float], usual: float = 0) -> Level:
        """A value of the factor for the present case. The first in `chances` is the ordinary one.

        Each value competes with its chance, which keeps unlikely and costly ones rare. With the chance
        `usual` the ordinary value is taken outright, since many faults lie on a kernel's most common path.
        """
        draw, numbers, gain_of = self.rng.random, self._numbers[factor], self._gain
        chosen, most = next(iter(chances)), 0.0
        if draw() >= usual:
            for level, chance in chances.items():
                if (luck := chance - draw()) > 0 and (gain := gain_of(numbers[level]) + luck) > most:
                    chosen, most = level, gain
        self._add(numbers[chosen])
        return chosen

    def choose_whole(self, options: Mapping[Level, Iterable[str]]) -> Level:
        """One of several options, each of which brings its own conditions."""
        known = self._numbers[None]
        numbered = {option: [known[each] for each in own] for option, own in options.items()}

        def gain(option: Level) -> float:
            # Later choices pair up with this one, so a condition with few partners so far promises most.
            partners = min([(~self._unmet[number]).bit_count() for number in numbered[option]], default=0)
            return sum(map(self._gain, numbered[option])) + self.rng.random() * (3 + 120 / (1 + partners))

        chosen = max(options, key=gain) if len(options) > 1 else next(iter(options))
        for number in numbered[chosen]:
            self._add(number)
        return chosen

    def end_case(self, hiding: tuple[Hashable, Hashable] | None = None) -> None:
        """Count the case's pairs as met. If the condition `hiding` hides other faults, count only its own."""
        veil = hiding and self._numbers[hiding[0]][hiding[1]]
        others, unmet, seldom = ~self._case, self._unmet, self._seldom
        for number in self._members:
            left = ~(1 << veil) if isinstance(veil, int) and veil != number else others
            seldom[number] &= unmet[number] | left
            unmet[number] &= left
        self._case = 0
        self._members.clear()

    def _add(self, number: int) -> None:
        self._case |= 1 << number
        self._members.append(number)

    def _gain(self, number: int) -> int:
        unmet, case = self._unmet[number], self._case
        pairs = _NEW_PAIR * (case & unmet).bit_count() + (case & self._seldom[number]).bit_count()
        return pairs + _NEW_CONDITION * (unmet >> number & 1)

    def _new_condition(self) -> int:
        self._unmet.append(-1)  # every bit
        self._seldom.append(-1)
        return len(self._unmet) - 1
