"""Runs a deployed graph node by node, and matches its tensors with those of its source by value.

A matched tensor takes the source's value. So both graphs go on from the same values, and rounding errors
do not add up.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ..._dialects import Precision, Tag, isolation, operator_of
from ..._dialects.precision import is_half
from ..._errors import InvalidProgram, NoReference
from ..._judge import Outcome, Verdict
from ..._program import Program, Tensor, dtypes
from ..._program.sequence import same_values
from .dataflow import Dataflow, StandIn, traced
from .parts import is_quantised, judged, results_of

_SAMPLED = 64
_NEAR = 1e-4  # the mean relative distance up to which the judge is asked, unless a half type allows more
_MOST_MISSES = 4  # verdicts against the values behind a value, after which it is matched only if it is equal
_MOST_TOGETHER = 64  # nodes that are run as one, since what passes between them is no tensor
_LIKE = 0.3  # the relative error up to which a quantised value is taken to stand for one of the source's


class SourceValues:
    """The reference's values of a source, searchable by value."""

    def __init__(self, program: Program, stand_in: StandIn | None) -> None:
        self.flow = Dataflow(program)
        self.values = traced(program, stand_in)
        isolation.release()  # the fork still has the memory that it made them in
        self._names: dict[tuple[int, ...], list[str]] = {}
        for name, tensor in self.values.items():
            if name not in self.flow.tangled:
                self._names.setdefault(tensor.shape, []).append(name)
        self._samples = {
            shape: np.stack([_sample(self.values[name]) for name in names])
            for shape, names in self._names.items()
        }

    def nearest(self, tensor: Tensor) -> list[tuple[float, str]]:
        """The values of this shape, nearest first, each with a sample's mean relative distance, 0 to 1."""
        if tensor.shape not in self._names:
            return []
        ours, theirs = _sample(tensor), self._samples[tensor.shape]
        distances = (abs(theirs - ours) / (abs(theirs) + abs(ours) + 1e-300)).sum(1) / max(ours.size, 1)
        return [(distances[at], self._names[tensor.shape][at]) for at in np.argsort(distances, kind="stable")]


def _sample(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == "string" or not tensor.size:
        return np.zeros(1)
    places = np.arange(min(_SAMPLED, tensor.size)) * 2_654_435_761 % tensor.size
    values = dtypes.widen(tensor.values.flat[places]).real.astype(np.float64)
    return np.nan_to_num(values, nan=1e299, posinf=1e300, neginf=-1e300)


def equal(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors hold the same numbers in the same order, whatever their shapes and dtypes."""
    ours, theirs = first.values.reshape(-1), second.values.reshape(-1)
    floats = dtypes.is_float(first.dtype) and dtypes.is_float(second.dtype)
    return np.array_equal(ours, theirs) or (floats and np.array_equal(ours, theirs, equal_nan=True))


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The error's norm over that of `expected`, where that is finite. 1 if there is no such figure."""
    if actual.shape != expected.shape:
        return 1.0
    ours, theirs = (dtypes.widen(each)[np.isfinite(expected)] * 1.0 for each in (actual, expected))
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs), nan=1.0))


