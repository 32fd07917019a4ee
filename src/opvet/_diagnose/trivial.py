"""Recognising cases in which nothing is computed, as with a factor of 0. Their passing proves nothing."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .._dialects import try_evaluate
from .._program import Program, Recipe, dtypes, edits, roles

_MOST_ELEMENTS = 1 << 12
_DRAWS = ((0.25, 1.0), (-1.0, -0.25), (-40.0, 40.0))


def is_trivial(program: Program, output: str) -> bool:
    """Whether this result is a constant, or a copy of one input, for all values that were tried."""
    if program.elements > _MOST_ELEMENTS:
        return False
    copied, constant, first = set(program.inputs), True, None
    for case in _drawn(program):
        result = results.values.get(output) if (results := try_evaluate(case)) else None
        if result is None or not dtypes.is_float(result.dtype):  # few whole numbers are alike by chance
            return False
        first = result.data if first is None else first
        constant &= np.array_equal(first, result.data)
        copied = {
            name
            for name in copied
            if case.inputs[name].dtype == result.dtype
            and np.array_equal(dtypes.widen(case.inputs[name].values), result.data)
        }
        if not (constant or copied):
            return False
    return first is not None


def _drawn(program: Program) -> Iterator[Program]:
    """Positive, negative and large values. Inputs differ in scale, so that none is always the largest."""
    names = [name for name in roles.data_inputs(program) if dtypes.is_float(program.inputs[name].dtype)]
    for turn, (low, high) in enumerate(_DRAWS if names else ()):
        inputs = {}
        for place, name in enumerate(names):
            scale = 4.0**place if place < 4 else 1.0
            recipe = Recipe("uniform", 10 * turn + place, low * scale, high * scale)
            inputs[name] = edits.with_values(program.inputs[name], recipe)
        yield edits.with_inputs(program, inputs)
