"""The precision stage: do a model's own types ruin its outputs, and where does that begin?

The reference runs with some values rounded and the others exact. No backend is needed for that; its outputs
only say whether the loss is real there.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ..._dialects import Precision, Trait, dialect
from ..._dialects.precision import is_half
from ..._judge import Verdict
from ..._judge.loss import AIM, RUINED, Loss, verdict_on_quantisation
from ..._program import Program, dtypes
from ..._program.cut import Trace
from . import constants, quantisers
from .fault import Cause, Fault, RankedQuantiser, Reason
from .floats import NOTICEABLE, float_faults
from .study import Outputs, Study

__all__ = ["Assessment", "SourceRun", "assess", "float_faults", "is_narrow", "is_quantised", "prepare"]

_RANKED = 12  # lines of the ranking


@dataclass(frozen=True)
class SourceRun:
    """The model that the deployed one was made from, on the same inputs."""

    outputs: Outputs  # by the deployed model's names
    trace: Callable[[], Trace]  # asked for only if the outputs differ


@dataclass(eq=False)
class Assessment:
    """What the stage has learnt of one model on one set of inputs."""

    study: Study
    quantised: bool
    declared: Outputs = field(default_factory=dict)  # the outputs with all roundings
    losses: list[Loss] = field(default_factory=list)  # of the backend's outputs
    verdict: Verdict = Verdict.OK
    faults: list[Fault] = field(default_factory=list)
    avoided: list[Fault] = field(default_factory=list)  # the backend computes wider, and so escapes them
    ordinary: float = 0.0  # the error that a float type leaves without its faults
    harms: dict[str, float] = field(default_factory=dict)  # see `quantisers.harms`
    ranking: list[RankedQuantiser] = field(default_factory=list)


def is_narrow(trace: Trace, outputs: Mapping[str, str], precision: Precision) -> bool:
    """Whether the model, or the backend, holds any of its values in a half type or less."""
    types = {*outputs.values(), *(x.dtype for operands in trace.operands for x in operands.values())}
    real = (dtype for dtype in types if dtypes.is_float(dtype) and not dtype.startswith("complex"))
    return any(is_half(precision.of(dtype, Trait.NONE)) for dtype in real)


def is_quantised(program: Program, with_source: bool) -> bool:
    """Whether it quantises a value. Weights alone count only if a source says what they were."""
    return any(
        dialect(program.dialect).traits(node) & (Trait.QUANTISER | Trait.REQUANTISES)
        or any("zero_point" in key for key in node.args)
        for node in program.nodes
    ) or (with_source and any(map(constants.is_quantised_weight, program.inputs.values())))


def prepare(study: Study, declared: Outputs, source: SourceRun | None, aim: float) -> None:
    """Settle what counts as exact. `declared` are the outputs with all roundings."""
    roundings = study.roundings
    if source is None:
        operands = roundings.trace.operands
        of_weights = (
            n for n in roundings.grids if all(x.constant for x in operands[roundings.index_of(n)].values())
        )
        if fixed := list(of_weights):
            study.fixed = fixed
            study.renew()
    else:
        study.source = {
            n: x for n, x in source.outputs.items() if x.shape == study.exact.get(n, x[None]).shape
        }
        losses = study.losses({**study.exact, **declared}, of_source=True)
        if any(loss.worst > NOTICEABLE or loss.cosine < aim for loss in losses):
            _if_nearer(study, "originals", constants.originals(roundings, source.trace()))
            if any(map(roundings.activation, roundings.grids)):
                _if_nearer(study, "keeps_activations", False)
    lost = sum(int(np.isnan(x).sum()) for x in study.exact.values() if x.dtype.kind == "f")
    if lost and (finite := constants.without_infinities(roundings)):
        roundings.originals = finite | roundings.originals
        study.renew()


def _if_nearer(study: Study, setting: str, value: object) -> None:
    """Change a setting of the roundings, unless that takes the exact outputs away from the source's."""

    def distance() -> float:
        return sum(min(loss.worst, 1e9) for loss in study.losses(study.exact, of_source=True))

    before, old, exact = distance(), getattr(study.roundings, setting), study.exact
    setattr(study.roundings, setting, value)
    study.renew()
    if distance() > before or (distance() == before and not value):
        setattr(study.roundings, setting, old)
        study.roundings.forget()
        study.exact = exact


def assess(
    assessment: Assessment,
    declared: Outputs,
    actual: Outputs,
    least: float | None,
    inputs_are_made: bool,
    seconds: float,
) -> None:
    """Fill in an assessment, from the outputs with all roundings and those of the backend.

    The verdict is set before anything is searched for. Searches get about this many `seconds`.
    """
    study, until = assessment.study, time.monotonic() + seconds
    quantised = assessment.quantised = assessment.quantised or bool(study.quantisers)
    assessment.declared = declared
    assessment.losses = study.losses(actual, of_source=quantised)
    if study.floats and study.worst(declared).worst > NOTICEABLE:
        faults, assessment.ordinary = float_faults(study, until)
        ordinary = study.worst(study.run(study.quantisers)).worst if faults and quantised else 0.0
        if study.worst(actual).worst <= max(NOTICEABLE, 2 * assessment.ordinary, 2 * ordinary):
            assessment.avoided = faults
        elif faults:
            assessment.verdict, assessment.faults = Verdict.WRONG, faults
            return
    verdict = verdict_on_quantisation(study.cosine(actual, of_source=True), least, inputs_are_made)
    if quantised and verdict.faulty:
        assessment.verdict = verdict
        _blame_quantisers(assessment, AIM if least is None else least, until)


def _blame_quantisers(assessment: Assessment, aim: float, until: float) -> None:
    study = assessment.study
    harms = assessment.harms = quantisers.harms(study, aim, until)
    best = study.cosine(study.exact, of_source=True)
    if not harms or best < min(aim, study.cosine(study.run(study.quantisers))):
        weights = [n for n, x in study.roundings.program.inputs.items() if constants.is_quantised_weight(x)]
        if weights:
            reason = Reason(Cause.WEIGHTS, study.roundings.types[weights[0]], best, aim)
            assessment.faults = [Fault(reason, tuple(weights), frozenset(), ())]
        else:
            assessment.verdict = Verdict.OK
        return
    # A ruined model is blamed on what ruins it, and not also on all that keeps it from being excellent.
    now = quantisers.cosine_without(study, ())
    enough = min(aim, best) if now >= RUINED else min(aim, best, RUINED)
    blamed = quantisers.to_make_exact(study, list(harms), enough, until)
    order = list(dict.fromkeys([*blamed, *harms]))[:_RANKED]
    assessment.ranking = quantisers.ranking(study, harms, order)
    reason = assessment.ranking[0].reason
    assessment.faults = [Fault(reason, tuple(blamed), frozenset(blamed), (blamed[0],))]
