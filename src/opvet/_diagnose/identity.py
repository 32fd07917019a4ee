"""Giving a fault an id that is the same in every run, and joining two findings of one id."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace

from .._dialects import FEATURES, short_name
from .._judge import Outcome, Symptom, Verdict
from .._program import GRADIENT, Program
from .._program.facts import SIZES
from .._program.trigger import Condition, Trigger
from .finding import Finding
from .matching import TRACED_NODES, meets
from .signature import FailureSignature
from .spellings import family_of

_KEPT_CASES = 24


def identify(program: Program, outcome: Outcome, trigger: Trigger | None) -> str:
    """A finding's id. It leaves out thresholds and sizes, so that it does not depend on the case."""
    names = [_short(op) for op in program.ops]
    if trigger is not None and len(trigger.ops) == 1 and len(trigger.ops[0]) > 1:
        names = [family_of(trigger.ops[0][0]) or names[0]]
    conditions = trigger and sorted(map(_essence, telling(trigger.conditions)))
    parts = (
        program.dialect,
        names,
        str(outcome.verdict),
        outcome.symptom and outcome.symptom.value,
        conditions,
    )
    digest = hashlib.sha256(repr((*parts, bool(program.earlier))).encode()).hexdigest()
    return f"{'-'.join(names[:2])[:48] or 'graph'}-{digest[:6]}"


def _short(op: str) -> str:
    name = "backward" if op == GRADIENT else short_name(op)
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_") or "op"


def telling(conditions: Sequence[Condition]) -> Sequence[Condition]:
    """Leave out the conditions that only reflect where shrinking ended, unless there are no others."""

    def incidental(condition: Condition) -> bool:
        second_element = (condition.test, condition.value) == (">=", 2)
        kind = condition.fact.kind
        return kind in ("rank", "item", "requires_grad") or (
            second_element and kind in ("extent", "product", *SIZES)
        )

    return [condition for condition in conditions if not incidental(condition)] or conditions


def _essence(condition: Condition) -> tuple[str, ...]:
    value = condition.value
    named = isinstance(value, str | bool) or (
        isinstance(value, tuple) and all(isinstance(v, str) for v in value)
    )
    return str(condition.fact.node), str(condition.fact), condition.test, repr(value) if named else ""


def accounts_for(finding: Finding, outcome: Outcome) -> bool:
    """Whether a case that meets a finding's trigger, and has this outcome, is explained by that finding."""
    if outcome.verdict is Verdict.IMPRECISE:
        return finding.outcome.symptom is Symptom.VALUES
    if finding.verdict is Verdict.IMPRECISE:
        return False
    # Whatever spoils a result can spoil the nodes behind it in any way.
    return FailureSignature.of(finding.outcome).resembles(FailureSignature.of(outcome)) or Symptom.DIED in (
        finding.outcome.symptom,
        outcome.symptom,
    )


def apart_from(finding: Finding, other: Finding) -> Finding:
    """A finding whose id another has already, with a new one if their triggers cover different cases."""
    if not (finding.trigger and other.trigger) or str(finding.trigger) == str(other.trigger):
        return finding
    if meets(other.trigger, finding.program) or meets(finding.trigger, other.program):
        return finding
    digest = hashlib.sha256(f"{finding.id} {finding.trigger}".encode()).hexdigest()
    return replace(finding, id=f"{finding.id.rpartition('-')[0]}-{digest[:6]}")


def merged(first: Finding, second: Finding) -> Finding:
    """One finding for both. Which of them came first does not decide its id."""

    def standing(finding: Finding) -> tuple[object, ...]:
        other = second if finding is first else first
        covers = meets(finding.trigger, other.program)
        return finding.verdict is Verdict.IMPRECISE, finding.trigger is None, not finding.shrunk, not covers

    kept, other = sorted((first, second), key=lambda one: (standing(one), one.id, one.program.elements))
    reaches = {first.reaches_output, second.reaches_output}
    return replace(
        kept,
        trigger=_either(kept.trigger, other.trigger, meets(kept.trigger, other.program)),
        cases=first.cases + second.cases,
        also_seen=unlike([other.program, *kept.also_seen, *other.also_seen]),
        nodes=tuple(dict.fromkeys((*first.nodes, *second.nodes))),
        met_in=tuple(sorted({*first.met_in, *second.met_in})),
        reaches_output=True if True in reaches else None if None in reaches else False,
    )


def sole_operator(program: Program) -> tuple[str, ...]:
    """The operator of a case that calls only one. Of a graph, nobody knows which node shows the fault."""
    ops = tuple(op for op in program.ops if op != GRADIENT)
    return ops if len(ops) == 1 else ()


def unlike(cases: Sequence[Program]) -> tuple[Program, ...]:
    """A few varied cases to test guards on: one of each overload and dtype first, then other shapes."""
    kinds: dict[object, Program] = {}
    calls: dict[object, Program] = {}
    for case in cases:
        if FEATURES[case.dialect].has_guards and len(case.nodes) <= TRACED_NODES:
            tensors = case.inputs.values()
            kind = (*((node.op, node.variant) for node in case.nodes), *(tensor.dtype for tensor in tensors))
            kinds.setdefault(kind, case)
            calls.setdefault((kind, *((tensor.shape, tensor.layout) for tensor in tensors)), case)
    return tuple(dict.fromkeys([*kinds.values(), *calls.values()]))[:_KEPT_CASES]


def _either(kept: Trigger | None, other: Trigger | None, covered: bool) -> Trigger | None:
    """A trigger that is met where either is. `covered` says that `kept` covers the main way of `other`."""
    if kept is None or other is None:
        return kept or other
    ways = list(kept.ways)
    for way in other.ways[covered:]:
        alike = (
            place for place, own in enumerate(ways) if len(way.ops) == 1 and replace(own, ops=way.ops) == way
        )
        if (place := next(alike, None)) is not None and len(ways[place].ops) == 1:
            ways[place] = replace(way, ops=(tuple(dict.fromkeys(ways[place].ops[0] + way.ops[0])),))
        elif way not in ways:
            ways.append(way)
    return replace(ways[0], others=tuple(ways[1:]))
