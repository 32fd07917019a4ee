"""What a run says of its kernels: `kernels` in `report.json`, and the lines of its summary."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from ..._diagnose.finding import Finding
from ..._judge import Verdict
from ..._report.text import counted, first_few
from .files import KernelFile

if TYPE_CHECKING:
    from .search import KernelSweep

UNCHECKED = "not checked"
_SEVERITY = (Verdict.WRONG, Verdict.CRASH, Verdict.IMPRECISE)


def row(
    file: KernelFile,
    sweep: KernelSweep | None,
    flaw: str,
    findings: Sequence[Finding],
    known: Collection[str],
) -> dict[str, Any]:
    """One kernel's entry. `flaw` says why there is no sweep. A `known` finding does not make up for a gap."""
    counts = {verdict.value: sweep.counts[verdict] if sweep else 0 for verdict in Verdict}
    own = [finding for finding in findings if file.op in finding.program.ops]
    reason = _shortfall(sweep) if sweep else flaw.rstrip(".") or "the time ran out before its turn"
    faults = [verdict.value for verdict in _SEVERITY if counts[verdict.value]]
    serious = faults and faults[0] != Verdict.IMPRECISE.value
    serious = serious and not (own and all(finding.id in known for finding in own))
    return {
        "file": file.name,
        "op": file.op,
        "verdict": UNCHECKED if reason and not serious else faults[0] if faults else Verdict.OK.value,
        "reason": "" if serious else reason,
        "counts": counts,
        "findings": list(dict.fromkeys(finding.part_of or finding.id for finding in own)),
        "trigger": next((str(finding.trigger) for finding in own if finding.trigger), ""),
    }


def _shortfall(sweep: KernelSweep) -> str:
    counts = sweep.counts
    if sweep.shortfall:
        return sweep.shortfall
    if not any(counts[verdict] for verdict in Verdict if verdict.judged):
        return "no case could be judged"
    if sweep.has_gradients and not sweep.judged_backward:
        return "no case of its backward pass could be judged"
    if sweep.most_cases < float("inf") and counts.total() < sweep.most_cases and not sweep.exhausted:
        return f"it got {counts.total():,} of its {sweep.most_cases:,} cases"
    return ""


def table(rows: Sequence[dict[str, Any]]) -> list[str]:
    """A line for each kernel of a folder."""
    width = max(len(each["file"]) for each in rows) + 2
    lines = [f"{'kernel':<{width}}{'verdict':<13}{'judged':>7}{'declined':>10}"]
    for each in rows:
        counts = each["counts"]
        judged = sum(counts[verdict.value] for verdict in Verdict if verdict.judged)
        figures = f"{judged:>7,}{counts[Verdict.UNSUPPORTED.value]:>10,}"
        lines.append(
            f"{each['file']:<{width}}{each['verdict']:<13}{figures}  {each['reason'] or each['trigger']}"
        )
    return [line.rstrip() for line in lines]


def coverage(sweep: KernelSweep, on_device: bool) -> tuple[list[str], list[str]]:
    """Lines on what one kernel's cases varied, and on what they left out."""
    claim, args = sweep.claim, sweep.claim.example.args

    def spelt(name: str, at: int) -> str:
        return f"{name}.shape[{at}]" if hasattr(args[name], "shape") else name

    varied, kept = [], []
    for dimension, seen in zip(claim.dimensions, sweep.extents, strict=True):
        names = " = ".join([spelt(*slot) for slot, tie in dimension.slots.items() if tie == (1, 0)][:3])
        if len(seen) > 1:
            varied.append(f"{names}: {len(seen)} extents from {min(seen):,} to {max(seen):,}")
        else:
            kept.append(spelt(*dimension.lead))
    moving = {slot for dimension in claim.dimensions for slot in dimension.slots}
    kept += [
        spelt(*slot)
        for slot, size in claim.sizes.items()
        if slot not in moving and size > 1 and slot[0] in claim.kinds and slot[0] not in claim.example.weights
    ]
    configs, total = sweep.facts["configs"], sweep.counts.total()
    tuned = sum(str(number) in sweep.configs for number in range(len(configs)))
    further = [
        *sorted(filter(None, sweep.dtypes)),
        *["the backward pass"] * sweep.judged_backward,
        *[f"{tuned} of {counted(len(configs), 'autotuner configuration')}"] * bool(configs),
        *["more than 2^31 elements"] * sweep.judged_giant,
    ]
    gaps = [f"other extents of {first_few(kept, 6)}"] if kept and total else []
    if declined := sweep.counts[Verdict.UNSUPPORTED]:
        gaps.append(f"the {counted(declined, 'case')} on which the kernel raised an exception")
    if total and not sweep.ran_example:
        gaps.append("the example itself, which is too large to judge in the time")
    if total and on_device and not sweep.judged_giant:
        gaps.append("more than 2^31 elements")
    if sweep.facts["interpreted"]:
        gaps.append("bfloat16, races and compiled code: Triton's interpreter ran the kernel")
    return [*varied, ", ".join(further)], gaps
