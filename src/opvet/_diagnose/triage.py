"""A few quick experiments that tell where a faulty case fails, long before its turn for a diagnosis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .._judge import Outcome, Symptom, Verdict
from .._program import Program, Recipe
from .._program.giant import is_giant
from .budget import compiles_slowly
from .cached_checker import CachedChecker
from .causes import cured_cause, shown_cause
from .control import checked_in_float32
from .copies import copies
from .finding import Cure, Finding, Part
from .matching import tidy
from .passes import nodes
from .recurrence import failure, fresh_failure
from .search import Search
from .signature import FailureSignature
from .steps import MOST_ELEMENTS, failing_step
from .survey import filled
from .weakness import weakness

_ORDINARY = Recipe("uniform", 1, 1, 7)


def is_quick(seen: Finding) -> bool:
    """Whether a case can be run again at little cost: it is of a usual size, and ends no process."""
    fatal = seen.outcome.symptom in (Symptom.DIED, Symptom.HUNG)
    program = seen.program
    return not (fatal or is_giant(program) or program.elements > MOST_ELEMENTS)


def triage(cached: CachedChecker, seen: Finding, history: Sequence[Program]) -> tuple[Part, str]:
    """The smallest part of a case that fails alone, and its `Finding.cause` if one is told."""
    program, outcome, backend = seen.program, seen.outcome, cached.checker.backend
    slow = backend.lowers or compiles_slowly(backend)
    alone = program.without_earlier()
    if program.earlier and (again := _without_earlier(cached, alone, seen, slow)):
        part, cause = _smallest_part(cached, alone, again, slow)
        return replace(part, stateless=True), cause
    if program.same_model:
        return Part.of(program, outcome, Cure.EARLIER.value), ""
    again = outcome if slow else cached.checker.check(program, partly=True, known=outcome)
    if not again.verdict.faulty:
        related = tuple(each for each in history if each is not program and each.ops == program.ops)
        earlier = program.earlier or tuple(replace(each, earlier=()) for each in related[-1:])
        return Part.of(replace(program, earlier=earlier), outcome, Cure.ANOTHER_RUN.value), ""
    return _smallest_part(cached, program, again, slow)


def _without_earlier(cached: CachedChecker, alone: Program, seen: Finding, slow: bool) -> Outcome | None:
    """The outcome of a case's last call, if that fails in the same way without the calls before it."""
    signature = FailureSignature.of(seen.outcome)
    if seen.program.same_model:  # each check loads the model anew
        return failure(cached, alone, signature)
    # This process may still hold what the earlier calls left, so only a pass can be trusted in it.
    return None if slow else failure(cached, alone, signature) and fresh_failure(cached, alone, signature)


def _smallest_part(cached: CachedChecker, program: Program, outcome: Outcome, slow: bool) -> tuple[Part, str]:
    search = Search(cached, program, outcome)
    nodes.keep_wrong_output(search)
    nodes.cut_nodes(search)
    program, outcome = failing_copy(cached, search.best, search.outcome) or (search.best, search.outcome)
    if step := failing_step(cached, program, outcome):
        program, outcome = step.program, step.outcome
    if cause := cured_cause(cached, program, outcome):
        return Part.of(program, outcome, cause), cause
    part = Part.of(program, outcome, "" if slow else _cure(cached, program))
    if part.cure in (Cure.DTYPE, Cure.VALUES):
        part = replace(part, weakness=weakness(cached, program, outcome, program))
    return part, shown_cause(program, outcome)


def failing_copy(cached: CachedChecker, program: Program, outcome: Outcome) -> tuple[Program, Outcome] | None:
    """If a plain copy of an operand is wrong already, that copy is the fault, and not the operator."""
    for copy in copies(program) if outcome.verdict is Verdict.WRONG else ():
        if found := failure(cached, copy, FailureSignature(Verdict.WRONG, Symptom.VALUES)):
            return copy, found
    return None


def _cure(cached: CachedChecker, program: Program) -> str:
    """The first kind of change that makes a case pass, or "". It tells most faults of one kernel apart."""

    def passes(changed: Program) -> bool:
        return (outcome := cached.outcome(changed)) is not None and outcome.verdict is Verdict.OK

    if not all(each.layout.plain for each in program.inputs.values()) and passes(tidy(program)):
        return Cure.LAYOUT.value
    single, verdict = checked_in_float32(program, cached.checker) or (program, None)
    if verdict is Verdict.OK:
        return Cure.DTYPE.value
    # In a narrow type, ordinary values often hide a fault by luck, or hold the ties that it needs.
    ordinary = filled(single if verdict and verdict.faulty else program, _ORDINARY)
    return Cure.VALUES.value if passes(ordinary) else ""
