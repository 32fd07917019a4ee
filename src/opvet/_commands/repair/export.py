"""The repair of a faulty export: each faulty part is replaced by one that is derived from the source."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ... import _models as models
from ..._backends.check import Checker
from ..._diagnose.export import Difference, other_inputs
from ..._diagnose.export.parts import float_types
from ..._diagnose.finding import Finding
from ..._dialects import FEATURES, Model, dialect
from ..._dialects.loading import Arrays, DoesNotRun
from ..._errors import InvalidProgram, UsageError
from ..._judge import Outcome, Verdict
from ..._models.calls import SeveralInputs
from ..._models.source import Source, dynamic_axes, inputs_of
from ..._program import Program, edits
from ..._program.cut import Trace
from ..._remedy.onnx.exports import in_place_of, rescaled
from ..._report.text import counted, first_few
from ..._session.session import Session
from ..verify.export import ExportCheck
from .files import Editor, save

Way = Callable[[Difference, Program], Program | None]
"""Derives the right nodes for a part of the model, which is the difference's own or its wider one."""

_EXPORTERS = {"dynamo": {"optimize": "False"}, "torchscript": {"do_constant_folding": "False"}}
_NAMED = 3


class ExportRepair:
    """After `run`, `path`, `model` and `source` are those of the best model so far."""

    def __init__(
        self, session: Session, editor: type[Editor], path: Path, model: Model, source: Source
    ) -> None:
        self._session, self._editor = session, editor
        self.path, self.model, self.source = path, model, source
        self.inputs = SeveralInputs(Arrays(inputs_of(call)) for call in (model, *model.later))
        self.rewrites: list[dict[str, object]] = []  # `repair.export` of `report.json`
        self.lines: list[str] = []  # for the summary
        self._check = ExportCheck(session, model, source)
        self._exporters: dict[str, Checker] = {}
        self._tries = 0

    def run(self, scratch: Path, name: str) -> None:
        """Find the export's faults, and put right those that can be. Raises OutOfTime."""
        self._check.compare()
        self._check.try_other_inputs(self._session.settings.seed)
        tried = set[str]()
        try:
            while FEATURES[self.model.program.dialect].has_opsets and (
                left := self._check.findings.keys() - tried
            ):
                tried.add(key := min(left, key=list(self._check.findings).index))
                self._fix(self._check.findings[key], scratch, name)
        finally:
            for checker in self._exporters.values():
                checker.close()

    @property
    def remaining(self) -> list[tuple[Verdict, str]]:
        """Each fault that is left, with what to change in the source."""
        left = []
        for finding in self._check.findings.values():
            place = first_few(finding.origin.lines if finding.origin else (), 1) or "the source"
            advice = " ".join(finding.notes) or "Write that call in another way, or use the other exporter."
            nodes = first_few(finding.nodes, _NAMED) or "an output"
            left.append((finding.verdict, f"{nodes}: no right subgraph was found for {place}. {advice}"))
        return left

    def account_for(self, whole: Outcome) -> None:
        """See `ExportCheck.account_for`."""
        self._check.account_for(whole)

    def summarise(self) -> None:
        """Tell the session what was rewritten, and what could not be compared."""
        self._session.details["repair"]["export"] = self.rewrites
        self._check.summarise()
        self._session.summary += self.lines

    def _fix(self, finding: Finding, scratch: Path, name: str) -> None:
        places = [met for each, met in self._check.faults if each.id == finding.id]
        before = list(self._check.findings.values())
        for words, way in self._ways(places[0]):
            for wider in (True, False) if any(met.wider for met in places) else (False,):
                self._session.progress("deriving the right nodes from the source")
                self._tries += 1
                path = scratch / f"export-{self._tries}" / name
                with contextlib.suppress(InvalidProgram, ValueError):  # the nodes do not fit there
                    if self._write(places, way, wider, path) and self._accept(finding, path):
                        return self._record([x for x in before if x.id not in self._check.findings], words)
        return None

    def _record(self, gone: list[Finding], remedy: str) -> None:
        for finding in gone:
            others = self._check.others
            self.rewrites.append(
                {"finding": finding.id, "remedy": remedy, "nodes": finding.nodes, "other_inputs": others}
            )
            self.lines.append(
                f"Rewrote {first_few(finding.nodes, _NAMED)}: {remedy}. It agrees with the source, "
                f"also on {counted(others, 'further set')} of inputs."
            )

    def _ways(self, first: Difference) -> Iterator[tuple[str, Way]]:
        if first.source.dialect == first.part.dialect:
            yield "as the source has it", lambda met, _: met.source
        else:
            for exporter in sorted(_EXPORTERS, key=lambda each: each == self.model.exporter):
                words = f"the source's part, exported with {exporter}"
                yield words, partial(self._exported, exporter, {})
                if exporter == self.model.exporter:
                    yield (
                        f"{words} but not optimised",
                        partial(self._exported, exporter, _EXPORTERS[exporter]),
                    )
        yield "multiplied by the factor that it lacks", lambda met, part: rescaled(part, met.outcome.mismatch)

    def _exported(
        self, exporter: str, options: dict[str, str], met: Difference, _: Program
    ) -> Program | None:
        source = met.source
        for name, tensor in source.inputs.items() if any(dynamic_axes(self.model).values()) else ():
            axes = () if tensor.constant else tuple(range(len(tensor.shape)))
            source = edits.with_fields(source, [name], dynamic=axes)
        if exporter not in self._exporters:
            self._exporters[exporter] = self._check.exporter(exporter)
        try:
            return edits.pruned(self._exporters[exporter].exported(source, options))
        except UsageError:  # it is not installed
            return None

    def _write(self, places: list[Difference], way: Way, wider: bool, path: Path) -> bool:
        program = self.model.program
        editor, narrowest = self._editor(self.path, self.model, Trace(program, ())), float_types(program)[:1]
        for met in places:
            part = (wider and met.wider) or met.part
            if (right := way(met, part)) is None:
                return False
            if narrowest and narrowest[0] not in float_types(met.part):  # it was compared in float32
                right = dialect(right.dialect).retyped(right, "float32", narrowest[0])
            if (change := in_place_of(program, part, right)) is None:
                return False
            editor.replace(*change)
        save(editor, path)
        return True

    def _accept(self, finding: Finding, path: Path) -> bool:
        """Keep the written model if the fault is gone, also on inputs that no step before has used."""
        session, seed = self._session, self._session.settings.seed + self._tries
        try:
            model, failure = models.load(path, self.inputs, {}, seed, self.model.program.dialect), ""
        except DoesNotRun as error:
            model, failure = error.model, str(error)
        except UsageError:
            return False
        source = self.source if failure == self.source.failure else replace(self.source, failure=failure)
        check = ExportCheck(session, replace(model, exporter=self.model.exporter), source, reports=False)
        with contextlib.suppress(UsageError):
            check.compare()
            check.try_other_inputs(seed)
            for inputs in (
                other_inputs.disturbed(source.inputs, seed),
                other_inputs.scaled(source.inputs, -1.5),
            ):
                check.try_on([inputs], "other values")
            old = {node.name for node in self.model.program.nodes}
            stays = any(
                each.id == finding.id or not old.issuperset(each.nodes) for each in check.findings.values()
            )
            if not stays and check.gaps.keys() <= self._check.gaps.keys():
                self.path, self.model, self.source, self._check = path, model, source, check
                return True
        return False
