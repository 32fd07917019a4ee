"""Giving a fault an id that is the same in every run, and merging findings that are one fault."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace

from .._dialects import FEATURES, short_name
from .._judge import Outcome, Symptom, Verdict
from .._program import GRADIENT, Program
from .._program.facts import KINDS
from .._program.trigger import Condition, Trigger
from .finding import Finding
from .matching import TRACED_NODES, leaves, meets, spoils
from .patterns import CAUSES, UNKNOWN
from .signature import FailureSignature
from .spellings import family_of, kernel_of

_KEPT_CASES = 24


def identify(program: Program, outcome: Outcome, trigger: Trigger | None) -> str:
    """A finding's id. It leaves out thresholds and sizes, so that it does not depend on the case."""
    names = [_short(op) for op in program.ops]
    if trigger is not None and len(trigger.ops) == 1 and len(trigger.ops[0]) > 1:
        names = [family_of(trigger.ops[0][0]) or names[0]]
    conditions = trigger and sorted(map(_essence, _telling(trigger.conditions)))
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


def _telling(conditions: Sequence[Condition]) -> Sequence[Condition]:
    """Leave out the conditions that only reflect where shrinking ended, unless there are no others."""

    def incidental(condition: Condition) -> bool:
        second_element = (condition.test, condition.value) == (">=", 2)
        kind = condition.fact.kind
        return kind in ("rank", "item") or (second_element and kind in ("extent", "size", "product"))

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


def _pattern(finding: Finding) -> str | None:
    """The kind of pattern, without its numbers and dtypes; None if none is known."""
    text = finding.pattern.lower().rstrip(".")
    if text.startswith(UNKNOWN) or not text:
        return None
    return re.sub(r"\b(b?float|u?int)\d+\b|[\d,.-]+", "#", text)


def same_fault(first: Finding, second: Finding, on_host: bool = False) -> bool:
    """Whether two findings have one cause. `on_host` says that the backend runs PyTorch's CPU kernels."""
    if first.id == second.id or _share_site(first, second):
        return True
    if first.pattern == second.pattern and first.pattern in CAUSES and not (first.nodes or second.nodes):
        return True
    patterns = {_pattern(first), _pattern(second)}
    for wide, narrow in ((first, second), (second, first)):
        if (
            accounts_for(wide, narrow.outcome)
            and (len(patterns - {None}) < 2 or wide.verdict is not narrow.verdict)
            and meets(wide.trigger, narrow.program, through_leaves=True)
        ):
            return True
        if _pattern(narrow) in (None, _pattern(wide)) and spoils(wide, narrow.program, on_host):
            return True
    if _is_fringe(first, second) or _is_fringe(second, first):
        return True
    if not (
        first.trigger
        and second.trigger
        and FailureSignature.of(first.outcome).resembles(FailureSignature.of(second.outcome))
    ):
        return False
    if len(patterns) > 1 or first.switch != second.switch or not _share_kernel(first.program, second.program):
        return False
    if None in patterns:
        return bool(first.trigger.conditions) and set(first.trigger.conditions) == set(
            second.trigger.conditions
        )
    fewer, more = sorted((_shape(first.trigger), _shape(second.trigger)), key=len)
    return fewer == more or (bool(fewer) and fewer < more and first.program.ops != second.program.ops)


def _share_site(first: Finding, second: Finding) -> bool:
    """Whether the same operators go wrong in the same way at one place of a model."""
    return (
        not set(first.nodes).isdisjoint(second.nodes)
        and first.program.ops == second.program.ops
        and FailureSignature.of(first.outcome).resembles(FailureSignature.of(second.outcome))
    )


def _is_fringe(near: Finding, far: Finding) -> bool:
    """Whether the imprecise finding `near` is the wrong finding `far`, on less extreme values."""
    return (
        (near.verdict, far.verdict) == (Verdict.IMPRECISE, Verdict.WRONG)
        and near.trigger is not None
        and any(KINDS[each.fact.kind].of_values for each in near.trigger.conditions)
        and meets(near.trigger, far.program)
    )


def _shape(trigger: Trigger) -> set[tuple[object, ...]]:
    """A trigger's conditions without operand names and dtypes, to compare the triggers of two operators."""
    return {
        (each.fact.kind, each.fact.arg * (each.fact.kind == "role"), each.test, each.modulus)
        for each in trigger.conditions
        if each.fact.kind != "dtype" and "dtype" not in each.fact.arg and each.fact.arg != "to"
    }


def _share_kernel(first: Program, second: Program) -> bool:
    def last_leaf(program: Program) -> str:
        return (leaves(program) or program).nodes[-1].op

    alone = len(first.nodes) == len(second.nodes) == 1
    alike = list(map(kernel_of, first.ops)) == list(map(kernel_of, second.ops))
    return alike or (alone and last_leaf(first) == last_leaf(second))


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
        reaches_output=True if True in reaches else None if None in reaches else False,
    )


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
