"""The export stage: does the deployed graph mean what its source does?"""

from __future__ import annotations

import contextlib
import gc
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..._backends import BackendSpec, Worker
from ..._backends.check import Checker, OutOfTime
from ..._backends.registry import EXPORTER
from ..._diagnose.export import Cause, Comparison, Difference, other_inputs, shrinking
from ..._diagnose.finding import Finding
from ..._dialects import Model, short_name
from ..._errors import InvalidProgram, NoReference, UsageError
from ..._judge import Outcome
from ..._models import Recorded
from ..._models.source import Source, dynamic_axes, inputs_of, on_inputs
from ..._program import Program, dtypes
from ..._report.text import abridged, counted, first_few
from ..._session.own_errors import Activity
from ..._session.session import Session
from .export_hints import hints

LEAST_AIM = 0.9  # with a lower --min-cosine, the user accepts outputs that are far from the source's
_SECONDS = 20.0  # for shrinking one finding
_NAMED = 3
_FACTORS = (-1.5, 8.0, -8.0)
_SMALL = 1 << 16  # elements of a constant that is no weight, perhaps


class ExportCheck:
    """Call `compare` first, and `finish` once the checks that decide the exit status are done."""

    def __init__(self, session: Session, model: Model, source: Source, reports: bool = True) -> None:
        """Unless it `reports`, the session is told nothing, as for a repair that is only being tried."""
        self._session, self._model, self._source, self._reports = session, model, source, reports
        self._first: Comparison | None = None  # on the model's own inputs. It holds every value of both
        self._was_compared = False
        self.findings: dict[str, Finding] = {}
        self.faults: list[tuple[Finding, Difference]] = []  # each place, as it was met
        self.gaps: dict[str, str] = {}  # why an output was not compared, by its name
        self.others = 0  # further sets of inputs on which the two were compared
        self._lossy: list[Difference] = []  # those that are left to the precision stage
        self._random: dict[str, None] = {}  # the outputs that are random in both

    def compare(self) -> None:
        """Compare the two on the model's own inputs. Raises UsageError if neither of them is to blame."""
        session, program = self._session, self._model.program
        session.progress("comparing with the source")
        self.gaps = dict.fromkeys(program.outputs, "opvet itself failed")
        with session.checking():
            try:
                source = self._source.model
            except UsageError as error:  # only where opvet made the export: a given source has run already
                self.gaps = dict.fromkeys(program.outputs, str(error))
            else:
                self._first = comparison = self._comparison(source, self._model)
                self._was_compared = True
                gaps = dict.fromkeys(
                    program.outputs - comparison.outputs.keys(), "the source has no such output"
                )
                lacking = [name for name in source.program.outputs if name not in comparison.outputs.values()]
                gaps |= {f"{name} of the source": "the model has no such output" for name in lacking}
                for difference in comparison.differences():
                    self._note(difference, source, self._model, "the inputs that were used")
                    if difference.cause is Cause.UNKNOWN:
                        gaps.setdefault(difference.output, difference.outcome.reason)
                    elif difference.cause is Cause.PRECISION:
                        self._lossy.append(difference)
                    elif difference.cause is Cause.RANDOM:
                        self._random[difference.output] = None
                for number, call in enumerate(self._model.later, 2):
                    if why := self.try_on([inputs_of(call)], f"the inputs of call {number}"):
                        gaps |= dict.fromkeys(program.outputs, f"in call {number}, {why}")
                self.gaps = gaps
        if self._source.failure and not self.faults:
            raise UsageError(self._source.failure)
        session.incomplete |= self._reports and bool(self.gaps or self._source.failure)

    def account_for(self, whole: Outcome) -> None:
        """If no stage has a finding, call this: an output far from the source's is then the export's."""
        comparison = self._first
        far = (
            [name for name in comparison.far_off(whole.actual, self._lossy) if name not in self._random]
            if comparison
            else []
        )
        if comparison and far:
            self.gaps |= dict.fromkeys(far, "it is far from the source's, and no stage could say why")
            if difference := comparison.largest_loss(self._lossy, far[0]):
                difference = replace(difference, cause=Cause.MEANING)
                self._note(difference, self._source.model, self._model, "the inputs that were used")
                self.gaps = {name: why for name, why in self.gaps.items() if name not in far}

    def finish(self) -> None:
        """Try other inputs, shrink the findings, and report. Lack of time leaves nothing unchecked here."""
        session, self._first = self._session, None
        gc.collect()  # the values of the first call make room for those of the others
        try:
            with contextlib.suppress(OutOfTime), session.errors.contained(Activity.DIAGNOSING):
                self.try_other_inputs(session.settings.seed)
                self.shrink()
        finally:
            self.summarise()

    def try_other_inputs(self, seed: int) -> None:
        """Other sizes on the dynamic axes, and other values if the source's course depends on them."""
        if not self._was_compared:
            return
        inputs = self._source.inputs
        self._session.progress("comparing with the source on other inputs")
        if factor := self._turning_factor:
            self.try_on([other_inputs.scaled(inputs, factor)], f"the float inputs times {factor:g}")
        known = len(self.faults)
        for choices in other_inputs.other_sizes(inputs, dynamic_axes(self._model), seed):
            if len(self.faults) == known:  # or the same fault would show again, perhaps at other nodes
                self.try_on(choices)

    @cached_property
    def _turning_factor(self) -> float | None:
        """A factor for the inputs at which the source makes other calls, if it reads values in Python."""
        source = self._source
        floats = any(dtypes.is_float(dtypes.name_of(x.dtype)) for x in source.inputs.values())
        for factor in _FACTORS if source.opened and floats else ():
            with contextlib.suppress(UsageError):
                if _course(source.on(other_inputs.scaled(source.inputs, factor))) != _course(source.model):
                    return factor
        return None

    def try_on(self, choices: Iterable[Mapping[str, np.ndarray]], trigger: str = "") -> str:
        """Compare on the first of these inputs that the source takes. Says why not, if that was not done."""
        given, why_not = self._source.inputs, ""
        for inputs in choices:
            if time.monotonic() > self._session.deadline:
                raise OutOfTime
            try:
                source, model = self._source.on(inputs), on_inputs(self._model, inputs)
            except UsageError as error:
                why_not = str(error)
                continue
            why_not = ""
            shapes = [
                f"{name} of shape {list(x.shape)}"
                for name, x in inputs.items()
                if x.shape != given.get(name, x).shape
            ]
            for difference in self._comparison(source, model).differences():
                why_not = difference.outcome.reason if difference.cause is Cause.UNKNOWN else why_not
                met = {node for finding in self.findings.values() for node in finding.nodes}
                if met.isdisjoint(node.name for node in difference.part.nodes):
                    self._note(difference, source, model, trigger or first_few(shapes, _NAMED))
            self.others += not why_not
            break
        return why_not

    def _comparison(self, source: Model, model: Model) -> Comparison:
        frozen = source.stand_ins if isinstance(source, Recorded) else ()
        return Comparison(source.program, model.program, self._stand_in, frozen)

    def _stand_in(self, part: Program) -> Sequence[np.ndarray]:
        if part.dialect != self._model.program.dialect:
            raise NoReference("the backend does not run it")
        return self._session.checker.results(part)

    def _note(self, difference: Difference, source: Model, model: Model, trigger: str) -> None:
        if difference.cause is not Cause.MEANING:
            return
        lines = source.lines if isinstance(source, Recorded) else {}
        places: dict[str, list[str]] = {}
        for node in difference.origins:
            place = lines.get(node.key) or f"{self._source.label}, node {node.name or node.key}"
            places.setdefault(place, []).append(short_name(node.op))
        listed = [f"{place}  ({', '.join(dict.fromkeys(ops))})" for place, ops in places.items()]
        finding = shrinking.as_finding(difference, listed, trigger)
        extents = [
            model.program.inputs[name].shape[at] for name, axes in dynamic_axes(model).items() for at in axes
        ]
        finding = replace(
            finding, notes=tuple(hints(difference, self._source.opened, extents, bool(self._turning_factor)))
        )
        # One call of the source may show in several places.
        same_call = (each for each, met in self.faults if not set(met.origins).isdisjoint(difference.origins))
        finding = replace(finding, id=next(same_call, finding).id)
        self.faults.append((finding, difference))
        if earlier := self.findings.get(finding.id):
            assert earlier.origin
            origin = replace(earlier.origin, lines=tuple(dict.fromkeys((*earlier.origin.lines, *listed))))
            finding = replace(
                earlier,
                nodes=tuple(dict.fromkeys(earlier.nodes + finding.nodes)),
                cases=earlier.cases + 1,
                origin=origin,
            )
        self._adopt(finding)

    def _adopt(self, finding: Finding) -> None:
        self.findings[finding.id] = finding
        if self._reports:
            self._session.adopt(finding)

    def shrink(self) -> None:
        """Shrink each finding. Raises OutOfTime."""
        session, exporter = self._session, self._source.opened and self._model.exporter
        with contextlib.ExitStack() as stack:
            checker = None
            if exporter and self.findings:
                checker = stack.enter_context(self.exporter(exporter))
            for done, finding in enumerate(list(self.findings.values())):
                session.progress("shrinking faults of the export", done, len(self.findings))
                seconds = min(
                    _SECONDS, (session.deadline - time.monotonic()) / 2 / (len(self.findings) - done)
                )
                again = None
                with contextlib.suppress(
                    UsageError, InvalidProgram
                ):  # the exporter is not installed, or refuses
                    again = checker and shrinking.through_exporter(finding, checker, seconds)
                if again:  # the exporter itself is at fault, and not how it was used
                    again = replace(again, notes=again.notes[len(finding.notes) :])
                self._adopt(again or shrinking.shrunk_together(finding, self._stand_in, seconds))

    def exporter(self, name: str) -> Checker:
        """A checker for one of PyTorch's exporters, at the model's opset. Use it in a `with` block."""
        options = {"opset_version": str(self._model.program.opsets[""])}
        return Checker(Worker(BackendSpec(EXPORTER, name, options=options)), self._session.deadline)

    def summarise(self) -> None:
        """Say what was compared. An output that was not keeps the run from passing."""
        session, label = self._session, self._source.label
        compared = [name for name in self._model.program.outputs if name not in {*self.gaps, *self._random}]
        section = session.details.setdefault("model", {})
        section["source"] = {
            "name": label,
            "compared": compared,
            "not_compared": self.gaps,
            "other_inputs": self.others,
        }
        others = f", and on {counted(self.others, 'further set')} of inputs" if self.others else ""
        found = (
            f"they differ in {counted(len(self.faults), 'place')}" if self.faults else "no fault was found"
        )
        if compared:
            session.summary.insert(
                0, f"Export: {counted(len(compared), 'output')} compared with {label}{others}; {found}."
            )
        if self._random:
            names = first_few(list(self._random), _NAMED)
            session.gaps.append(f"output {names} against {label}, exempt as random: both draw random numbers")
            session.exemptions = session.exemptions or f"{names} could not be compared with {label}"
        for reason in dict.fromkeys(self.gaps.values()):
            names = first_few([name for name, its in self.gaps.items() if its == reason], _NAMED)
            session.gaps.append(f"output {names} against {label}: {abridged(reason)}")
            session.shortfall = session.shortfall or f"output {names} could not be compared with {label}"
        if self._source.failure:
            session.shortfall = "the model does not run on these inputs, so the backend was not checked"


def _course(source: Model) -> list[object]:
    """All that a recording holds besides its inputs. Python's own work on them shows as a change in this."""
    frozen = source.stand_ins if isinstance(source, Recorded) else ()
    constants = (x for name, x in source.program.inputs.items() if x.constant and name not in frozen)
    small = [x.values.tobytes() for x in constants if x.size <= _SMALL]
    return [*small, *(repr((node.op, node.args)) for node in source.program.nodes)]
