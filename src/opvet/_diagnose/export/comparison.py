"""The places where a deployed graph and its source differ, each with its cause."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..._dialects import Precision, Tag, Trait, dialect, operator_of, try_evaluate
from ..._errors import InvalidProgram, NoReference
from ..._judge import Doubt, Outcome, Verdict, undecided
from ..._program import Node, Program, dtypes
from . import parts
from .alignment import Alignment, SourceValues, equal, relative_error
from .cuts import Cut, behind_chance_matches, first_cut
from .dataflow import StandIn

_FAR = 0.5  # a relative error past that of the least cosine that quantisation may leave
_GROSS = 0.25  # a relative error that the quantisation of a part's inputs does not explain, if they are good


class Cause(enum.Enum):
    """Why a part differs from its source."""

    MEANING = enum.auto()  # it computes something else
    PRECISION = enum.auto()  # only by its dtypes, its quantisers, or constants that were rounded or clamped
    RANDOM = enum.auto()  # both draw random numbers
    UNKNOWN = enum.auto()  # they could not be compared


@dataclass(frozen=True, eq=False)
class Difference:
    """A part of the deployed graph, and the part of the source that it stands for.

    Both have one output. That and the inputs that they share have the deployed graph's names.
    """

    cause: Cause
    part: Program
    source: Program
    outcome: Outcome  # of `part`, judged by `source`
    origins: tuple[Node, ...]  # the nodes of the source whose results the deployed graph lacks
    output: str  # the model's output behind which it was found
    # `part` and the nodes behind it that changed nothing on these inputs, but may belong to the same call.
    wider: Program | None = None


class Comparison:
    """A deployed graph and its source, each a Program on the same inputs, in either dialect.

    `frozen` are the source's constants that stand for calls which could not be recorded.
    """

    def __init__(
        self,
        source: Program,
        deployed: Program,
        stand_in: StandIn | None = None,
        frozen: Collection[str] = (),
    ) -> None:
        narrowest = next(iter(parts.float_types(deployed)), "float64")
        half = narrowest if dtypes.numpy_dtype(narrowest).itemsize == 2 else None
        precision = Precision() if narrowest in parts.float_types(source) else parts.narrowed_to(narrowest)
        if half and precision.everywhere:  # what the half type does to the values is not asked here
            deployed = dialect(deployed.dialect).retyped(deployed, half, "float32")
        self._frozen = frozen
        self._aligned = Alignment(SourceValues(source, stand_in), deployed, half, precision, stand_in)
        self.outputs = self._paired_outputs()  # the source's name for each output that has a counterpart

    @property
    def pairs(self) -> dict[str, str]:
        """The source's name for each tensor of the deployed graph that has a counterpart, constants too."""
        return self._aligned.pairs | self.outputs

    def differences(self) -> Iterator[Difference]:
        """Each place that makes an output differ, first to last. It goes on from the source's value there."""
        fixed, values = set[str](), self._aligned.source.values
        for end in self.outputs.items():
            cut = None
            while cut != end and self._differs(end):
                cut = first_cut(self._aligned, end) if end[1] in values else end
                difference = self._difference(cut, end[0])
                if difference and difference.cause is Cause.MEANING:
                    self._aligned, earlier = behind_chance_matches(self._aligned, cut, fixed)
                    cut, difference = (
                        earlier,
                        difference if earlier == cut else self._difference(earlier, end[0]),
                    )
                fixed.add(cut[0])
                wider = self._go_on(cut) if cut[1] in values else None
                if difference:
                    yield replace(difference, wider=wider)
        yield from self._random_nodes()

    def far_off(self, actual: Mapping[str, np.ndarray], met: Sequence[Difference]) -> list[str]:
        """Those of a backend's outputs that have little left of the source's, if anything was passed over."""
        if not (met or self._aligned.moved):
            return []
        values = self._aligned.source.values
        pairs = ((name, values.get(its)) for name, its in self.outputs.items() if name in actual)
        floats = (
            (name, x) for name, x in pairs if x and dtypes.is_float(x.dtype) and x.shape == actual[name].shape
        )
        return [
            name
            for name, x in floats
            if np.nan_to_num(x.values, posinf=0, neginf=0).any()
            and relative_error(actual[name], x.values) > _FAR
        ]

    def largest_loss(self, met: Sequence[Difference], output: str) -> Difference | None:
        """Of the differences that were `met` or were passed over as quantisation, the largest."""
        aligned = self._aligned
        passed = (
            self._difference((name, aligned.pairs[name]), output)
            for name, x in aligned.moved.items()
            if x > _FAR
        )
        errors = {
            each: relative_error(each.outcome.mismatch.actual, each.outcome.mismatch.expected)
            for each in (*met, *passed)
            if each and each.outcome.mismatch and each.outcome.verdict is Verdict.WRONG
        }
        return max(errors, key=errors.__getitem__, default=None)

    def _go_on(self, cut: Cut) -> Program | None:
        """Run on from the source's value. Gives `Difference.wider`."""
        aligned, settled = self._aligned, set(self._aligned.settled)
        if cut[0] in aligned.flow.tangled:
            return None
        aligned.pin(*cut)
        theirs = aligned.source.values[cut[1]]
        same = [name for name in aligned.run(aligned.after(cut[0])) if equal(aligned.values[name], theirs)]
        same = [name for name in same if aligned.values[name].shape == theirs.shape]
        return aligned.flow.part(same[-1:], settled, aligned.values) if same else None

    def _paired_outputs(self) -> dict[str, str]:
        """By name, else by position. If their numbers differ, by value and else by shape."""
        aligned, values = self._aligned, self._aligned.source.values
        ours, theirs = aligned.flow.program.outputs, aligned.source.flow.program.outputs
        same_dialect = aligned.flow.program.dialect == aligned.source.flow.program.dialect
        if same_dialect and set(ours) <= set(theirs) and not aligned.source.flow.tangled:
            return {name: name for name in ours}
        if len(ours) == len(theirs):
            return dict(zip(ours, theirs, strict=True))
        paired: dict[str, str] = {}
        for by_value in (True, False):
            for name in (name for name in ours if name not in paired and name in aligned.values):
                tensor = values.get(aligned.pairs.get(name, ""), aligned.values[name])
                alike = [its for its in theirs if its in values and values[its].shape == tensor.shape]
                alike.sort(key=lambda its: its in paired.values())
                fits = (
                    its
                    for its in alike
                    if (equal(values[its], tensor) if by_value else its not in paired.values())
                )
                if its := next(fits, None):
                    paired[name] = its
        return paired

    def _differs(self, end: Cut) -> bool:
        aligned = self._aligned
        ours, theirs = aligned.values.get(end[0]), aligned.source.values.get(end[1])
        if not (ours and theirs) or end[0] in aligned.flow.tangled:
            return not aligned.accepts(self._judged(aligned.part(end[0]), aligned.source_part(end[1])))
        kinds = [(dtypes.is_float(each.dtype), dtypes.is_integer(each.dtype)) for each in (ours, theirs)]
        held = aligned.source.values.get(aligned.pairs.get(end[0], ""), ours)
        if ours.shape == theirs.shape and kinds[0] == kinds[1] and equal(held, theirs):
            return False
        return not aligned.accepts(parts.judged(ours.values, aligned.source_part(end[1]), aligned.precision))

    def _judged(self, part: Program, source: Program, precision: Precision | None = None) -> Outcome:
        return parts.compare_parts(part, source, self._aligned.stand_in, precision or self._aligned.precision)

    def _difference(self, cut: Cut, output: str) -> Difference | None:
        aligned = self._aligned
        part, least = aligned.part(cut[0]), aligned.source_part(cut[1])
        source = self._beside(part, cut[1])
        outcome = self._judged(part, source)
        if aligned.accepts(outcome) or outcome.doubt in (Doubt.OPEN, Doubt.REFERENCE):
            return None
        if outcome.verdict is Verdict.IMPRECISE and try_evaluate(part) is None:  # the backend's own rounding
            return None
        if not set(self._frozen).isdisjoint(least.inputs) or _draws(least):
            nodes = aligned.flow.behind(cut[:1], ())
            random = _draws(part) or not aligned.random.keys().isdisjoint(nodes)
            reason = "the source draws random numbers (is it in training mode?), or calls a custom operator"
            cause, outcome = Cause.RANDOM if random else Cause.UNKNOWN, undecided(Doubt.NO_REFERENCE, reason)
        elif outcome.doubt is Doubt.NO_REFERENCE:
            cause = Cause.UNKNOWN
        elif self._is_rounding(cut, part, source, outcome):
            cause = Cause.PRECISION
        else:
            cause = Cause.MEANING if outcome.verdict.faulty else Cause.UNKNOWN
        return Difference(cause, part, source, outcome, least.nodes or source.nodes, output)

    def _beside(self, part: Program, its: str) -> Program:
        """The source's part for `part`, from values that are there before it, and under its names."""
        aligned, (name,) = self._aligned, part.outputs
        last = aligned.flow.writer.get(name, 0)
        before = {
            theirs: ours
            for theirs, ours in aligned.matched.items()
            if aligned.flow.writer.get(ours, -1) < last
        }
        source = aligned.source_part(its, before)
        if its in source.inputs:
            copy = dialect(source.dialect).copy_node(its, its := f"{its} at the end")
            source = replace(source, nodes=(*source.nodes, copy), outputs=(its,))
        fed = {aligned.matched[aligned.pairs[each]]: each for each in part.inputs if each in aligned.pairs}
        names = {its: name}
        for theirs, tensor in source.inputs.items():
            ours = fed.get(before.get(theirs, ""), before.get(theirs))
            # Plain constants are often equal by chance.
            telling = (
                dtypes.is_float(tensor.dtype)
                and tensor.size
                and (tensor.values != tensor.values.flat[0]).any()
            )
            computed = (
                theirs in aligned.source.flow.writer and ours in aligned.flow.writer and ours in part.inputs
            )
            if (
                ours
                and (not tensor.constant or telling or computed)
                and aligned.values[ours].dtype == tensor.dtype
            ):
                names[theirs] = ours
        return source.renamed(lambda each: names.get(each, f"source/{each}"))

    def _is_rounding(self, cut: Cut, part: Program, source: Program, outcome: Outcome) -> bool:
        aligned = self._aligned
        if outcome.verdict.faulty and not outcome.mismatch and not aligned.moved.keys() & part.inputs.keys():
            return False  # a wrong shape, or none
        if parts.is_quantised(part, source) or (aligned.half and not outcome.verdict.faulty):
            return True
        if aligned.half == "float16" and outcome.mismatch and parts.is_like_clamping(outcome.mismatch):
            return True
        # An input may have been matched with a value that it is only near to, so go back before those.
        inputs = [name for name in part.inputs if name in aligned.pairs and name in aligned.flow.writer]
        longer = aligned.part(cut[0], through=inputs)
        if moved := [aligned.moved[name] for name in inputs if name in aligned.moved]:
            if _computations(source) > _computations(
                part
            ):  # a quantised input was taken for an earlier value
                return True
            try:
                (actual,) = parts.results_of(longer, aligned.stand_in).values()
            except (InvalidProgram, NoReference):
                return False
            return relative_error(actual, aligned.source.values[cut[1]].values) < max(_GROSS, 10 * max(moved))
        earlier = {its: name for its, name in aligned.matched.items() if name not in inputs}
        for ours, theirs in ((part, source), (longer, aligned.source_part(cut[1], earlier)))[
            : 1 + bool(aligned.half)
        ]:
            for exact, precision in parts.without_rounding(ours, theirs, aligned.half):
                verdict = self._judged(exact, theirs, precision).verdict
                if verdict is Verdict.OK or (
                    verdict is Verdict.IMPRECISE and "float32" in precision.everywhere
                ):
                    return True
        return False

    def _random_nodes(self) -> Iterator[Difference]:
        """A dropout that still draws, where the source's does not."""
        aligned, source = self._aligned, self._aligned.source
        needed = set(aligned.flow.behind(self.outputs, ()))
        for index in () if self._frozen else sorted(needed & aligned.random.keys()):
            name = aligned.flow.program.nodes[index].outputs[0]
            part = aligned.flow.part([name], aligned.values, aligned.values)
            its = dialect(part.dialect)
            data = part.nodes[-1].reads[0]
            copy = replace(part, inputs={data: part.inputs[data]}, nodes=(its.copy_node(data, name),))
            outcome = self._judged(part, copy)
            if outcome.verdict is not Verdict.WRONG:  # this draw dropped nothing, or nobody runs it
                outcome = Outcome(Verdict.WRONG, "its result is random, and that of the source is not")
            tensor = aligned.values[name]
            alike = (
                node for node in source.flow.program.nodes if part.nodes[-1].op.lower() in node.op.lower()
            )
            same = [node for node in alike if equal(source.values.get(node.reads[0], tensor), tensor)]
            yield Difference(Cause.MEANING, part, copy, outcome, tuple(same[:1]), next(iter(self.outputs)))


def _computations(program: Program) -> int:
    return sum(Trait.EXACT not in dialect(program.dialect).traits(node) for node in program.nodes)


def _draws(program: Program) -> bool:
    return any(operator_of(node).tags & Tag.RANDOM for node in program.nodes)
