"""Finding a fault's trigger, by varying one thing at a time in its smallest case."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._judge import Outcome
from .._program import Program, edits
from .._program.facts import KINDS, OF_LAYOUT, RELATIONS, SIZES, VIEWS, Fact
from .._program.measures import SPECIAL
from .._program.trigger import Condition, Trigger, show
from . import extents, probes, spellings, value_classes
from .cached_checker import CachedChecker, StageOver
from .holding import Walk
from .induction import is_ceiling, spares_extents
from .observation import Observation
from .survey import Survey

_ROUNDS = 4
_HOLDING = 0.8  # of the time that is left for the trigger; the rest is for related operators
_LOOSE = 0.1  # the share of nearby cases that may meet a trigger and pass, as by luck
_LONGEST_LIST = 2  # of values that a first guess leaves out
_FRESH_WEIGHT = 0.5  # a random case is lucky more often than a probe is
# These may only reflect where shrinking ended.
_INCIDENTAL = ("extent", "product", "rank", "item", "broadcasts", *SIZES, *RELATIONS)


@dataclass(frozen=True)
class Explanation:
    """A trigger, with a sentence on the nearest case that passes."""

    trigger: Trigger | None  # None if time ran out before any condition was found
    neighbour: str = ""
    notes: tuple[str, ...] = ()
    is_guess: bool = False  # time ran out before every kind of condition was tried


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
    seen = Observation(first, failed=True) if first is not None and first.ops == program.ops else None
    try:
        extents.go_below(survey)
        for vary in probes.SETTINGS:
            for proposals in vary(program, survey.few):
                survey.record(survey.first_valid(proposals))
        value_classes.vary_values(survey)
    except StageOver:
        _admit(survey, seen, one_fault)
        return _first_guess(survey)
    notes = ["Time ran out while the trigger was tested, so it may be too narrow or too wide."]
    with contextlib.suppress(StageOver):
        extents.vary_extents(survey)
        _restore(survey)
        extents.vary_together(survey, survey.conditions())
        extents.give_room(survey, survey.conditions())
        _admit(survey, seen, one_fault)
        _refine(survey)
        notes.clear()
    cut_short = bool(notes)
    _admit(survey, seen, one_fault)
    probed = set(survey.samples)
    held, strays = set[Condition](), list[Observation]()
    with contextlib.suppress(StageOver), cached.share_of_stage(_HOLDING):
        _hold(survey, seen, held, strays)
    conditions, unexplained = _supported(survey, held)
    widened = [_up_to_a_pass(survey, each, conditions) for each in conditions]
    trigger = Trigger.of(program, widened)
    with contextlib.suppress(StageOver):
        trigger = _with_siblings(survey, widened)
    if unexplained:
        tried = len(survey.samples)
        notes.append(f"{len(unexplained)} of {tried} nearby cases meet the trigger and pass all the same.")
    if strays:
        notes.append(f"Of the cases outside the trigger, {len(strays)} failed too, perhaps of another fault.")
    passed = sum(1 if sample in probed else _FRESH_WEIGHT for sample in unexplained)
    trigger = replace(trigger, loose=cut_short or passed > _LOOSE * len(survey.samples))
    return Explanation(trigger, _neighbours(survey, conditions), tuple(notes))


def _first_guess(survey: Survey) -> Explanation:
    """A loose trigger from the first few probes. It leaves out little more than what was seen to pass."""
    conditions = survey.conditions()
    widest = [wider for each in conditions if (wider := _widest(survey, each, conditions))]
    trigger = replace(Trigger.of(survey.program, widest), loose=True) if widest else None
    note = "Time ran out before every kind of condition was tried, so the trigger is a first guess."
    return Explanation(trigger, _neighbours(survey, conditions), (note,) if trigger else (), True)


def _widest(survey: Survey, condition: Condition, conditions: Sequence[Condition]) -> Condition | None:
    """A condition that takes in the values that were not tried. None if it is too doubtful for that."""
    fact, near = condition.fact, survey.nearest_pass(condition, conditions)
    if near is None or is_ceiling(condition) or _denies_a_view(condition) or _counts_elements(condition):
        return None
    if KINDS[fact.kind].of_values:
        return condition if fact.kind in SPECIAL else None
    if condition.test == ">=":
        return _up_to_a_pass(survey, condition, conditions)
    if condition.test not in ("==", "in") or condition.modulus or isinstance(condition.value, bool):
        return condition
    passing = (each for each in survey.samples if not each.failed and each.breaks(condition))
    spared = tuple(dict.fromkeys(each.value(fact) for each in passing))
    if len(spared) > _LONGEST_LIST:  # so most values have been tried
        return condition
    return Condition(fact, "not in", spared) if len(spared) > 1 else Condition(fact, "!=", *spared)


def _up_to_a_pass(survey: Survey, condition: Condition, conditions: Sequence[Condition]) -> Condition:
    """A lower bound just past the nearest case that passes, unless bisection has found its place."""
    if condition.test != ">=" or KINDS[condition.fact.kind].of_values:
        return condition
    near = survey.nearest_pass(condition, conditions)
    passing = near and near.value(condition.fact)
    if type(passing) is float:
        return replace(
            condition, value=min(float(f"{passing + (abs(passing) or 0.001) / 1000:.4g}"), condition.value)
        )
    if type(passing) is int and type(condition.value) is int and condition not in survey.tested:
        return replace(condition, value=passing + 1)
    return condition


def _counts_elements(condition: Condition) -> bool:
    return condition.fact.kind in ("role", "extent", "product", *SIZES) and type(condition.value) is not bool


def _denies_a_view(condition: Condition) -> bool:
    """Such a condition tells only which probes passed. One tensor can be transposed, sliced and offset."""
    return condition.fact.kind in VIEWS and condition.value is False


def _restore(survey: Survey) -> None:
    """Give the case what shrinking has taken from it: axes, operands, groups, and room for other settings."""
    if survey.few:
        return
    program = survey.program
    extents.add_last_axis(survey)
    extents.narrow_fixed_axes(survey)
    larger = extents.spacious(survey)
    groups = [*probes.of_operands(program), *probes.of_groups(program), *probes.of_one_dtype(program)]
    if larger:
        groups += probes.of_strides(larger)
        if edits.highest_rank(larger) == edits.highest_rank(program):
            pairs = zip(
                probes.of_attributes(program, False), probes.of_attributes(larger, False), strict=False
            )
            groups += [roomy for cramped, roomy in pairs if not survey.first_valid(cramped)]
    for proposals in groups:
        survey.record(survey.first_valid(proposals))


def _refine(survey: Survey) -> None:
    """Test the bounds of each condition, until the conditions no longer change."""
    tested = survey.tested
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


def _hold(survey: Survey, seen: Observation | None, held: set[Condition], strays: list[Observation]) -> None:
    """Run fresh cases, and revise the conditions until those predict them.

    `held` gets the conditions outside which fresh cases passed, and `strays` the failures that no condition
    could take in.
    """
    starts = [survey.samples[0], survey.judge(extents.spacious(survey)), seen]
    failing = [
        each for each in starts if each and each.failed and (each is not seen or seen in survey.samples)
    ]
    walk = Walk(survey, [each for each in failing if survey.valid(each.program)] or failing[:1])

    def take(samples: Iterable[Observation], conditions: Sequence[Condition]) -> None:
        for sample in samples:
            if sample.failed and any(map(sample.misses, conditions)):
                _admit(survey, sample, one_fault=False)
                strays.extend([] if sample in survey.samples else [sample])
            else:
                survey.samples.append(sample)

    for turn in range(_ROUNDS):
        before = survey.conditions()
        take(walk.inside(0.25 if turn else 1), before)
        _refine(survey)
        conditions = survey.conditions()
        for condition in [each for each in conditions if each not in held]:
            take(walk.outside(condition, conditions), conditions)
            held.add(condition)
        if survey.conditions() == before:
            return


def _supported(survey: Survey, held: set[Condition]) -> tuple[list[Condition], list[Observation]]:
    """The conditions, less the bounds that rest on one passing case and were not held against others.

    Also the passing cases that the remaining ones do not account for.
    """
    conditions, unexplained = survey.induced()
    kept, passing = list(conditions), [sample for sample in survey.samples if not sample.failed]
    on_values = {each for each in (*conditions, *held) if KINDS[each.fact.kind].of_values}
    # If one operand can make up for another, a product or a quotient matters, and no bound on either is true.
    bounded = {each.fact for each in held & on_values if each.test != "=="}
    traded = len({(fact.node, fact.arg) for fact in bounded}) > 1 and bounded - {x.fact for x in conditions}

    def is_doubtful(condition: Condition, own: Sequence[Observation]) -> bool:
        if condition not in on_values:
            return bool(held) and condition not in held and len(own) < 2
        if condition.test != "==" and (traded or not (held or condition in survey.tested)):
            return True
        # If others on values were held, this one has taken the place of one that gave way.
        return bool(held & on_values) and condition not in held and condition.fact.kind not in SPECIAL

    for condition in conditions:
        own = [x for x in passing if [each for each in kept if x.misses(each)] == [condition]]
        not_empty = _counts_elements(condition) and (condition.test, condition.value) == (">=", 1)
        if _denies_a_view(condition) or not_empty:
            kept.remove(condition)
        elif is_doubtful(condition, own):
            kept.remove(condition)
            unexplained = [*unexplained, *own]
    return kept, unexplained


def _admit(survey: Survey, seen: Observation | None, one_fault: bool) -> None:
    """Add a failing case to the samples, unless it seems to show another fault."""
    if seen is None or seen in survey.samples:
        return

    def is_clean(*more: Observation) -> bool:
        return all(sample.of_values for sample in survey.induced(*more)[1])

    firm = any(map(_is_firm, filter(seen.misses, survey.conditions())))
    if one_fault or not firm or not is_clean() or is_clean(seen):
        survey.samples.append(seen)


def _is_firm(condition: Condition) -> bool:
    """Whether a failing case that misses this condition is a sign of another fault."""
    plain_layout = condition.fact.kind in OF_LAYOUT and condition.value is (
        condition.fact.kind == "dense rows"
    )
    doubtful = is_ceiling(condition) or spares_extents(condition) or plain_layout
    return not doubtful and condition.fact.kind not in _INCIDENTAL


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
