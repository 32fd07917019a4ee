"""Choosing the remedy for a faulty kernel's guard."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..._backends.check import Checker
from ..._judge import Symptom
from ..._program import Program, giant, roles
from ..fresh import fresh_cases
from ..search import Accepted, search
from .kernels import FaultyKernel
from .rewriting import LAST_RESORT, SPLIT, AtenRemedy, Method, combined, remedies_for

_FRESH = 24
_PROBE_ELEMENTS = 1 << 20
_HARMLESS = (Symptom.VALUES, Symptom.SHAPE, Symptom.DTYPE, Symptom.INPUT_CHANGED)


@dataclass(frozen=True)
class GuardPlan:
    """A guard to write: a faulty kernel, and the method that should fix it."""

    kernel: FaultyKernel
    method: Method
    cases: Sequence[Program]  # that it has to pass
    accepted: Accepted | None  # the search's evidence; None if the plan is first tried in the proof
    unprobed: str  # why its guard can have no probe, or ""


def plans_for(
    checker: Checker, kernel: FaultyKernel, others: Sequence[FaultyKernel], seed: int
) -> Iterator[GuardPlan]:
    """Plans for a kernel, the best first. Ask for the next only if one fails its proof. Raises OutOfTime."""
    required = [kernel.smallest, *sorted(kernel.seen, key=lambda call: call.elements)]
    unprobed = _why_unprobed(kernel)
    if kernel.giant:  # no rewrite of it fits on the host, so only the proof can try a remedy
        cases = [*required, giant.with_extent(required[0], giant.extent_of(required[0]) * 5 // 4 + 1)]
        yield from (GuardPlan(kernel, method, cases, None, unprobed) for method in (SPLIT, LAST_RESORT))
        return
    fresh = [
        case
        for root in dict.fromkeys([required[0], *required[1:2]])
        for case in fresh_cases(root, kernel.covers, _FRESH if root is required[0] else _FRESH // 4, seed)
    ]
    cases = [*required, *fresh]

    def alone(calls: Sequence[Program]) -> list[Program]:
        """Leave out the calls that another faulty kernel covers: at first, those are for its guard."""
        rivals = [other for other in others if other is not kernel]
        return [call for call in calls if call is required[0] or not any(o.covers(call) for o in rivals)]

    plan = None
    for wanted, further in ((alone(required), alone(fresh)), (required, fresh)):
        accepted = search(checker, remedies_for(kernel.op), wanted, further, combined).accepted
        if (
            accepted
            and isinstance(accepted.remedy, AtenRemedy)
            and not (plan and plan.method == accepted.remedy.method)
        ):
            plan = GuardPlan(kernel, accepted.remedy.method, cases, accepted, unprobed)
            yield plan
        if len(wanted) + len(further) == len(cases):
            break
    if plan and not plan.unprobed:
        yield replace(plan, unprobed="no small call shows the fault beyond doubt")
    if not checker.backend.device.startswith("cpu"):
        yield GuardPlan(kernel, LAST_RESORT, cases, None, unprobed)


def _why_unprobed(kernel: FaultyKernel) -> str:
    case, outcome = kernel.smallest, kernel.outcome
    elements = case.elements + sum(result.size for result in outcome.actual.values())
    reasons = {
        "the faulty call may crash the process, or spoil its memory": outcome.symptom not in _HARMLESS,
        "the fault shows only at times": kernel.finding.rate < 1 or bool(case.earlier),
        "the smallest faulty call is too large to try": elements > _PROBE_ELEMENTS,
        "the smallest faulty call needs too many indices": any(
            case.inputs[name].size > 64 for name in roles.index_inputs(case)
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")