class Alignment:
    """The values of a deployed graph, and which of the source's each is matched with."""

    def __init__(
        self,
        source: SourceValues,
        deployed: Program,
        half: str | None,
        precision: Precision,
        stand_in: StandIn | None,
    ) -> None:
        self.source, self.flow = source, Dataflow(deployed)
        self.half, self.precision, self.stand_in = half, precision, stand_in
        self.values: dict[str, Tensor] = {}
        self.pairs: dict[str, str] = {}  # the source's name for each matched value
        self.matched: dict[str, str] = {}  # the other way, for all of the source's values that are the same
        self.moved: dict[str, float] = {}  # the relative error that quantisation had given a matched value
        self.random: dict[int, None] = {}  # nodes that draw random numbers, and were passed through instead
        self.settled: set[str] = set()  # the values at which a part ends: matched ones and literals
        self._has_quantisers = is_quantised(deployed, source.flow.program)
        self._misses: dict[str, int] = {}
        for name, tensor in deployed.inputs.items():
            self.values[name] = tensor
            self._match_equal(name, source.nearest(tensor))
        for _ in self.run(range(len(deployed.nodes))):
            pass

    def fork(self) -> Alignment:
        """A copy to try a match on."""
        other = copy.copy(self)
        for key in ("values", "pairs", "matched", "moved", "random", "settled", "_misses"):
            setattr(other, key, getattr(self, key).copy())
        return other

    def run(self, indices: Iterable[int]) -> Iterator[str]:
        """Compute these nodes, and give each value that is matched on the way."""
        flow = self.flow
        for index in indices:
            node = flow.program.nodes[index]
            names = flow.results([index])
            for name in names:
                self.values.pop(name, None)
            if names and self._compute(index, names):
                misses = max((self._misses.get(name, 0) for name in node.reads), default=0)
                for name in names:
                    self._misses[name] = misses
                    if not node.reads:
                        self.settled.add(name)
                    if self._match(name):
                        yield name

    def after(self, name: str) -> Iterator[int]:
        """The nodes to run again once this value has changed. Which they are depends on what is matched."""
        changed, flow = {name}, self.flow
        for index in range(flow.writer.get(name, len(flow.program.nodes)) + 1, len(flow.program.nodes)):
            node = flow.program.nodes[index]
            if not changed.isdisjoint(node.reads):
                changed.update(each for each in node.outputs if each not in self.pairs)
                changed.update(each for each, group in flow.tangled.items() if index in group)
                if not all(each in self.pairs for each in filter(None, node.outputs)):
                    yield index

    def pin(self, name: str, its: str) -> None:
        """Match a value with one of the source's, and give it that value."""
        theirs, ours = self.source.values[its], self.values.get(name)
        if theirs.dtype.startswith("complex") and not (ours and ours.dtype.startswith("complex")):
            pairs = np.stack([theirs.values.real, theirs.values.imag], -1)  # as ONNX holds them
            theirs = Tensor.of(pairs, constant=theirs.constant, private=theirs.private)
        dtype = (
            ours.dtype
            if ours and dtypes.is_float(ours.dtype) == dtypes.is_float(theirs.dtype)
            else theirs.dtype
        )
        if not (ours and ours.shape == theirs.shape and equal(ours, theirs)):
            ours = Tensor.of(
                dtypes.convert(theirs.values, dtype), constant=theirs.constant, private=theirs.private
            )
            self.values[name] = ours
        self.pairs[name] = its
        self.settled.add(name)
        self._misses.pop(name, None)
        for same in (its, *self._equals(theirs, self.source.nearest(theirs))):
            self.matched.setdefault(same, name)

    def unpin(self, name: str) -> None:
        """Take back a match."""
        del self.pairs[name]
        self.settled.discard(name)
        heir = next((other for other, theirs in self.pairs.items() if self.matched.get(theirs) == name), None)
        for its in [its for its, ours in self.matched.items() if ours == name]:
            del self.matched[its]
            self.matched.update({its: heir} if heir else {})

    def part(self, name: str, through: Iterable[str] = ()) -> Program:
        """The nodes that compute a value from matched ones, other than those to go `through`."""
        return self.flow.part([name], self.settled - set(through) if through else self.settled, self.values)

    def source_part(self, its: str, matched: Mapping[str, str] | None = None) -> Program:
        """The nodes of the source that compute a value from matched ones."""
        return self.source.flow.part([its], self.matched if matched is None else matched, self.source.values)

    def accepts(self, outcome: Outcome) -> bool:
        """Whether only rounding lies between two values. In a half type, each node of a formula rounds."""
        return outcome.verdict is Verdict.OK or (bool(self.half) and outcome.verdict is Verdict.IMPRECISE)

    def _compute(self, index: int, names: list[str]) -> bool:
        node = self.flow.program.nodes[index]
        lacking = [name for name in node.reads if name not in self.values and name not in self.flow.tangled]
        if any(name in self._misses for name in lacking):  # a tensor that failed, and no sequence
            self._misses.update(dict.fromkeys(names, 0))
            return False
        part = self.flow.part(names, self.values, self.values)
        tags, operands = operator_of(node).tags, part.inputs.values()
        try:
            results = results_of(part, None if Tag.RANDOM_IN_TRAINING in tags else self.stand_in)
        except InvalidProgram:
            self._misses.update(dict.fromkeys(names, 0))
            return False
        except NoReference:
            if Tag.RANDOM_IN_TRAINING not in tags or node.reads[0] not in self.values:
                if len(part.nodes) > _MOST_TOGETHER:
                    self._misses.update(dict.fromkeys(names, 0))
                return False
            self.random[index] = None
            first = self.values[node.reads[0]].values
            results = {name: np.ones(first.shape, bool) for name in names} | {names[0]: first}
        of_shape = Tag.READS_SHAPE in tags
        constant = of_shape or all(each.constant for each in operands)
        private = not of_shape and any(each.private for each in operands)
        for name, values in results.items():
            self.values[name] = Tensor.of(values, constant=constant, private=private)
        return True

    def _equals(self, tensor: Tensor, nearest: list[tuple[float, str]]) -> list[str]:
        return [its for distance, its in nearest if not distance and equal(tensor, self.source.values[its])]

    def _match_equal(self, name: str, nearest: list[tuple[float, str]]) -> bool:
        same = self._equals(self.values[name], nearest)
        if same:
            self.pairs[name] = min(same, key=lambda its: (its != name, its in self.matched))
            self.settled.add(name)
            self._misses.pop(name, None)
            ours, theirs = self.values[name], self.source.values[self.pairs[name]]
            if name in self.flow.writer and same_values(ours, theirs):  # one copy serves both
                self.values[name] = replace(ours, data=theirs.values)
        for its in same:
            self.matched.setdefault(its, name)
        return bool(same)

    def _match(self, name: str) -> bool:
        tensor = self.values[name]
        nearest = self.source.nearest(tensor)
        if self._match_equal(name, nearest):
            return True
        if not nearest or not dtypes.is_float(tensor.dtype) or name in self.settled:
            return False
        distance, its = next((each for each in nearest if each[1] not in self.matched), (1.0, ""))
        coarse = self.half or (tensor.dtype if is_half(tensor.dtype) else None)
        near = 16 * dtypes.float_format(coarse).roundoff if coarse else _NEAR
        if distance <= near and self._misses[name] < _MOST_MISSES:
            if self.accepts(judged(tensor.values, self.source_part(its), self.precision)):
                self.pin(name, its)
                return True
            self._misses[name] += 1
        return self._match_quantised(name, nearest)

    def _match_quantised(self, name: str, nearest: list[tuple[float, str]]) -> bool:
        """Behind a quantiser nothing is equal, so the value of the same name or the most alike is taken."""
        source = self.source
        if not self._has_quantisers or not is_quantised(self.part(name), source.flow.program):
            return False
        names = [its for _, its in nearest if dtypes.is_float(source.values[its].dtype)]
        named = name in names
        errors = {
            its: relative_error(self.values[name].values, source.values[its].values)
            for its in ([name] if named else names[:4])
        }
        if not errors or not (named or min(errors.values()) < _LIKE):
            return False
        self.moved[name] = min(errors.values())
        self.pin(name, min(errors, key=errors.__getitem__))
        return True
