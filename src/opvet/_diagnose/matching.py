"""Testing whether a Program meets a trigger, including the calls and values inside it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from weakref import WeakKeyDictionary

from .._dialects import FEATURES, dialect
from .._errors import InvalidProgram, NoReference, OutOfTime
from .._judge import Verdict
from .._program import Layout, Program, edits
from .._program.cut import Trace
from .._program.giant import is_giant
from .._program.trigger import Trigger
from .copies import copies, is_copy
from .finding import Finding
from .spellings import by_rank

TRACED_NODES = 32
_OPENED_ELEMENTS = 1 << 18

_leaves: WeakKeyDictionary[Program, Program | None] = WeakKeyDictionary()
_spoilt: WeakKeyDictionary[Program, dict[tuple[Trigger, bool], bool]] = WeakKeyDictionary()


def leaves(program: Program) -> Program | None:
    """The Program in the operators that have kernels. None if those are the ones that it names already."""
    if program not in _leaves:
        opens = FEATURES[program.dialect].has_inner_calls
        small = opens and len(program.nodes) <= TRACED_NODES and not is_giant(program)
        found = None
        with contextlib.suppress(NoReference, OutOfTime):
            found = dialect(program.dialect).leaves(tidy(program)) if small else None
        if found is not None:
            kept = found.inputs.keys() & program.inputs.keys()
            found = edits.with_inputs(found, {name: program.inputs[name] for name in kept})
        _leaves[program] = found if found is not None and found.ops != program.ops else None
    return _leaves[program]


def tidy(program: Program) -> Program:
    """The Program with contiguous inputs. A stock kernel that ignores strides could corrupt this process."""
    strided = {name: each for name, each in program.inputs.items() if not each.layout.plain}
    return edits.with_inputs(
        program, {name: replace(each, data=each.values, layout=Layout()) for name, each in strided.items()}
    )


def tracer(program: Program) -> Callable[[], Trace]:
    """A function that traces the Program on its first call, and keeps the result."""

    @cache
    def trace() -> Trace:
        try:
            return dialect(program.dialect).trace(program)
        except (InvalidProgram, NoReference, OutOfTime):
            return Trace(program, [{}] * len(program.nodes))

    return trace


def meets(trigger: Trigger | None, program: Program, through_leaves: bool = False) -> bool:
    """Whether a trigger is met anywhere in a Program, also by the values between its nodes."""
    if trigger is None:
        return False
    if trigger.matches(program, tracer(program)):
        return True
    lowered = leaves(program) if through_leaves else None
    forms = (lowered, by_rank(lowered)) if lowered else (by_rank(program),) if through_leaves else ()
    return any(trigger.matches(form, tracer(form)) for form in forms)


def spoils(finding: Finding, program: Program, on_host: bool) -> bool:
    """Whether a Program's operator calls a finding's faulty kernel inside, which explains any wrong result.

    `on_host` says that the backend runs PyTorch's CPU kernels, so that the calls inside those count too.
    """
    trigger = finding.trigger and finding.trigger.firm
    if finding.verdict is not Verdict.WRONG or trigger is None:
        return False
    if not FEATURES[program.dialect].has_inner_calls:
        told = is_copy(finding.program) and not finding.nodes and bool(trigger.conditions)
        return told and any(map(trigger.matches, copies(program)))
    if len(program.nodes) > TRACED_NODES or program.elements > _OPENED_ELEMENTS or is_giant(program):
        return False
    verdicts = _spoilt.setdefault(program, {})
    if (trigger, on_host) not in verdicts:
        lowered = leaves(program)
        steps = (
            lowered is not None and len(lowered.nodes) > 1 and meets(trigger, program, through_leaves=True)
        )
        verdicts[trigger, on_host] = steps or any(
            map(trigger.matches, _inner_calls(program, trigger, on_host))
        )
    return verdicts[trigger, on_host]


def _inner_calls(program: Program, trigger: Trigger, on_host: bool) -> list[Program]:
    try:
        return dialect(program.dialect).inner_calls(tidy(program), trigger.operators, on_host)
    except (NoReference, OutOfTime):
        return []


def widened(trigger: Trigger, program: Program) -> Trigger | None:
    """The trigger without the conditions that a Program does not meet. None if the operators differ."""
    wider = replace(trigger, conditions=())
    for condition in trigger.conditions:
        if meets(narrower := replace(wider, conditions=(*wider.conditions, condition)), program):
            wider = narrower
    return wider if meets(wider, program) else None
