"""What the cases of two runs show of one finding."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..._diagnose.finding import Finding, Stage, Topic, attempts_for, with_topics
from ..._diagnose.matching import meets
from ..._judge import Outcome, Verdict
from ..._program import Program
from ..._program.facts import KINDS
from ..._program.trigger import Trigger
from ..._report.caselog import Logged, text_of
from ..._report.text import counted
from ..reach import is_empty
from .runs import ComparedRun
from .undiagnosed import are_met_alike

_MOST_ELEMENTS = 1 << 24  # of a logged case whose values are built


class Fate(str, enum.Enum):
    """What became of a finding from the first run to the second, in the order in which they are listed."""

    PERSISTING = "persisting"
    UNCHECKED = "unchecked"
    FIXED = "fixed"
    NEW = "new"

    def __str__(self) -> str:
        return self.value


def shows_as(earlier: Outcome, later: Outcome) -> bool:
    """Whether the later failure is of the same kind, and no worse."""
    return earlier.symptom is later.symptom and later.verdict in (earlier.verdict, Verdict.IMPRECISE)


def fate(
    finding: Finding, before: ComparedRun, after: ComparedRun, new: Sequence[Finding]
) -> tuple[Fate, str]:
    """What became of a finding that the second run does not list, and the evidence for it."""
    if finding.stage is Stage.PRECISION or finding.origin:  # the logged cases say nothing of it
        if finding.id in after.cured:
            return Fate.FIXED, "its case was replayed, and passed"
        if finding.origin and after.compared_source:
            return Fate.FIXED, "the second model was compared with its source, and does not have it"
        if finding.origin:
            return Fate.UNCHECKED, "the second run did not compare all of a model with its source"
        if after.keeps_precision:
            return Fate.FIXED, "the second model's own types no longer ruin its outputs"
        return Fate.UNCHECKED, "the second run does not show that a model keeps its precision"
    region, trigger = _region(finding), finding.trigger
    near_before, near_after = _calling(before, region), _calling(after, region)
    failed_before = [
        case for case in near_before if _fails_like(finding, case) and _may_be_inside(region, case.program)
    ]
    same = {text_of(finding.program), *(case.text for case in failed_before)}
    passed_before = {case.text for case in near_before if case.outcome.verdict is Verdict.OK}
    passing = [case for case in near_after if case.outcome.verdict is Verdict.OK]
    repeated = same & {case.text for case in passing}
    inside = [
        case
        for case in passing
        if case.text in same or (trigger and case.text not in passed_before and _tests(finding, case.program))
    ]
    failing = [
        case
        for case in near_after
        if _fails_like(finding, case)
        and (case.text in same or (trigger and _is_inside(trigger, case.program)))
        and not (repeated and any(_may_be_inside(_region(other), case.program) for other in new))
    ]
    if failing:
        return (
            Fate.PERSISTING,
            f"{counted(len(failing), 'case')} inside its trigger failed, in other findings",
        )
    if Topic.NOT_AGAIN in with_topics(finding).topics:
        return Fate.UNCHECKED, "it could not be made to fail again, so a pass proves nothing"
    if finding.id in after.cured and (inside or not near_after):
        return Fate.FIXED, "its case was replayed, and passed"
    if finding.rate == 1 and repeated:
        return Fate.FIXED, f"{counted(len(repeated), 'case')} that failed before now passed"
    if finding.rate == 1 and any(_passes_in_model(case, before, after) for case in failed_before):
        return Fate.FIXED, "its nodes now passed, on the same operands"
    # Where some cases inside the trigger passed all along, a few more that pass say little.
    spared = sum(case.text in passed_before and _tests(finding, case.program) for case in near_before)
    failures = max(len(failed_before), 1)
    share = min(failures / (failures + spared), 1 if trigger and trigger.firm else 0.5)
    if len(inside) >= attempts_for(finding.rate * share):
        return Fate.FIXED, f"{counted(len(inside), 'case')} inside its trigger passed, and none failed"
    if inside:
        return Fate.UNCHECKED, f"{counted(len(inside), 'case')} inside its trigger passed, too few to tell"
    if trigger is None:
        return Fate.UNCHECKED, "it has no trigger, and none of its cases was run again"
    return Fate.UNCHECKED, "no case is known to have run inside its trigger"


def spread(finding: Finding, before: ComparedRun, after: ComparedRun) -> str:
    """Why a finding counts as new although it matches an earlier one. Empty if it does not.

    A run may have merged a new fault with an old one, and a fault may have grown.
    """
    region = _region(finding)
    old = [each.trigger for each in before.findings if each.trigger]
    if finding.trigger is None:
        old += [each.trigger for each in after.findings if each.trigger]

    def beyond(run: ComparedRun, faulty: bool) -> list[Logged]:
        cases = (case for case in _calling(run, region) if case.outcome.verdict.faulty == faulty)
        return [
            case
            for case in cases
            if (case.outcome.verdict is finding.verdict if faulty else not is_empty(case.program))
            and (_may_be_inside if faulty else _is_inside)(region, case.program)
            and not any(_may_be_inside(trigger, case.program) for trigger in old)
        ]

    failed_before = {case.text for case in before.cases if case.outcome.verdict.faulty}
    strays = {case.text for case in beyond(after, faulty=True)} - failed_before
    if finding.rate == 1 and any(case.text in strays for case in before.cases):
        return "cases that passed before now fail, outside the earlier trigger"
    if finding.trigger is None:
        undiagnosed = any(are_met_alike(each, finding, before, after) for each in before.findings)
        return "it holds cases outside every earlier trigger" if strays and not undiagnosed else ""
    outside = strays or not any(meets(trigger, finding.program, True) for trigger in old)
    if outside and old and beyond(before, faulty=False) and not beyond(after, faulty=False):
        return "it reaches beyond the earlier trigger, to where the first run passed"
    return ""


def has_regressed(finding: Finding, before: ComparedRun, after: ComparedRun) -> bool:
    """Whether the first run passed, or for want of a log may have, where a finding of the second fails."""
    if not before.cases:
        return True
    region = _region(finding)
    inside = [case for case in _calling(before, region) if _may_be_inside(region, case.program)]
    passed = {
        case.text for case in inside if case.outcome.verdict is Verdict.OK and not is_empty(case.program)
    }
    failing = (case.text for case in _calling(after, region) if case.outcome.verdict.faulty)
    if not passed.isdisjoint((text_of(finding.program), *failing)):
        return True
    return bool(passed) and not any(_fails_like(finding, case) for case in inside)


def was_tried(finding: Finding, run: ComparedRun) -> bool:
    """Whether a run may have checked a case inside the finding's trigger."""
    region = _region(finding)
    return any(_may_be_inside(region, case.program) for case in _calling(run, region))


