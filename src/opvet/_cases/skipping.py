"""Skip the cases inside a finding's trigger, so that a sweep spends its time on new faults."""

from __future__ import annotations

import random
from collections import Counter
from weakref import WeakKeyDictionary

from .._diagnose.finding_set import FindingSet
from .._judge import Outcome, Symptom, Verdict
from .._program import Program
from .._program.trigger import Trigger
from .variations import extents

_FIRST_SPOT_CHECKS, _SPOT_CHECK_EVERY = 4, 8
_PASSES_TO_LOOSEN = 4
_MOST_AXES = 6
_MOST_MOVED_ELEMENTS = 1 << 14


class TriggerSkipper:
    """Ask `instead` before a case runs, and `note` its outcome. It is not thread-safe.

    A few cases inside each trigger still run, as spot checks. If they keep passing, the trigger is too wide.
    """

    def __init__(self, finding_set: FindingSet) -> None:
        self._finding_set = finding_set
        self._covered: Counter[str] = Counter()
        self._spot_checks: WeakKeyDictionary[Program, str] = WeakKeyDictionary()
        self._passed: dict[str, list[bool]] = {}

    def instead(self, program: Program) -> Program | None:
        """The Program to run for this case: itself, a similar one outside the trigger, or None."""
        finding = self._finding_set.covering(program)
        if finding is None or finding.trigger is None:
            return program
        self._covered[finding.id] += 1
        count = self._covered[finding.id]
        fatal = finding.outcome.symptom in (Symptom.DIED, Symptom.HUNG)
        if not fatal and (count <= _FIRST_SPOT_CHECKS or count % _SPOT_CHECK_EVERY == 0):
            self._spot_checks[program] = finding.id  # in case the trigger is too wide
            return program
        moved = _in_whole_tiles(program, finding.trigger)
        return None if moved is None or self._finding_set.covering(moved) else moved

    def note(self, program: Program, outcome: Outcome) -> tuple[str, str] | None:
        """Record a spot check. If its trigger is now loosened, give the finding's id and the note."""
        name = self._spot_checks.pop(program, None)
        if name is None or not outcome.verdict.judged:
            return None
        passed = self._passed.setdefault(name, [])
        passed.append(outcome.verdict is Verdict.OK)
        finding = self._finding_set.covering(program) if passed[-1] else None
        if finding is None or sum(passed) < max(_PASSES_TO_LOOSEN, len(passed) / 2):
            return None
        note = f"{sum(passed)} of {len(passed)} later cases met the trigger and passed: it is too wide."
        loosen(self._finding_set, finding.id, note)
        return finding.id, note


def loosen(finding_set: FindingSet, name: str, note: str) -> None:
    """Stop skipping the cases inside a finding's trigger. Those that fail still count for the finding."""
    finding = next((each for each in finding_set.findings if each.id == name), None)
    if finding and name not in finding_set.too_wide:
        finding_set.too_wide.add(name)
        finding_set.amend(name, notes=(*finding.notes, note))


def _in_whole_tiles(program: Program, trigger: Trigger) -> Program | None:
    """The case with an extent rounded up to a multiple of the trigger's modulus, if it has one.

    Nearly every case has a remainder, so skipping them all would leave nothing to check.
    """
    conditions = (condition for way in trigger.ways for condition in way.conditions)
    tile = max((each.modulus for each in conditions if each.test == "!="), default=0)
    if not tile or program.elements > _MOST_MOVED_ELEMENTS:
        return None
    shapes = {name: tensor.shape for name, tensor in program.inputs.items()}
    axes = [(name, axis) for name, axis in extents.axes(program) if shapes[name][axis] % tile]
    for name, axis in sorted(axes, key=lambda each: len(shapes[each[0]]) - each[1])[:_MOST_AXES]:
        extent = shapes[name][axis]
        moved = extents.with_extent(program, name, axis, extent + -extent % tile, random.Random(extent))
        if moved is not None and not trigger.matches(moved):
            return moved
    return None
