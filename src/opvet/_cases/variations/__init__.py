"""Variations: changes that make a new case from any valid call, each aimed at one kind of trigger.

A change returns None if it does not apply. It must keep the `preconditions`, which the reference cannot
check. It may break other rules, and the reference then refuses the case.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from ..._dialects.features import FEATURES
from ..._program import Program
from ..case import CaseKind, Change
from . import calls, extents, operands, preconditions
from .operands import in_dtype, main_input, possible_dtypes

__all__ = ["Variation", "in_dtype", "main_input", "possible_dtypes", "variations", "varied"]


@dataclass(frozen=True, eq=False)
class Variation:
    """A change, and the kind of trigger that it aims at.

    The name of the function is the label in `--list`, and seeds its cases. Renaming it changes the plan.
    """

    kind: CaseKind
    change: Change
    weight: float = 1  # how often it is drawn, relative to the others

    @property
    def label(self) -> str:
        return self.change.__name__.replace("_", " ")

    @property
    def retypes(self) -> bool:
        """Whether it changes the dtype that a case is named after."""
        return self.change is operands.in_another_dtype

    def __call__(self, program: Program, rng: random.Random) -> Program | None:
        changed = self.change(program, rng)
        return changed if changed is not None and preconditions.divides_safely(changed) else None

    def __reduce__(self) -> tuple[object, ...]:
        return _one_of_a_kind, (self.kind, self.change, self.weight)


@cache
def _one_of_a_kind(kind: CaseKind, change: Change, weight: float) -> Variation:
    """Variations are compared by identity, so one that was pickled must come back as the same object."""
    return Variation(kind, change, weight)


def _variation(kind: CaseKind, change: Change, weight: float = 1) -> Variation:
    return _one_of_a_kind(kind, change, weight)


@cache
def variations(dialect: str) -> Sequence[Variation]:
    """A dialect's variations, in the order in which they are applied. None undoes an earlier one."""
    first = [
        _variation(CaseKind.EXTENT, extents.past_a_limit, 0.8),
        _variation(CaseKind.EXTENT, extents.product_past_a_limit, 0.2),
        _variation(CaseKind.EXTENT, extents.with_an_extent_of_one, 0.4),
        _variation(CaseKind.REMAINDER, extents.with_a_remainder, 3),
        _variation(CaseKind.REMAINDER, extents.with_a_nearby_extent, 0.4),
        _variation(CaseKind.EXTENT, extents.of_higher_rank, 0.3),
        _variation(CaseKind.EMPTY, extents.emptied, 0.4),
        _variation(CaseKind.ATTRIBUTE, calls.along_another_axis),
        _variation(CaseKind.LAYOUT, operands.with_a_broadcast_operand, 0.6),
        _variation(CaseKind.DTYPE, operands.in_another_dtype, 2),
        _variation(CaseKind.VALUES, operands.with_unusual_values, 4),
    ]
    last = [
        _variation(CaseKind.STATE, calls.repeated, 0.3),
        _variation(CaseKind.STATE, calls.after_a_near_twin, 0.6),
    ]
    if FEATURES[dialect].has_opsets:
        own = [
            _variation(CaseKind.OPSET, calls.in_an_older_opset, 2),
            _variation(CaseKind.CONSTANT, operands.with_constants, 2),
            _variation(CaseKind.DYNAMIC, operands.with_dynamic_axes),
        ]
        return (*first, *own, *last)
    from . import aten_forms  # imports PyTorch

    own = [
        _variation(CaseKind.DTYPE, operands.with_mixed_dtypes),
        _variation(CaseKind.IN_PLACE, aten_forms.in_place),
        _variation(CaseKind.OUT, aten_forms.into_out, 1.5),
        _variation(CaseKind.BACKWARD, aten_forms.backward, 2.5),
        _variation(CaseKind.LAYOUT, operands.in_another_layout, 4),
        _variation(CaseKind.LAYOUT, operands.in_channels_last, 1.5),
        _variation(CaseKind.CONSTANT, operands.with_constants, 0.2),
        _variation(CaseKind.DYNAMIC, operands.with_dynamic_axes, 0.2),
    ]
    return (*first, *own, *last)


def varied(
    program: Program, chosen: Sequence[Variation], rng: random.Random, dtype: str | None = None
) -> Program | None:
    """Apply the chosen variations, and convert to `dtype` if one is given.

    None if the first variation or the dtype does not apply. Other variations that do not apply are left out.
    """
    changed: Program | None
    for variation in variations(program.dialect):
        if variation.retypes and dtype:
            changed = in_dtype(program, dtype, rng)
            if changed is None or not preconditions.divides_safely(changed):
                return None
        elif variation in chosen:
            changed = variation(program, rng)
            if changed is None and variation is chosen[0]:
                return None
        else:
            continue
        program = changed or program
    return program
