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
from . import calls, operands, preconditions
from .operands import in_dtype, main_input, possible_dtypes

__all__ = ["Variation", "in_dtype", "main_input", "possible_dtypes", "variations"]


@dataclass(frozen=True, eq=False)
class Variation:
    """A change, and the kind of trigger that it aims at.

    The name of the function is the label in `--list`, and seeds its cases.
    """

    kind: CaseKind
    change: Change
    weight: float = 1  # how often it is drawn, relative to the others

    @property
    def label(self) -> str:
        return self.change.__name__.replace("_", " ")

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
    """The variations that a dialect's cases get, whatever their source. They are applied in this order."""
    broadcast = _variation(CaseKind.LAYOUT, operands.with_a_broadcast_operand, 0.6)
    state = [
        _variation(CaseKind.STATE, calls.repeated, 0.3),
        _variation(CaseKind.STATE, calls.after_a_near_twin, 0.6),
    ]
    if FEATURES[dialect].has_opsets:
        own = [
            _variation(CaseKind.OPSET, calls.in_an_older_opset, 2),
            _variation(CaseKind.CONSTANT, operands.with_constants, 2),
            _variation(CaseKind.DYNAMIC, operands.with_dynamic_axes),
        ]
        return (broadcast, *own, *state)
    from . import aten_forms  # imports PyTorch

    own = [
        _variation(CaseKind.IN_PLACE, aten_forms.in_place),
        _variation(CaseKind.OUT, aten_forms.into_out),
        _variation(CaseKind.BACKWARD, aten_forms.backward),
        _variation(CaseKind.LAYOUT, operands.in_another_layout, 4),
        _variation(CaseKind.LAYOUT, operands.in_channels_last, 1.5),
        _variation(CaseKind.CONSTANT, operands.with_constants, 0.2),
        _variation(CaseKind.DYNAMIC, operands.with_dynamic_axes, 0.2),
    ]
    return (broadcast, *own, *state)
