"""Finding the step that fails inside a composite operator, by running each of its kernels alone."""

from __future__ import annotations

from dataclasses import dataclass

from .._dialects import Tag, has_tag
from .._judge import Outcome
from .._program import GRADIENT, Node, Program
from .._program.operators import operator_of
from .cached_checker import CachedChecker
from .matching import leaves, tracer

_MOST_STEPS = 24


@dataclass(frozen=True, eq=False)
class Step:
    """One kernel's call that fails alone."""

    program: Program
    outcome: Outcome
    is_one_of_several: bool  # the composite computes with other kernels too


def computes(node: Node) -> bool:
    """Whether a node does more than move its operands, convert them or read their shapes."""
    return not operator_of(node).tags & (Tag.MOVES | Tag.CAST | Tag.READS_SHAPE)


def failing_step(cached: CachedChecker, program: Program, outcome: Outcome) -> Step | None:
    """The first kernel of a one-operator case that fails alone with the same verdict."""
    forward = [node for node in program.nodes if node.op != GRADIENT]
    backend = cached.checker.backend
    opaque = backend.fuses or backend.lowers or has_tag(program, Tag.USERS_KERNEL)
    lowered = leaves(program) if len(forward) == 1 and not opaque else None
    if lowered is None or len(lowered.nodes) > _MOST_STEPS:
        return None
    trace = tracer(lowered)()
    # The kernels that only move data are seldom at fault, so they are tried last.
    for index in sorted(range(len(lowered.nodes)), key=lambda index: not computes(lowered.nodes[index])):
        alone = trace.cut([index])
        if alone and (found := cached.outcome(alone)) and found.verdict is outcome.verdict:
            others = sum(map(computes, lowered.nodes)) - computes(lowered.nodes[index])
            return Step(alone, found, others > 0 and len(forward) == len(program.nodes))
    return None