def operators(findings: Iterable[Finding]) -> set[str]:
    """The operators whose logged cases can be evidence for these findings."""
    return {op for finding in findings for op in _region(finding).operators}


def _region(finding: Finding) -> Trigger:
    """Its trigger or, if it has none, any call of its operators."""
    program = finding.program
    if finding.trigger is None and len(program.nodes) > 64:
        return Trigger((program.ops,))
    return finding.trigger or Trigger.of(program)


def _calling(run: ComparedRun, region: Trigger) -> list[Logged]:
    ops = set(region.operators)
    return [case for case in run.cases if not ops.isdisjoint(case.ops)]


def _fails_like(finding: Finding, case: Logged) -> bool:
    return (case.outcome.verdict, case.outcome.symptom) == (finding.verdict, finding.outcome.symptom)


def _tests(finding: Finding, program: Program) -> bool:
    """Whether a pass of this case is evidence that the fault is gone."""
    inside = finding.trigger is not None and _is_inside(finding.trigger, program)
    return inside and is_empty(program) <= is_empty(finding.program)


def _is_inside(trigger: Trigger, program: Program) -> bool:
    if _has_values(program):
        return meets(trigger, program)
    return any(_meets_in_form(way, program) for way in trigger.ways if way == _of_form(way))


def _may_be_inside(trigger: Trigger, program: Program) -> bool:
    if _has_values(program):
        return meets(trigger, program)
    return any(_meets_in_form(_of_form(way), program) for way in trigger.ways)


def _has_values(program: Program) -> bool:
    return _is_small(program) and not any(tensor.private for tensor in program.inputs.values())


def _is_small(program: Program) -> bool:
    tensors = program.inputs.values()
    spans = (max(each.size, each.layout.span(each.shape)) for each in tensors)
    return sum(spans) <= _MOST_ELEMENTS


def _of_form(way: Trigger) -> Trigger:
    """Without the conditions on values."""
    kept = tuple(each for each in way.conditions if not KINDS[each.fact.kind].of_values)
    return replace(way, conditions=kept)


def _meets_in_form(way: Trigger, program: Program) -> bool:
    return meets(way, program) if _is_small(program) else way.matches(program)


def _passes_in_model(failed: Logged, before: ComparedRun, after: ComparedRun) -> bool:
    """Whether the nodes of a failed group passed in the second run, as part of a larger group.

    `verify` checks a small group only if the larger one fails.
    Each node is also checked alone, and those cases tell whether the two runs gave it the same operands.
    """
    names = {node.name for node in failed.program.nodes}

    def alone(run: ComparedRun) -> set[str]:
        singles = (case for case in run.cases if len(case.ops) == 1 and case.ops[0] in failed.ops)
        return {case.text for case in singles if {node.name for node in case.program.nodes} <= names}

    if "" in names or len(names) < 2 or not alone(before) or alone(before) != alone(after):
        return False
    larger = (case for case in after.cases if case.outcome.verdict is Verdict.OK and len(case.ops) > 1)
    return after.model_passes or any(names <= {node.name for node in case.program.nodes} for case in larger)
