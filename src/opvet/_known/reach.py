"""Whether a case lies inside a trigger: wholly, in part, or through a call that an operator makes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from .._diagnose.matching import leaves, meets, tidy, tracer
from .._diagnose.spellings import by_rank
from .._dialects import dialect
from .._dialects.features import FEATURES
from .._program import GRADIENT, Program
from .._program.trigger import Trigger

_TRACED_NODES = 64  # past this, a second run of the reference is too slow
_MOST_PLACES = 64
_OPENED_ELEMENTS = 1 << 20


def is_empty(program: Program) -> bool:
    """Whether a fed input has no elements. Such a case passes on nearly any kernel."""
    return any(not tensor.size and not tensor.constant for tensor in program.inputs.values())


def is_met(trigger: Trigger, program: Program) -> bool:
    """Whether a case surely runs something inside the trigger."""
    return meets(trigger, program) if len(program.nodes) <= _TRACED_NODES else trigger.matches(program)


def may_be_met(trigger: Trigger, program: Program, on_host: bool) -> bool:
    """Whether a case may run something inside the trigger, also as a call that an operator makes."""
    if len(program.nodes) > _TRACED_NODES:
        return not set(trigger.operators).isdisjoint(program.ops)
    return meets(trigger, program, through_leaves=True) or bool(_inner_calls(trigger, program, on_host))


def is_covered(trigger: Trigger, program: Program) -> bool:
    """Whether every node of a case lies inside the trigger.

    A backward pass has kernels of its own, so only a trigger that names it, or no condition, covers it.
    """
    if len(program.nodes) > _TRACED_NODES:
        return False
    places = islice(trigger.places(program, tracer(program)), _MOST_PLACES)
    inside = {index for place in places for index in place}
    bare = any(len(way.ops) == 1 and not way.conditions for way in trigger.ways)
    left = [node for index, node in enumerate(program.nodes) if index not in inside]
    return bool(inside) and all(bare and node.op == GRADIENT for node in left)


def parts(
    trigger: Trigger, program: Program, on_host: bool
) -> Iterator[tuple[Program | None, Program | None]]:
    """Each part of a case that meets the trigger, and the rest of it. None for what cannot be cut out."""
    lowered = leaves(program)
    for whole in filter(None, (program, lowered, by_rank(lowered or program))):
        trace = tracer(whole)
        for place in islice(trigger.places(whole, trace), _MOST_PLACES):
            rest = [index for index in range(len(whole.nodes)) if index not in place]
            separable = rest and whole is program and GRADIENT not in whole.ops
            yield trace().cut(place), trace().cut(rest) if separable else None
    yield from ((call, None) for call in _inner_calls(trigger, program, on_host))


def _inner_calls(trigger: Trigger, program: Program, on_host: bool) -> list[Program]:
    if not FEATURES[program.dialect].has_inner_calls or program.elements > _OPENED_ELEMENTS:
        return []
    calls = dialect(program.dialect).inner_calls(tidy(program), trigger.operators, on_host)
    return list(filter(trigger.matches, calls))
