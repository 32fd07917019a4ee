"""Finding a fault's trigger, by varying one thing at a time in its smallest case."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._judge import Outcome
from .._program import Program
from .._program.facts import KINDS, Fact
from .._program.trigger import Condition, Trigger, show
from . import extents, probes, spellings, value_classes
from .cached_checker import CachedChecker, StageOver
from .induction import Observation, is_ceiling
from .survey import Survey

_ROUNDS = 4
_LOOSE = 0.1  # the share of nearby cases that may meet a trigger and pass, as by luck
_INCIDENTAL = ("extent", "size", "product", "rank", "item", "broadcasts")  # to where shrinking ended


@dataclass(frozen=True)
class Explanation:
    """A trigger, with a sentence on the nearest case that passes."""

    trigger: Trigger | None  # None if time ran out before every kind of condition was tried
    neighbour: str = ""
    notes: tuple[str, ...] = ()


def explain(
    cached: CachedChecker,
    program: Program,
    outcome: Outcome,
    first: Program | None = None,
    known: Sequence[Trigger] = (),
    *,
    one_fault: bool = False,
) -> Explanation:
    """Find the trigger of a shrunk failing case. It claims only what was tried.

    `first` is a larger failing case of the same nodes, and `known` are the triggers of other faults. With
    `one_fault`, the trigger covers `first` even if that looks like another fault.
    """
    if program.earlier:  # each probe would need a process of its own
        calls = "call" if len(program.earlier) == 1 else "calls"
        where = " of the same loaded model" if program.same_model else ""
        return Explanation(Trigger.of(program), f"it fails after the earlier {calls}{where}; alone it passes")
    survey = Survey(cached, program, outcome, known)
    try:
        extents.go_below(survey)
        for vary in probes.SETTINGS:
            for proposals in vary(program, survey.few):
                survey.record(survey.first_valid(proposals))
        value_classes.vary_values(survey)
    except StageOver:
        return Explanation(None, _neighbours(survey, survey.conditions()))
    notes = ["Time ran out while the trigger was tested, so it may be too narrow or too wide."]
    seen = Observation(first, failed=True) if first is not None and first.ops == program.ops else None
    with contextlib.suppress(StageOver):
        extents.vary_extents(survey)
        extents.give_room(survey, survey.conditions())
        _admit(survey, seen, one_fault)
        _refine(survey)
        notes.clear()
    cut_short = bool(notes)
    _admit(survey, seen, one_fault)
    conditions, unexplained = survey.induced()
    trigger = Trigger.of(program, conditions)
    with contextlib.suppress(StageOver):
        trigger = _with_siblings(survey, conditions)
    if unexplained:
        tried = len(survey.samples)
        notes.append(f"{len(unexplained)} of {tried} nearby cases meet the trigger and pass all the same.")
    trigger = replace(trigger, loose=cut_short or len(unexplained) > _LOOSE * len(survey.samples))
    return Explanation(trigger, _neighbours(survey, conditions), tuple(notes))


def _refine(survey: Survey) -> None:
    """Test the bounds of each condition, until the conditions no longer change."""
    tested: set[Condition] = set()
    for _ in range(_ROUNDS):
        conditions = survey.conditions()
        new = [condition for condition in conditions if condition not in tested]
        if not new:
            return
        for condition in new:
            of_values = KINDS[condition.fact.kind].of_values
            (value_classes.tighten_values if of_values else extents.tighten)(survey, condition)
        tested.update(new)
        conditions = survey.conditions()
        extents.challenge(survey, conditions)
    while untested := {each.fact for each in survey.conditions() if is_ceiling(each) and each not in tested}:
        survey.unbounded |= untested


def _admit(survey: Survey, seen: Observation | None, one_fault: bool) -> None:
    """Add the case that was first seen to the samples, unless it seems to show another fault."""
    if seen is None or seen in survey.samples:
        return

    def is_clean(*more: Observation) -> bool:
        return all(sample.of_values for sample in survey.induced(*more)[1])

    missed = filter(seen.misses, survey.conditions())
    firm = any(not is_ceiling(each) and each.fact.kind not in _INCIDENTAL for each in missed)
    if one_fault or not firm or not is_clean() or is_clean(seen):
        survey.samples.append(seen)


def _with_siblings(survey: Survey, conditions: Sequence[Condition]) -> Trigger:
    """The trigger, extended to each operator of the same family that fails and passes on the same cases."""
    program = survey.program
    trigger = Trigger.of(program, conditions)
    if len(program.nodes) > 1 or not conditions:
        return trigger
    passing = [near.program for each in conditions if (near := survey.nearest_pass(each, conditions))]
    ops = [program.nodes[0].op]
    for op in spellings.siblings(ops[0]):
        own = replace(trigger, ops=((op,),))
        proposals = (case for case in spellings.respelt(program, op) if own.matches(case))
        sample = survey.judge(survey.first_valid(proposals))
        if sample is not None and sample.failed:
            controls = (survey.judge(survey.first_valid(spellings.respelt(case, op))) for case in passing)
            if not any(control is not None and control.failed for control in controls):
                ops.append(op)
    return replace(trigger, ops=(tuple(ops),))


def _neighbours(survey: Survey, conditions: Sequence[Condition]) -> str:
    texts = []
    for condition in conditions:
        if near := survey.nearest_pass(condition, conditions):
            texts.append(_contrast(condition, survey.nearest_failure(condition), near))
    return ". ".join(dict.fromkeys(texts))


def _contrast(condition: Condition, failing: Observation, passing: Observation) -> str:
    fact = condition.fact
    if fact.kind in ("mixed kinds", "mixed dtypes"):
        bad, good = (
            " with ".join(tensor.dtype for tensor in sample.calls[fact.node].operands.values())
            for sample in (failing, passing)
        )
        return f"{bad} fails; {good} passes"
    if fact.kind == "unequal":
        fact = replace(fact, kind="attribute")
        bad, good = failing.value(fact), passing.value(fact)
        if isinstance(bad, tuple) and isinstance(good, int):
            return f"{fact} {bad} fails; {(good,) * len(bad)} passes"
    elif isinstance(condition.value, bool):
        return f"it passes when {replace(condition, value=not condition.value)}"
    return f"{_subject(fact)} {_number(failing.value(fact))} fails; {_number(passing.value(fact))} passes"


def _subject(fact: Fact) -> str:
    return f"a row of {fact.arg} with the maximum" if fact.kind == "row maximum" else str(fact)


def _number(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    if value is None:
        return "left out"
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if type(value) is int else show(value)
