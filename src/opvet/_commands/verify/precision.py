"""The precision stage of `verify` and `repair`: when it runs, and what the run is told of it."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from ..._diagnose import precision
from ..._diagnose.budget import default_seconds
from ..._diagnose.locate import Locator, Site
from ..._diagnose.precision import Assessment, SourceRun, cases
from ..._diagnose.precision.fault import Cause, Fault
from ..._diagnose.precision.study import Study
from ..._dialects import Model, dialect, try_evaluate
from ..._dialects.precision import HALVES
from ..._errors import InvalidProgram, NoReference, UsageError
from ..._judge import Outcome, Verdict
from ..._judge.loss import AIM
from ..._models.source import Source, inputs_of
from ..._program import Program, Symbol, dtypes
from ..._program.cut import Trace
from ..._report import precision as words
from ..._session.session import Session
from .whole import Whole

_FAR = 0.1  # an error that a user would not expect of a pass
_OF_FLOATS = (Cause.OVERFLOW, Cause.UNDERFLOW, Cause.CANCELLATION, Cause.WHOLE_NUMBER, Cause.INFINITE)


class PrecisionStage:
    """Asks whether a model's own types ruin its outputs. `latest` is the answer for the last model."""

    def __init__(self, session: Session, made_from: Source | None, least: float | None) -> None:
        """`least` is `--min-cosine`."""
        self.session, self.made_from, self.least = session, made_from, least
        self.source = made_from.model if made_from else None  # on the inputs of the first call
        self.aim = AIM if least is None else least
        self.latest: Assessment | None = None
        self.call: Model | None = None  # that `latest` is of: the first that has a fault, or else the first
        self._made: bool | None = None  # whether opvet made the inputs of the first model
        self._reported: dict[str, Verdict] = {}  # by the id of the finding

    def check(self, model: Model, search: Locator, whole: Whole) -> None:
        """Assess a model whose runtime checks are done, and report what is found."""
        session, trace, program = self.session, search.parts.trace, whole.model.program
        self.latest = self.call = None
        session.details["model"].update(overflow=None, precision=None)
        self._made = _is_made(trace.program) if self._made is None else self._made
        shortfall, session.shortfall = session.shortfall, "what the model's own types lose is left to check"
        left = self._check(model, program, trace, whole.outcome, search.sites, "")
        session.shortfall = shortfall or left

    def check_later(self, call: Model, outcome: Outcome, label: str) -> str:
        """The same for a later call of the user's. Returns what is left unchecked."""
        self.session.progress(f"the model's own precision in {label}")
        if outcome.expected is None:
            outcome = replace(outcome, expected=try_evaluate(call.program), actual={})
        return self._check(call, call.program, None, outcome, (), label)

    def check_alone(self, call: Model, number: int) -> Assessment | None:
        """Assess a call, counted from 0, whose nodes have not been checked. None unless it is narrow."""
        program, self.latest = call.program, None
        self._made = _is_made(program) if self._made is None else self._made
        quantised = precision.is_quantised(program, self.source is not None)
        named = (arg.name for node in program.nodes for arg in node.args.values() if isinstance(arg, Symbol))
        halves = not {*named, *(tensor.dtype for tensor in program.inputs.values())}.isdisjoint(HALVES)
        expected = try_evaluate(program) if quantised or halves else None
        if expected is None:
            return None
        # Nothing says yet that the backend's kernels are sound, so a quantised graph is taken at its word.
        results = () if quantised else self.session.checker.ask(program, request_of(call)).results
        outcome = Outcome(
            Verdict.UNDECIDED, expected=expected, actual=dict(zip(program.outputs, results, strict=False))
        )
        trace = dialect(program.dialect).trace(program)
        self._check(call, program, trace, outcome, (), f"call {number + 1}" if number else "")
        return self.latest

    def _check(
        self,
        call: Model,
        program: Program,
        trace: Trace | None,
        outcome: Outcome,
        sites: Sequence[Site],
        label: str,
    ) -> str:
        """`program` is the part of the call that `outcome` is of, and `label` names a later call."""
        given = outcome.expected.values if outcome.expected else {}
        types = {name: value.dtype for name, value in given.items() if name in call.program.outputs}
        narrow = precision.is_narrow(trace, types, outcome.precision) if trace else self.latest is not None
        quantised = precision.is_quantised(program, self.source is not None)
        # A float32 model is looked at only if it has no numbers to show.
        if not types or not (narrow or quantised or any(_has_no_number(given[name].data) for name in types)):
            return ""
        self.session.progress("the model's own precision")
        try:
            if trace is None or program.nodes != trace.program.nodes:
                trace = dialect(program.dialect).trace(program)
            wide = "float32" if narrow or quantised else "float64"
            study = Study(trace, types, outcome.precision, wide, lambda: self.session.deadline)
            if not (study.names and (study.floats or study.quantisers or quantised)):
                return ""
            source = None if label else self.source
            source = self.made_from.on(inputs_of(call)) if label and self.made_from else source
            assessment = Assessment(study, quantised)
            self._assess(assessment, outcome, sites, source, _is_made(program) if label else bool(self._made))
        except (InvalidProgram, NoReference) as error:
            return f"what the model's own types lose could not be measured ({error})"
        if narrow or quantised or assessment.faults:
            self._report(assessment, call, label)
        return ""

    def seconds(self, patience: float = 1) -> float:
        """The time for one search."""
        return (
            min(
                patience * default_seconds(self.session.checker.backend),
                self.session.deadline - time.monotonic(),
            )
            / 3
        )

    def _assess(
        self,
        assessment: Assessment,
        outcome: Outcome,
        sites: Sequence[Site],
        source: Model | None,
        made: bool,
    ) -> None:
        study, roundings = assessment.study, assessment.study.roundings
        assert outcome.expected
        narrowed = any(roundings.types.get(name, held) != held for name, held in roundings.floats.items())
        declared = {name: dtypes.convert(x.data, x.dtype) for name, x in outcome.expected.values.items()}
        if narrowed or outcome.computed_wider or declared.keys() < study.exact.keys():
            declared = dict(study.run([*study.floats, *study.quantisers], keep=False))
        precision.prepare(study, declared, source_run(source, roundings.trace.program), self.aim)
        # Outputs that a fault of the backend's has spoilt say nothing of the model.
        verdicts = {outcome.verdict, *(site.outcome.verdict for site in sites)}
        spoilt = Verdict.WRONG in (verdicts if assessment.quantised or narrowed else [outcome.verdict])
        sound = outcome.actual and not spoilt
        actual = {**declared, **outcome.actual} if sound else study.exact if narrowed else declared
        precision.assess(assessment, declared, actual, self.least, made, self.seconds())
        if not sound:
            assessment.avoided = []

    def _report(self, assessment: Assessment, call: Model, label: str) -> None:
        session, section = self.session, words.section(assessment)
        overflows = (
            x for x in (*section["faults"], *section["avoided"]) if x["cause"] == Cause.OVERFLOW.value
        )
        overflow = next(
            ({"node": x["node"], "size": abs(x["value"]), "dtype": x["dtype"]} for x in overflows), None
        )
        if self.latest is None or _gravity(assessment) > _gravity(self.latest):
            self.latest, self.call = assessment, call
            session.details["model"].update(precision=section, overflow=overflow)
            session.summary.append(words.summary(assessment, label))
        for fault in assessment.avoided:
            session.note(words.fragility(assessment, fault))
        loss = words.worst(assessment.losses, False)
        if loss.error > _FAR and not (assessment.faults or assessment.quantised):
            session.note(words.unblamed(loss))
        if assessment.verdict is Verdict.IMPRECISE and self._made:
            session.note("Quantisation is calibrated for real inputs. Give some with --inputs to judge it.")
        for fault in assessment.faults:
            self._adopt(assessment, fault, label)

    def _adopt(self, assessment: Assessment, fault: Fault, label: str) -> None:
        session, roundings = self.session, assessment.study.roundings
        finding = cases.as_finding(roundings, fault, session.checker)
        if self._reported.get(finding.id) in (Verdict.WRONG, assessment.verdict):
            return
        finding = replace(finding, id=f"{finding.id}-2") if finding.id in self._reported else finding
        self._reported[finding.id] = self._reported[finding.id.removesuffix("-2")] = assessment.verdict
        finding = replace(finding, pattern=words.why(fault.reason), notes=words.notes(assessment, label))
        try:
            if finding.outcome.mismatch and len(finding.program.nodes) <= cases.MOST_NODES:
                keeps_values = fault.reason.cause not in _OF_FLOATS or bool(
                    fault.sites & roundings.originals.keys()
                )
                finding = cases.shrunk(finding, session.checker, self.seconds(), keeps_values)
        finally:
            outcome = replace(finding.outcome, verdict=assessment.verdict)
            session.tally.add(finding.program, outcome)
            session.adopt(replace(finding, outcome=outcome))


