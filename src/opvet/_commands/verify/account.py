"""What of a model was not judged, and whether the run may pass all the same."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from ..._diagnose.locate import Locator
from ..._dialects import Model, Tag, Trait, dialect, operator_of
from ..._judge import Verdict
from ..._models import Recorded
from ..._program import GRADIENT
from ..._report.overview import capped
from ..._report.text import abridged, counted, first_few, without_details
from .whole import Whole, is_named

_NAMED = 3


class Excuse(str, enum.Enum):
    """Why a gap does not keep the run from exiting 0."""

    NONE = ""
    RANDOM = "random"
    ALLOWED = "allowed"

    def __str__(self) -> str:
        return self.value


_EXCUSES = {Excuse.NONE: "", Excuse.RANDOM: ", exempt as random", Excuse.ALLOWED: ", as you allowed"}


@dataclass(frozen=True)
class Gap:
    """A part of the model that was not judged: one of `model.unchecked` in `report.json`."""

    kind: str  # "model", "output" or "node"
    name: str
    op: str  # the node's, or that of the node that gives the output
    reason: str
    excuse: Excuse = Excuse.NONE


def judged_nodes(search: Locator, whole: Whole) -> set[int]:
    """The nodes that were judged alone or in a larger graph. A backward pass is judged with the whole."""
    backward = {index for index, node in enumerate(search.parts.nodes) if node.op == GRADIENT}
    return search.judged | whole.passed | (backward if whole.outcome.verdict.judged else set())


class Account:
    """Lists the gaps in a finished check. `other_outputs` are the model's outputs that are no tensors."""

    def __init__(
        self,
        model: Model,
        search: Locator,
        whole: Whole,
        other_outputs: Sequence[str],
        allowed: Collection[str],
    ) -> None:
        self._model, self._search, self._whole, self._others = model, search, whole, other_outputs
        self._program, self._parts, self._dialect = (
            model.program,
            search.parts,
            dialect(model.program.dialect),
        )
        self.needed = self._parts.behind([*model.program.outputs, *other_outputs])
        self.judged = judged_nodes(search, whole)
        self.gaps = [
            replace(gap, excuse=Excuse.ALLOWED)
            if not gap.excuse and gap.op and is_named(gap.op, allowed)
            else gap
            for gap in (
                *self._of_the_model(),
                *self._of_empty_tensors(),
                *self._of_nodes(),
                *self._of_outputs(),
            )
        ]

    @property
    def shortfall(self) -> str:
        """Why the run cannot exit 0, if it cannot."""
        left = [gap for gap in self.gaps if not gap.excuse]
        if model := next((gap for gap in left if gap.kind == "model"), None):
            return abridged(model.reason)
        nodes = [gap for gap in left if gap.kind == "node"]
        outputs = [gap for gap in left if gap.kind == "output"]
        if nodes:
            return f"{_nodes(nodes)} could not be checked"
        if not outputs:
            return ""
        names = first_few([gap.name for gap in outputs], _NAMED)
        return (
            f"{counted(len(outputs), 'output')} ({names}) could not be checked: {abridged(outputs[0].reason)}"
        )

    @property
    def exemptions(self) -> str:
        """What a run that passes has left out."""
        outputs = [gap for gap in self.gaps if gap.excuse and gap.kind == "output"]
        ops = dict.fromkeys(gap.op for gap in self.gaps if gap.excuse)
        among = f", and with that {counted(len(outputs), 'output')}" if outputs else ""
        return f"{first_few(list(ops), _NAMED)} went unchecked{among}" if ops else ""

    def lines(self) -> list[str]:
        """A line for the nodes or outputs that have the same reason."""
        alike: dict[tuple[str, Excuse, str], list[Gap]] = {}
        for gap in sorted(self.gaps, key=lambda gap: bool(gap.excuse)):
            alike.setdefault((gap.kind, gap.excuse, without_details(gap.reason)), []).append(gap)
        lines = []
        for (kind, excuse, _), gaps in alike.items():
            outputs = f"output {first_few([gap.name for gap in gaps], _NAMED)}"
            subject = {"model": "the model as a whole", "node": _nodes(gaps), "output": outputs}[kind]
            lines.append(f"{subject}{_EXCUSES[excuse]}: {abridged(gaps[0].reason)}")
        return capped(lines, "model.unchecked")

    def _of_the_model(self) -> Iterator[Gap]:
        whole = self._whole
        if whole.refusal:
            yield Gap("model", "", "", f"the backend did not run the model ({whole.refusal})")
        elif not self._program.outputs and not whole.as_given.verdict.judged:
            yield Gap("model", "", "", "the model gives no tensor to compare")

    def _of_empty_tensors(self) -> Iterator[Gap]:
        """Tensors without elements pass on any backend."""
        program, empty = self._program, self._search.empty
        given = [tensor for tensor in program.inputs.values() if not tensor.constant]
        hollow = [name for name in program.outputs if name in empty]
        if given and not any(tensor.size for tensor in given):
            yield Gap("model", "", "", "its inputs have no elements, so no values were compared")
        elif hollow and len(hollow) == len(program.outputs):
            yield Gap("model", "", "", "its outputs have no elements on these inputs")
        starved = not all(tensor.size for tensor in given)
        for name in (name for name in hollow if starved and name in self._whole.compared):
            yield self._output(name, "it has no elements on these inputs")
        # Elsewhere an empty result is the model's own doing, as for an expert that gets no token.
        for index in sorted(self.needed if starved else self._parts.behind(hollow) if hollow else ()):
            node = self._parts.nodes[index]
            results = set(filter(None, node.outputs))
            if results and results <= empty and Trait.EXACT not in self._dialect.traits(node):
                self.judged.discard(index)
                self._search.reasons[index] = "its results have no elements on these inputs"

    def _of_nodes(self) -> Iterator[Gap]:
        for index in sorted(self.needed - self.judged):
            node = self._parts.nodes[index]
            reason = self._search.reasons.get(index) or "no graph that holds it could be checked"
            yield Gap("node", node.name, self._dialect.qualified_name(node), reason, self._excuse(index))
        for call in self._model.left_out if isinstance(self._model, Recorded) else ():
            yield from [
                Gap("node", "", call.op, call.reason, Excuse.RANDOM if call.random else Excuse.NONE)
            ] * call.count

    def _of_outputs(self) -> Iterator[Gap]:
        whole = self._whole
        for name in self._others:
            yield self._output(name, "it is no tensor")
        for name in () if whole.refusal else self._program.outputs:
            if name in whole.compared:
                continue
            index = self._parts.trace.writer.get(name)
            if index in whole.left_out:
                yield self._output(name, "it is the result of a node that was taken as given")
            else:
                yield self._output(name, whole.outcome.reason)

    def _output(self, name: str, reason: str) -> Gap:
        if (index := self._parts.trace.writer.get(name)) is None:
            return Gap("output", name, "", reason)
        op = self._dialect.qualified_name(self._parts.nodes[index])
        return Gap("output", name, op, reason, self._excuse(index))

    def _excuse(self, index: int) -> Excuse:
        node, search = self._parts.nodes[index], self._search
        tags = operator_of(node).tags
        random = Tag.RANDOM in tags or (Tag.RANDOM_IN_TRAINING in tags and index in search.without_reference)
        return Excuse.RANDOM if random and search.alone.get(index) is Verdict.UNDECIDED else Excuse.NONE


def _nodes(gaps: Sequence[Gap]) -> str:
    ops = Counter(gap.op for gap in gaps).most_common()
    kinds = [op if len(ops) == 1 else f"{count:,} {op}" for op, count in ops]
    return f"{counted(len(gaps), 'node')} ({first_few(kinds, _NAMED)})"
