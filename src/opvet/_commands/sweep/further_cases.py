"""The cases that follow one which has just passed, as they cost far less than a new one.

The plan lacks them, so only a timed sweep has them, and each has a negative place of its own.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Iterator, Sequence

from ..._backends.check import Checker
from ..._cases.case import Selection, SweepCase, no_case
from ..._cases.equivalents import MOST_EQUIVALENTS, Rests
from ..._cases.variations.deployed import with_other_values
from ..._program import Program
from .remote_checkers import checked_anywhere
from .stats import Checked

_TURNS = 6  # on tinygrad, each costs about a fifteenth of the first call
_FIRST = -(1 << 33)  # the journal has the places down to -2**32 for the cases of known failures

Taken = tuple[int, SweepCase, Program, bool]  # the first fields of `Checked`


class FurtherCases:
    """Checks a sweep's cases with their equivalents, if it has those. Any thread may use it."""

    def __init__(self, selection: Selection) -> None:
        self._selection, self._rests, self._lock = selection, Rests(), threading.Lock()

    def check(self, checker: Checker, batch: Sequence[Taken]) -> list[Checked]:
        """The cases and then their equivalents, in the order in which they ran."""
        wanted, seed = self._selection.equivalents, self._selection.seed
        with self._lock:
            seeds = [
                f"{seed}/{place}" if wanted and not self._rests.is_resting(program) else ""
                for place, _, program, _ in batch
            ]
        found = checked_anywhere(checker, [program for _, _, program, _ in batch], seeds)
        checked = [Checked(*taken, outcome) for taken, (outcome, _) in zip(batch, found, strict=True)]
        with self._lock:
            for (place, case, program, _), (_, others) in zip(batch, found, strict=True):
                self._rests.note(program, others)
                for turn, (kind, call, outcome) in enumerate(others):
                    own = SweepCase(call.ops, case.dtype, kind, no_case)
                    checked.append(Checked(_place_after(place, turn), own, call, True, outcome))
        return checked


def _place_after(place: int, turn: int) -> int:
    """The place of a case that follows the one at a place in the plan."""
    return _FIRST - place * max(_TURNS, MOST_EQUIVALENTS) - turn


def other_values(place: int, program: Program, seed: int) -> Iterator[tuple[int, Program]]:
    """For a backend that keeps its kernels: the same graph fed other values, each with its place."""
    for turn in range(_TURNS):
        if changed := with_other_values(program, random.Random(f"{seed}/{place}/{turn}")):
            yield _place_after(place, turn), changed
