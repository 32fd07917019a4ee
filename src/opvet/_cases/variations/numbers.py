"""Variations of a call's real numbers, such as a margin or an epsilon. Samples mostly leave them alone."""

from __future__ import annotations

import math
import random

from ..._dialects import dialect
from ..._program import Program, edits
from . import preconditions


def real_attributes(program: Program) -> dict[str, float]:
    """The positive ones, defaults included. A zero mostly turns something off, such as dropout."""
    if preconditions.is_rigid(program):
        return {}
    node = program.nodes[0]
    args = {**dialect(program.dialect).defaults(node, program.opsets), **node.args}
    return {key: arg for key, arg in args.items() if isinstance(arg, float) and 0 < arg < math.inf}


def with_another_number(program: Program, rng: random.Random) -> Program | None:
    """One of the `real_attributes` changed. A fraction stays a fraction."""
    if not (numbers := real_attributes(program)):
        return None
    key = rng.choice(list(numbers))
    return edits.with_argument(program, 0, key, numbers[key] / 2 + 0.125)
