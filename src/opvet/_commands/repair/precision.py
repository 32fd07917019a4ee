"""The repair of a model whose own types ruin it: the fewest nodes go back to float32."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ... import _models as models
from ..._diagnose import precision
from ..._diagnose.precision import Assessment
from ..._diagnose.precision.floats import NOTICEABLE
from ..._diagnose.precision.study import Outputs, Study
from ..._dialects import Model, dialect
from ..._dialects.loading import Arrays
from ..._errors import InvalidProgram, NoReference, UsageError
from ..._judge.loss import Loss
from ..._models.source import arrays_given
from ..._models.sources import external_data
from ..._remedy.precision import floats_to_keep, other_inputs, quantisers_to_drop
from ..._report import precision as words
from ..._report.text import counted, first_few
from ..verify.precision import PrecisionStage, request_of, source_run
from .files import Editor, save

_TRIES = 4
_PATIENCE = 3  # times that of `verify`: a node that is kept for lack of time costs on every call
_MARGIN = 0.8  # of the loss that is allowed: a backend rounds otherwise than the reference does


@dataclass
class KeptWide:
    """What was done, as `repair.precision` of `report.json` has it."""

    quantised: bool
    before: Loss
    after: Loss
    nodes: list[str] = field(default_factory=list)  # whose results or constants are now float32
    widened_outputs: list[str] = field(default_factory=list)
    bytes_before: int = 0
    bytes_after: int = 0
    unseen: Loss | None = None  # on inputs that the search did not use
    holds_on_unseen: bool = True

    def following(self, earlier: KeptWide | None) -> KeptWide:
        """This repair and one for another call, as one."""
        if earlier is None:
            return self
        nodes, outputs = earlier.nodes + self.nodes, earlier.widened_outputs + self.widened_outputs
        return replace(self, nodes=nodes, widened_outputs=outputs, bytes_before=earlier.bytes_before)

    def lines(self) -> list[str]:
        """Its part of the summary."""
        after, before = (words.figure(loss, self.quantised) for loss in (self.after, self.before))
        sizes = " before, ".join(map(_bytes, (self.bytes_before, self.bytes_after)))
        unseen = "No other inputs could be made from these, so it was checked on them alone."
        if self.unseen:
            unseen = (
                "On inputs that the search did not use (yours, with floats moved and tokens shuffled), "
                f"output {self.unseen.output} {words.figure(self.unseen, self.quantised)}"
                f"{'' if self.holds_on_unseen else ', which misses the aim: check it on more real inputs'}."
            )
        return [
            f"Kept in float32, or with their constants restored: "
            f"{counted(len(self.nodes), 'node')} ({first_few(self.nodes, 3)}).",
            *(f"Output {name} is float32 now, since its values need that." for name in self.widened_outputs),
            f"As the given model declares it, output {self.before.output} {before}. "
            f"Now output {self.after.output} {after}.",
            unseen,
            f"Size: {sizes} after ({self.bytes_after / self.bytes_before - 1:+.0%}).",
        ]


class PrecisionRepair:
    """Searches in the reference, and confirms on the backend: first on the given inputs, then on others."""

    def __init__(self, stage: PrecisionStage, original: Path, editor: Callable[[], Editor]) -> None:
        """It repairs the stage's latest assessment. `editor` opens the `original` file."""
        assert stage.latest and stage.call
        self._stage, self._first, self._original, self._editor = stage, stage.latest, original, editor
        self._session, self._inputs = stage.session, arrays_given(stage.call)

    def write(self, path: Path) -> KeptWide | None:
        """Save the repaired model. None if no node's type can be changed for the better."""
        first, original = self._first, self._original
        roundings, kept = first.study.roundings, set[str]()
        assessment, margin, result = first, _MARGIN, None
        for attempt in range(_TRIES):
            self._session.progress("searching for nodes to keep in float32", attempt, _TRIES)
            more = self._choose(assessment, kept, margin)
            # No cast can keep a value wide that the backend narrows by a setting of its own.
            more = [n for n in more if roundings.floats.get(n) in (None, roundings.types.get(n))]
            if not more:
                break
            kept.update(more)
            editor = self._editor()
            if not (nodes := editor.keep_exact(roundings, kept)):
                break
            save(editor, path)
            after, holds = self._measure(first, path, self._inputs)
            outputs = [name for name in first.study.names if name in kept and name in roundings.floats]
            losses = first.losses if first.faults else first.study.losses(first.declared)
            before = words.worst(losses, first.quantised)
            result = KeptWide(first.quantised, before, after, nodes, outputs, _size(original), _size(path))
            if not holds:
                assessment, margin = first, margin / 2
            elif unseen := self._on_other_inputs(attempt):
                assessment, inputs = unseen
                result.unseen, result.holds_on_unseen = self._measure(assessment, path, inputs)
                if result.holds_on_unseen:
                    break
            else:
                break
        return result

    def _choose(self, assessment: Assessment, kept: set[str], margin: float) -> list[str]:
        """More values to keep exact, besides those that are `kept` already."""
        study, stage = assessment.study, self._stage
        study.kept = frozenset(kept)
        until = time.monotonic() + stage.seconds(_PATIENCE)
        if kept and study.floats:
            assessment.avoided = []
            assessment.faults, assessment.ordinary = precision.float_faults(study, until)
        if more := study.floats and floats_to_keep(assessment, until):
            return more
        if not study.quantisers:
            return []
        best = study.cosine(study.exact, of_source=True)
        aim = min(best, stage.aim + max(best - stage.aim, 0) * (1 - margin))
        return quantisers_to_drop(assessment, aim, until) if study.cosine(_rounded(study), True) < aim else []

    def _measure(self, assessment: Assessment, path: Path, inputs: Outputs) -> tuple[Loss, bool]:
        """The written model's loss on the backend, and whether that is small enough."""
        study, model = assessment.study, self._load(path, inputs)
        reply = self._session.checker.ask(model.program, request_of(model))
        if not reply.ran:
            return Loss(study.names[0], 0, 1, 1), False
        outputs = {
            **_rounded(study),
            **dict(zip(study.roundings.trace.program.outputs, reply.results, strict=False)),
        }
        loss = words.worst(study.losses(outputs, assessment.quantised), assessment.quantised)
        if assessment.quantised:
            return loss, not loss.lost and loss.cosine >= self._stage.aim
        return loss, loss.worst <= max(NOTICEABLE, 4 * self._first.ordinary)

    def _on_other_inputs(self, seed: int) -> tuple[Assessment, Outputs] | None:
        first, stage = self._first.study, self._stage
        if (inputs := other_inputs(self._inputs, self._session.settings.seed + seed)) is None:
            return None
        try:
            program = self._load(self._original, inputs).program
            study = first.on(dialect(program.dialect).trace(program))
            source = stage.made_from and source_run(stage.made_from.on(inputs), program)
        except (UsageError, InvalidProgram, NoReference):
            return None
        study.source = {name: source.outputs[name] for name in first.source} if source else {}
        return Assessment(study, self._first.quantised), inputs

    def _load(self, path: Path, inputs: Mapping[str, np.ndarray]) -> Model:
        program = self._first.study.roundings.program
        return models.load(path, Arrays(inputs), {}, self._session.settings.seed, program.dialect)


def _rounded(study: Study) -> Outputs:
    return study.run([*study.floats, *study.quantisers])


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in {path, *external_data(path)})


def _bytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size:,} bytes"
