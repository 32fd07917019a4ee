"""The model in one piece: whether the user's own runs, and whether its outputs are right."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ..._backends import BackendSpec, Worker
from ..._backends.check import Checker
from ..._backends.worker import wire
from ..._diagnose.finding import Finding
from ..._diagnose.locate import Locator
from ..._dialects import Model, dialect
from ..._errors import InvalidProgram
from ..._judge import Outcome, Verdict
from ..._models import MigraphxModel, Recorded
from ..._program import Program
from ..._report.text import abridged, counted
from ..._session.session import Session
from .delegation import deployed

UNREPEATABLE = "the model's file does not repeat its recording, even on the stock CPU kernels"


class Whole:
    """Checks the model in one piece. If it cannot be judged as it is, the largest part that can be is."""

    def __init__(self, session: Session, model: Model, search: Locator) -> None:
        self.own: Outcome | None = None  # of the model as it is
        self.refusal = ""  # why the user's own model did not run
        self.rest: Outcome | None = None  # of the model without the nodes `left_out`
        self.later: list[Outcome] = []  # of the later calls that failed
        self.left_out: Collection[int] = ()
        self.compared: set[str] = set()  # the results that were judged
        self.passed: set[int] = set()  # the nodes behind those of a graph that passed
        self.model, self.outcome = model, Outcome(Verdict.UNDECIDED, "not reached")  # the most telling run
        self._session, self._given, self._search = session, model, search
        self._unconfirmed: Outcome | None = None  # faulty, but the file may be to blame
        self._counted = True

    @property
    def is_suspect(self) -> bool:
        """Whether it failed, even if the model's own file may be the cause."""
        return self.outcome.verdict.faulty or self._unconfirmed is not None

    def check(self, may_go_unchecked: Collection[str]) -> None:
        """Run the model and judge its outputs. The argument names operators."""
        model = self._given
        ops = map(dialect(model.program.dialect).qualified_name, model.program.nodes)
        allowed = [index for index, op in enumerate(ops) if is_named(op, may_go_unchecked)]
        outcome = self._check_own(model)
        if outcome.verdict is Verdict.UNSUPPORTED:
            self.refusal = self.refusal or outcome.reason
        unseen = outcome.verdict is Verdict.UNDECIDED and not outcome.actual
        if not self.refusal and (unseen or (isinstance(model, Recorded) and model.draws)):
            self.refusal = self._run_unjudged(model)
        self.own = self._enter(model, outcome)
        if outcome.verdict is not Verdict.UNDECIDED:
            return
        self.left_out = {*self._search.without_reference, *allowed}
        if self.left_out and not self.refusal and (part := self._independent_outputs()):
            self._enter(part, self._check(part.program, part.original))
        if self.left_out and not self.is_suspect and (rest := self._search.parts.without(self.left_out)):
            self.rest = self._enter(Model(rest), self._check(rest, deployed(self._session.checker, rest)))

    def settle(self, searched: bool, id: str = "model") -> None:
        """Count the case, and make a finding of it if no part accounts for it.

        Unless the parts were `searched` to the end, the run was cut short.
        """
        if self._unconfirmed and self._is_explained(self._unconfirmed):
            self.own = self.outcome = self._unconfirmed
        self._count()
        if not self.outcome.verdict.faulty or self._is_explained(self.outcome):
            return
        program = self.model.program
        note = "The run ended before the nodes at fault were found, so this finding holds the whole model."
        if searched:
            note = "The whole model fails and no part of it accounts for that, so this finding holds it all."
            if (
                isinstance(self.model, MigraphxModel)
                and self.model.original
                and not _is_onnx_file(self.model)
            ):
                note += (
                    " It was run as MIGraphX instructions; if repro.py passes, your own file is the repro."
                )
        self._session.note(note)
        self._session.adopt(Finding(id, program, self.outcome, reaches_output=True, notes=(note,)))

    def lines(self) -> list[str]:
        """Its part of the summary."""
        if self.own is None:
            return ["Whole model: not reached."]
        lines = [f"Whole model: {_worded(self.as_given)}."]
        if self.refusal and self.own.verdict.judged:
            lines.append(f"A copy of its graph: {_worded(self.own)}.")
        if self.rest:
            fixed = counted(len(self.left_out), "node")
            lines.append(f"A copy with the results of {fixed} taken as given: {_worded(self.rest)}.")
        elif self.model is not self._given:
            lines.append(f"The outputs that have a reference: {_worded(self.outcome)}.")
        return lines

    @property
    def as_given(self) -> Outcome:
        """The verdict on the user's own model. A copy that passes does not count for it."""
        if self.refusal:
            return Outcome(Verdict.UNSUPPORTED, self.refusal)
        return self.own or self.outcome

    def _enter(self, model: Model, outcome: Outcome) -> Outcome:
        if outcome.verdict.faulty and not self._is_explained(outcome) and not self._repeats(model):
            self._unconfirmed, outcome = outcome, Outcome(Verdict.UNDECIDED, UNREPEATABLE)
        if outcome.verdict.judged:
            self.compared.update(model.program.outputs)
        if outcome.verdict in (Verdict.OK, Verdict.IMPRECISE):
            self.passed |= self._search.parts.held_by(model.program)
        self._count()
        self.model, self.outcome, self._counted = model, outcome, False
        return outcome

    def _count(self) -> None:
        if not self._counted:
            self._counted = True
            self._session.count(self.model.program, self.outcome)

    def _is_explained(self, outcome: Outcome) -> bool:
        """A part that has only lost digits does not account for a whole that is wrong."""
        verdicts = {site.outcome.verdict for site in self._search.sites}
        return bool(verdicts if outcome.verdict is Verdict.IMPRECISE else verdicts - {Verdict.IMPRECISE})

    def _repeats(self, model: Model) -> bool:
        """Whether a PyTorch file gives on the stock kernels what was recorded of it."""
        if not isinstance(model, Recorded) or model.original is None:
            return True
        with Checker(Worker(BackendSpec("torch")), self._session.deadline) as control:
            return control.check(model.program, original=model.original).verdict is Verdict.OK

    def _check_own(self, model: Model) -> Outcome:
        """The user's own file. If the backend refuses that, a copy may still show faults."""
        program = model.program
        if not (program.outputs or isinstance(model, Recorded)):
            return Outcome(Verdict.UNDECIDED, "none of its outputs is a tensor")
        if model.original is None:
            return self._check(program, deployed(self._session.checker, program))
        outcome = self._check_file(program, model.original)
        if outcome.verdict is not Verdict.UNSUPPORTED:
            return outcome
        self.refusal = outcome.reason
        return self._check(program, deployed(self._session.checker, program))

    def _check_file(self, program: Program, original: Mapping[str, Any]) -> Outcome:
        """A PyTorch file nearly always gives the same weights again, and then they need not be sent."""
        checker = self._session.checker
        if (state := original.get("state")) and not checker.backend.lowers:
            # With some weights mapped the others are few, and a second try would build the model again.
            if any(map(checker.shares, state.values())):
                return self._check(program, original)
            checksums = {name: wire.checksum(values) for name, values in state.items()}
            outcome = self._check(program, {**original, "state": checksums})
            if not outcome.retryable:
                return outcome
        return self._check(program, original)

    def _check(self, program: Program, request: Mapping[str, Any] | None) -> Outcome:
        trace = self._search.parts.trace
        if program is trace.program and trace.expected:
            self._session.checker.expect(program, trace.expected)
        try:
            outcome = self._session.checker.check(program, original=request)
        except InvalidProgram as error:
            return Outcome(Verdict.UNDECIDED, f"no reference: {error}")
        if outcome.verdict is Verdict.OK and not any(values.size for values in outcome.actual.values()):
            return replace(outcome, verdict=Verdict.UNDECIDED, reason="its outputs have no elements")
        return outcome

    def _run_unjudged(self, model: Model) -> str:
        """Why the model does not run, if it does not."""
        program = model.program
        if not program.outputs:
            return ""
        request = model.original or (model.draws if isinstance(model, Recorded) else None)
        reason = ""
        with self._session.checking():
            request = (
                request
                or deployed(self._session.checker, program)
                or dialect(program.dialect).encode(program, None)
            )
            reason = self._session.checker.ask(program, request).reason
        return " ".join(reason.split())

    def _independent_outputs(self) -> Model | None:
        """The user's own ONNX file, asked only for the outputs that need no node that is left out."""
        model, parts = self._given, self._search.parts
        if not (model.original and _is_onnx_file(model)):
            return None
        spoilt = parts.dependants(self.left_out)
        outputs = tuple(name for name in model.program.outputs if parts.trace.writer.get(name) not in spoilt)
        if not outputs:
            return None
        nodes = tuple(parts.nodes[index] for index in sorted(parts.behind(outputs)))
        program = replace(model.program, nodes=nodes, outputs=outputs)
        return Model(program, {**model.original, "outputs": list(outputs)})


def is_named(op: str, names: Collection[str]) -> bool:
    """Whether the user named this operator: in upper or lower case, with or without its domain."""
    return any(f".{op}".lower().endswith(f".{name}".lower().replace("::", ".")) for name in names)


def _is_onnx_file(model: Model) -> bool:
    return not isinstance(model, Recorded) and "model" in (model.original or ())


def _worded(outcome: Outcome) -> str:
    return f"{outcome.verdict} ({abridged(outcome.reason)})" if outcome.reason else str(outcome.verdict)
