"""Further cases for a backend that keeps its kernels: a graph that has just passed, fed other values.

Compiling is nearly all that a case costs there. The plan lacks these cases, so only a timed sweep has them.
"""

from __future__ import annotations

import random
from collections.abc import Iterator

from ..._cases.variations.deployed import with_other_values
from ..._program import Program

_TURNS = 6  # on tinygrad, each costs about a fifteenth of the first call
_FIRST = -(1 << 33)  # the journal has the places down to -2**32 for the cases of known failures


def other_values(place: int, program: Program, seed: int) -> Iterator[tuple[int, Program]]:
    """The cases that follow the one at a place in the plan, each with a negative place of its own."""
    for turn in range(_TURNS):
        if changed := with_other_values(program, random.Random(f"{seed}/{place}/{turn}")):
            yield _FIRST - place * _TURNS - turn, changed
