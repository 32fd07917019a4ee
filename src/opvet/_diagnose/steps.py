"""Finding the step that fails inside a composite operator, by running each of its kernels alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from .._dialects import FEATURES, Tag, dialect, forks, has_tag, isolation
from .._errors import NoReference
from .._judge import Outcome, Verdict
from .._program import GRADIENT, Node, Program, edits
from .._program.operators import operator_of
from .cached_checker import CachedChecker
from .matching import tidy

_MOST_LEVELS = 4  # of kernels that call kernels
MOST_ELEMENTS = 1 << 22  # of a case that is opened


@dataclass(frozen=True, eq=False)
class Step:
    """One kernel's call that fails alone, or after the call of that kernel before it."""

    program: Program
    outcome: Outcome
    is_one_of_several: bool  # the composite computes with other kernels too


def computes(node: Node) -> bool:
    """Whether a node does more than move its operands, convert them or read their shapes."""
    return not operator_of(node).tags & (Tag.MOVES | Tag.CAST | Tag.READS_SHAPE)


def failing_step(cached: CachedChecker, program: Program, outcome: Outcome) -> Step | None:
    """The innermost kernel of a one-operator case that fails alone. None if no call inside it does."""
    backend = cached.checker.backend
    opaque = backend.fuses or backend.lowers or has_tag(program, Tag.USERS_KERNEL)
    forward = [node for node in program.nodes if node.op != GRADIENT]
    if opaque or len(forward) != 1 or not FEATURES[program.dialect].has_inner_calls:
        return None
    step, several = None, False
    for _ in range(_MOST_LEVELS):
        calls = _calls(cached, program)
        found = next(_failing(cached, program, calls, outcome.verdict), None)
        if found is None:
            break
        several |= sum(computes(call.nodes[0]) for call in calls) > computes(found[0].nodes[0])
        several |= step is not None or computes(forward[0]) > computes(found[0].nodes[0])
        program, outcome = found
        step = Step(program, outcome, several)
    return step


def _failing(
    cached: CachedChecker, program: Program, calls: Sequence[Program], verdict: Verdict
) -> Iterator[tuple[Program, Outcome]]:
    """The calls whose failure accounts for this verdict. A wrong value on the way can lead to any."""
    before = [call for each in program.earlier[-2:] for call in _calls(cached, each)]
    # The kernels that only move data are seldom at fault, so they are tried last.
    for index in sorted(range(len(calls)), key=lambda index: not computes(calls[index].nodes[0])):
        call = calls[index]
        planned = tuple(each for each in before if each.ops == call.ops)
        for form in (call, replace(call, earlier=planned))[: 1 + bool(planned)]:
            if (found := cached.outcome(form)) and found.verdict in (verdict, Verdict.WRONG):
                # This process has just run the other calls, so it cannot tell whether the fault needs them.
                others = (*calls[index + 1 :], *planned, *calls[:index])
                twins = tuple(each for each in others if _kind(each) == _kind(call))
                yield replace(call, earlier=form.earlier or twins[-1:]), found


def _kind(call: Program) -> object:
    return call.ops, [tensor.shape for tensor in call.inputs.values()]


def _calls(cached: CachedChecker, program: Program) -> list[Program]:
    """Strides choose kernels, so they are kept. A stock kernel that ignores them may spoil its process."""
    if program.elements > MOST_ELEMENTS:
        return []
    strided = not all(tensor.layout.plain for tensor in program.inputs.values())
    # With nodes of its own, it is never taken for a part of a traced model, which would run in this process.
    own = replace(program if forks.AVAILABLE else tidy(program), nodes=tuple(map(replace, program.nodes)))
    try:
        with isolation.in_a_spare_fork() if strided else contextlib.nullcontext():
            calls = dialect(program.dialect).kernel_calls(own, cached.checker.worker.spec.is_host)
    except NoReference:
        return []
    return [
        edits.with_fields(call, call.inputs, private=program.private)
        for call in calls
        if not has_tag(call, Tag.ADDRESSES_STORAGE)  # it reads memory that was not recorded
    ]