def request_of(model: Model) -> Mapping[str, Any]:
    """The request that makes a worker run a model: its own file, if it can."""
    return model.original or dialect(model.program.dialect).encode(model.program, None)


def require_cosine(least: float | None) -> None:
    """Raise UsageError unless this is a value for `--min-cosine`."""
    if least is not None and not 0 <= least <= 1:
        raise UsageError(f"--min-cosine {least:g} is no cosine. Give a number from 0 to 1, such as 0.99.")


def source_run(source: Model | None, deployed: Program) -> SourceRun | None:
    """The source's outputs under the deployed model's names. None if the reference cannot run it."""
    if source is None or (expected := try_evaluate(source.program)) is None:
        return None
    program = source.program
    by_name = set(deployed.outputs) <= set(program.outputs) and program.dialect == deployed.dialect
    pairs = zip(deployed.outputs, deployed.outputs if by_name else program.outputs, strict=False)
    outputs: Mapping[str, np.ndarray] = {name: expected.values[its].data for name, its in pairs}
    return SourceRun(outputs, cache(lambda: dialect(program.dialect).trace(program)))


def _is_made(program: Program) -> bool:
    """Whether opvet made any of its inputs."""
    return not all(tensor.private or tensor.constant for tensor in program.inputs.values())


def _gravity(assessment: Assessment) -> tuple[bool, ...]:
    return assessment.verdict is Verdict.WRONG, bool(assessment.faults), bool(assessment.avoided)


def _has_no_number(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and not np.abs(values).max(initial=0) <= np.finfo(np.float32).max
