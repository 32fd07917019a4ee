"""Grouping findings by their root cause. Each keeps its own case and trigger, as a variant of the first."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

from .._judge import Verdict
from .._program import GRADIENT
from .._program.trigger import Trigger
from . import waiting
from .finding import Finding, Topic
from .harm import oddities
from .links import follows_from, has_pattern, shared_evidence
from .spellings import by_rank

Pair = tuple[str, str]


class Links:
    """The evidence between diagnosed findings. It is slow to gather, so that is done once for each."""

    def __init__(self, on_host: bool) -> None:
        self._on_host = on_host
        self._shared: dict[Pair, str] = {}
        self._follows: dict[Pair, str] = {}  # the first is a case of the second

    def add(self, new: Finding, others: Collection[Finding]) -> None:
        """Compare a finding with the others. It replaces an earlier one of its id."""
        for table in (self._shared, self._follows):
            for pair in [pair for pair in table if new.id in pair]:
                del table[pair]
        for other in others:
            shared = shared_evidence(new, other)
            for narrow, wide in ((new, other), (other, new)):
                if shared:
                    self._shared[narrow.id, wide.id] = shared
                if why := follows_from(narrow, wide, self._on_host):
                    self._follows[narrow.id, wide.id] = why

    def grouped(self, findings: Sequence[Finding]) -> list[Finding]:
        """The findings, each variant with the id of the one that stands for its fault.

        A finding joins one group, and never unites two: a case may well meet two separate faults.
        """
        present = {finding.id for finding in findings}
        follows = {pair: why for pair, why in self._follows.items() if present.issuperset(pair)}
        explained = {narrow for narrow, wide in follows if (wide, narrow) not in follows}
        evidence: dict[str, dict[str, str]] = {}
        for (one, other), why in (*self._shared.items(), *follows.items()):
            evidence.setdefault(one, {}).setdefault(other, why)
        placed: dict[str, Finding] = {}
        by_cause: dict[str, str] = {}
        by_triage: dict[Hashable, str] = {}  # a trigger tells more, so only findings without one count
        by_weakness: dict[Hashable, str] = {}
        for finding in sorted(findings, key=lambda each: _standing(each, each.id in explained)):
            own = evidence.get(finding.id, {})
            triaged = None if finding.trigger else waiting.evidence_of_fault(finding)
            if triaged and by_triage.setdefault(triaged, finding.id) != finding.id:
                own = {by_triage[triaged]: "the same step fails alone", **own}
            if triaged and (wide := next((x for x in placed.values() if _lies_within(finding, x)), None)):
                own = {wide.id: "the same step fails alone, and it meets the trigger", **own}
            if weakness := waiting.weakness_of(finding):
                first = by_weakness.setdefault((weakness, *finding.switch.items()), finding.id)
                own = {first: "the same kernel fails on the same kind of values", **own}
            if finding.cause in by_cause:
                own = {by_cause[finding.cause]: "the same cause"}
            linked = next((placed[name] for name in placed if name in own), None)
            lead, why = (linked.part_of or linked.id, own[linked.id]) if linked else ("", "")
            placed[finding.id] = replace(finding, part_of=lead, link=why)
            if finding.cause:
                by_cause.setdefault(finding.cause, finding.id)
        return [placed[finding.id] for finding in findings]


def _lies_within(case: Finding, wide: Finding) -> bool:
    """Whether a case fails in the kernel that a finding's did in triage, and meets its conditions.

    The case may call that kernel by another name: in place, or without the composite round it.
    For a loose trigger, it must have the same cure too.
    """
    trigger = wide.trigger
    if not (case.part and trigger) or waiting.site(case) != waiting.site(wide):
        return False
    if trigger.loose and (not trigger.conditions or waiting.evidence(case) != waiting.evidence(wide)):
        return False
    programs = case.program, by_rank(case.part.program)
    if any(map(trigger.matches, programs)):
        return True
    alike = (each for each in programs if len(each.nodes) == len(trigger.ops) and not trigger.earlier)
    return any(Trigger.of(each, trigger.conditions).matches(each) for each in alike)


def _standing(finding: Finding, explained: bool) -> tuple[object, ...]:
    """The least stands for its group: the gravest, the best understood, and the plainest."""
    return (
        finding.verdict is Verdict.IMPRECISE,
        finding.trigger is None or Topic.BRIEF in finding.topics,
        explained,
        finding.verdict is not Verdict.WRONG,
        not has_pattern(finding),
        not finding.shrunk,
        len(finding.program.nodes),
        oddities(finding),
        finding.id,
    )


def groups(findings: Sequence[Finding], known: Collection[str] = ()) -> list[list[Finding]]:
    """The findings of each fault, the one that stands for it first. The `known` ids are kept apart."""
    found: dict[tuple[str, bool], list[Finding]] = {}
    for finding in findings:
        found.setdefault((finding.part_of or finding.id, finding.id in known), []).append(finding)
    return [
        sorted(group, key=lambda each: (each.verdict is Verdict.IMPRECISE, bool(each.part_of), each.id))
        for group in found.values()
    ]


def also_in(group: Sequence[Finding]) -> tuple[str, ...]:
    """The operators in which a fault shows, besides those of the case that stands for it."""
    ops = [
        op
        for each in group
        for op in (*each.program.ops, *(each.trigger.operators if each.trigger else ()), *each.met_in)
    ]
    return tuple(sorted(set(ops) - {GRADIENT, *group[0].program.ops}))
