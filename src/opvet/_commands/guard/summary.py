"""Describing the proved guards, for the terminal and for `report.json`."""

from __future__ import annotations

from collections.abc import Sequence

from ..._remedy.aten.plans import GuardPlan


def described(plans: Sequence[GuardPlan]) -> list[str]:
    """A line for each finding and remedy, with the cost on the largest call."""
    groups: dict[tuple[str, str], list[GuardPlan]] = {}
    for plan in plans:
        groups.setdefault((plan.kernel.finding.id, plan.method.name), []).append(plan)
    lines = []
    for (finding, remedy), group in groups.items():
        ops = dict.fromkeys(str(plan.kernel.op.overload).removesuffix(".default") for plan in group)
        cost = _cost(
            max(group, key=lambda plan: max(call.elements for call in (plan.cases[0], *plan.kernel.seen)))
        )
        stays = "; no probe, so it stays on" if any(plan.unprobed for plan in group) else ""
        lines.append(f"{finding}: {remedy}, in {', '.join(ops)}{cost}{stays}.")
    return lines


def _cost(plan: GuardPlan) -> str:
    if plan.accepted is None:
        return ""
    before = plan.accepted.plain_seconds
    return f" ({plan.accepted.seconds * 1e3:.3g} ms{f', was {before * 1e3:.3g} ms' if before else ''})"


def entry(name: str, plan: GuardPlan) -> dict[str, object]:
    """A guard's entry in `report.json`."""
    return {
        "name": name,
        "finding": plan.kernel.finding.id,
        "op": str(plan.kernel.op.overload),
        "when": plan.kernel.when,
        "remedy": plan.method.name,
        "seconds": plan.accepted and plan.accepted.seconds,
        "plain_seconds": plan.accepted and plan.accepted.plain_seconds,
        "cases": len(plan.cases),
        "probe": not plan.unprobed,
    }
