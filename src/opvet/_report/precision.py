"""What the precision stage found, in words and as the section `model.precision` of `report.json`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from .._diagnose.precision import Assessment
from .._diagnose.precision.fault import Cause, Fault, Reason
from .._judge.loss import Loss
from .text import counted, first_few

_LINES = 5  # of the ranking, in a finding
_WORDS = {
    Cause.OVERFLOW: "overflow: a value of {value} does not fit in {dtype}, which ends at {limit}",
    Cause.UNDERFLOW: "underflow: a value of {value} is too small for {dtype}, "
    "which loses its digits below {limit}",
    Cause.WHOLE_NUMBER: "whole numbers up to {value} are held in {dtype}, which has steps of {limit} there",
    Cause.CANCELLATION: "cancellation: the result depends on small differences between values up to {value}, "
    "and {dtype} has steps of {limit} there",
    Cause.DRIFT: "rounding errors add up: {dtype} rounds each result by up to {limit} of it, "
    "and by this node the error is {value} of the values",
    Cause.CLAMPED: "clamped constant: it is {value} in the source, and {limit} in {dtype}",
    Cause.INFINITE: "infinite constant: it is {limit} in {dtype}, and gives NaN where a finite one would not",
    Cause.MASK: "a mask was among the calibrated values: the {dtype} range reaches {limit}, "
    "so values up to {value} get hardly a step",
    Cause.SATURATED: "saturated range: values reach {value}, and the {dtype} range ends at {limit}",
    Cause.OUTLIER: "outlier channel: index {index} of axis {axis} reaches {value} and sets the {dtype} "
    "scale, while a usual one stays within {limit}",
    Cause.UNUSED_RANGE: "unused range: values stay within {value}, and the {dtype} range reaches {limit}",
    Cause.COARSE: "coarse steps: {dtype} moves values of about {value} by up to {limit}",
    Cause.WEIGHTS: "quantised weights: with nothing else quantised, the cosine with the source is {value}",
}


def why(reason: Reason) -> str:
    """The cause, the value and the limit."""
    axis, index = reason.channel or (0, 0)
    value, limit = (f"{x:,.0f}" if 1e3 <= abs(x) < 1e9 else f"{x:.3g}" for x in (reason.value, reason.limit))
    return _WORDS[reason.cause].format(value=value, limit=limit, dtype=reason.dtype, axis=axis, index=index)


def cosine(value: float) -> str:
    """With enough digits to tell it from 1."""
    return f"{value:.{3 if value < 0.989 else 4 if value < 0.9999 else 6}f}"


def worst(losses: Sequence[Loss], quantised: bool) -> Loss:
    return max(losses, key=lambda loss: (loss.lost, -loss.cosine if quantised else loss.worst))


def figure(loss: Loss, quantised: bool) -> str:
    """How far off an output is, as the end of a sentence that begins with its name."""
    if loss.lost:
        return f"is NaN or infinite in {_share(loss.lost)} of its elements"
    error = f"is off by {_share(loss.error)} of its size"
    row = f", and one row by {_share(loss.worst_row)}" if loss.worst_row > max(4 * loss.error, 0.01) else ""
    return f"has a cosine of {cosine(loss.cosine)} and {error}" if quantised else error + row


def summary(assessment: Assessment, call: str) -> str:
    """What the model's own types cost the output that is furthest off."""
    study, quantised = assessment.study, assessment.quantised
    loss = worst(assessment.losses, quantised)
    if quantised:
        subject = "Quantisation"
        yardstick = "the source" if study.source else "the same graph without its activation quantisers"
    else:
        subject = f"Rounding to {' and '.join(sorted(set(study.roundings.floats.values())))}"
        yardstick = "exact arithmetic"
    among = f", the furthest off of {len(assessment.losses)}," if len(assessment.losses) > 1 else ""
    subject += f" in {call}" if call else ""
    return f"{subject}: against {yardstick}, output {loss.output}{among} {figure(loss, quantised)}."


def fragility(assessment: Assessment, fault: Fault) -> str:
    """The note on a fault that the backend escapes."""
    nodes = first_few([assessment.study.roundings.node_of(name).name for name in fault.places], 3)
    return (
        f"The given model is fragile at {nodes} ({why(fault.reason)}). This backend gets the outputs right "
        f"because it computes wider there; one that holds every value in {fault.reason.dtype} would not."
    )


def unblamed(loss: Loss) -> str:
    """The note on an output that is far off, though nothing is at fault."""
    return (
        f"Output {loss.output} {figure(loss, False)}, and no node's rounding is to blame alone. A near tie "
        "that tips, or a row that is all masked, does that. If it matters, run the model in float32."
    )


def notes(assessment: Assessment, call: str) -> tuple[str, ...]:
    """The notes of a finding: what becomes of the outputs, and the start of the ranking."""
    loss = worst(assessment.losses, assessment.quantised)
    lines = [f"Output {loss.output} {figure(loss, assessment.quantised)}{call and f' in {call}'}."]
    if rows := section(assessment)["ranking"][:_LINES]:
        total = counted(len(assessment.harms), "quantiser")
        lines.append(f"The costliest of {total}, each with the cosine once it and those above are exact:")
        lines += [f"{cosine(row['cosine_regained'])}  {row['node']} ({row['cause']})" for row in rows]
    return tuple(lines)


def section(assessment: Assessment) -> dict[str, Any]:
    """`model.precision` of `report.json`."""
    roundings = assessment.study.roundings

    def entry(name: str, reason: Reason) -> dict[str, Any]:
        node = roundings.node_of(name)
        facts = {"dtype": reason.dtype, "value": reason.value, "limit": reason.limit}
        return {"node": node.name, "op": node.op, "cause": reason.cause.value, "why": why(reason), **facts}

    return {
        "against": "source" if assessment.quantised and assessment.study.source else "exact",
        "outputs": [asdict(loss) for loss in assessment.losses],
        "faults": [entry(fault.places[0], fault.reason) for fault in assessment.faults],
        "avoided": [entry(fault.places[0], fault.reason) for fault in assessment.avoided],
        "ranking": [
            entry(row.site, row.reason) | {"cosine_alone": row.alone, "cosine_regained": row.regained}
            for row in assessment.ranking
        ],
    }


def _share(share: float) -> str:
    return f"{100 * share:,.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"
