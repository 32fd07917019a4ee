"""The failing cases against which a pattern tests its guess of what the kernel does."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..._backends.check import Checker, OutOfTime
from ..._errors import InvalidProgram
from ..._judge import Outcome
from ..._program import Program, dtypes, edits, roles
from . import variants

_SEARCH_SECONDS = 10.0  # after which no more samples are sought than a guess needs at the least
_MOST_DRAWS = 12
_ENOUGH_DISTINCT = 3
_ENOUGH_ALIKE = 8

Prediction = np.ndarray | None
"""What a guess says that the backend gives. Masked elements, or None for all, are not foretold."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One failing case, with the expected and the actual values of its wrong result."""

    program: Program
    outcome: Outcome
    name: str
    dtype: str
    expected: np.ndarray
    actual: np.ndarray
    allowance: np.ndarray
    bad: np.ndarray
    varied: bool = False  # it holds values that we drew

    @staticmethod
    def of(program: Program, outcome: Outcome) -> Sample:
        off = outcome.mismatch
        assert off is not None
        arrays = map(np.asarray, (off.expected, off.actual, off.allowance, off.bad))
        return Sample(program, outcome, off.name, off.dtype, *arrays)  # type: ignore[arg-type]

    @property
    def place(self) -> int:
        """Which of the Program's results this is."""
        return list(self.outcome.actual).index(self.name)

    def as_if(self, program: Program) -> Prediction:
        """The reference's value of this result for a changed Program. Elements that it lacks are masked."""
        results = list((variants.reference(program) or {}).values())
        if self.place >= len(results) or results[self.place].ndim != self.actual.ndim:
            return None
        result = results[self.place]
        if result.shape == self.actual.shape:
            return result
        corner = tuple(slice(min(pair)) for pair in zip(result.shape, self.actual.shape, strict=True))
        partial = np.ma.masked_array(np.zeros(self.actual.shape, result.dtype), True)
        partial[corner] = result[corner]
        return partial

    def matches(self, predicted: np.ndarray) -> np.ndarray:
        """Mask where the backend gave the predicted value. It must be far nearer than the right value is."""
        actual = self.actual
        same = (actual == predicted) | ((actual != actual) & (predicted != predicted))
        if not dtypes.is_float(self.dtype):
            return np.asarray(same | np.isinf(self.allowance))
        predicted = dtypes.widen(np.asarray(predicted)) * 1.0
        rounded = dtypes.widen(dtypes.convert(predicted, self.dtype))
        roundoff = dtypes.float_format(self.dtype).roundoff
        slack = self.allowance + min(1024 * roundoff, 2**-6) * (abs(predicted) + typical(predicted))
        slack = np.where(self.bad, np.fmin(slack, abs(actual - self.expected) / 8), slack)
        near = np.isfinite(predicted) & (abs(actual - predicted) <= slack)
        return np.asarray(same | near | (actual == rounded) | np.isinf(self.allowance))


def typical(values: np.ndarray) -> float:
    """The median size of the values that are finite and not 0."""
    sizes = abs(values[np.isfinite(values) & (values != 0)])
    return float(np.median(sizes)) if sizes.size else 0.0


def edited(edit: Callable[[Program], Program]) -> Callable[[Sample], Prediction]:
    """The guess that the backend computes the Program with this edit applied."""
    return lambda sample: sample.as_if(edit(sample.program))


def called(program: Program, name: str) -> str:
    """How a message names an input: by the argument that it is passed as."""
    node, slot = next((node, slot) for node in program.nodes for slot, n in roles.slots(node) if n == name)
    return f"`{slot}`" if len(program.nodes) == 1 else f"`{slot}` of {node.op}"


def operands(program: Program) -> list[str]:
    read = {name for node in program.nodes for _, name in roles.slots(node)}
    return [name for name, tensor in program.inputs.items() if name in read and tensor.dtype != "string"]


class Evidence:
    """The shrunk case, larger cases that fail too, and each of these on other values."""

    def __init__(self, given: Sample, checker: Checker, first_seen: Program | None) -> None:
        self.given = given
        self.checker = checker
        self._drawn: set[int] = set()
        now = time.monotonic()
        self._search_ends = now + min(_SEARCH_SECONDS, (checker.deadline - now) / 3)
        self.given = self._with_an_axis() or given
        shapes = [self.given, *self._larger(first_seen)]
        drawn: list[Sample] = []
        for seed in range(_MOST_DRAWS):
            scarce = sum(sample.bad.sum() for sample in drawn) < 2 * _ENOUGH_ALIKE
            if not seed or ((seed < 3 or scarce) and self._may_search):
                drawn += self._refilled(shapes[-1 - seed % len(shapes)], seed)
        self.samples = sorted([*shapes, *drawn], key=lambda sample: sample.actual.size)

    @cached_property
    def richest(self) -> Sample:
        """The sample that tells most: one on random values, with the most wrong elements."""
        return max(self.samples, key=lambda sample: (sample.varied, sample.bad.sum()))

    def check(self, program: Program, poison: int | None = None) -> Outcome | None:
        """None if the Program is invalid, or too large to run again."""
        if program.elements > variants.LARGEST:
            return None
        try:
            return self.checker.check(program, poison=poison)
        except InvalidProgram:
            return None

    def failing(self, program: Program, varied: bool = False) -> Sample | None:
        """A sample, if this Program fails in the way that the given one does."""
        outcome = self.check(program)
        if outcome is None or outcome.mismatch is None or outcome.verdict is not self.given.outcome.verdict:
            return None
        sample = replace(Sample.of(program, outcome), varied=varied)
        alike = sample.place == self.given.place and sample.actual.ndim == self.given.actual.ndim
        return sample if alike else None

    def confirms(self, predict: Callable[[Sample], Prediction], samples: Sequence[Sample] = ()) -> bool:
        """Whether a guess is right for every element that it predicts, and too often to be luck."""
        if time.monotonic() > self.checker.deadline:
            raise OutOfTime
        explained = []
        for sample in samples or self.samples:
            predicted = predict(sample)
            if predicted is not None:
                told = ~np.ma.getmaskarray(predicted)
                if not (sample.matches(np.ma.getdata(predicted)) | ~told).all():
                    return False
                explained.append((sample, sample.bad & told))
        return _beyond_luck(explained)

    @property
    def ample(self) -> bool:
        """Whether there are enough wrong elements that a property of them all is not luck."""
        return _beyond_luck((sample, sample.bad) for sample in self.samples)

    @property
    def _may_search(self) -> bool:
        return time.monotonic() < self._search_ends

    def _with_an_axis(self) -> Sample | None:
        """If the case holds only scalars, the same case with one axis, which can then grow."""
        program = self.given.program
        if edits.highest_rank(program) or program.earlier or not program.inputs:
            return None
        outcome = self.check(lifted := next(edits.with_axis(program, 0)))
        alike = outcome and outcome.mismatch and outcome.verdict is self.given.outcome.verdict
        return Sample.of(lifted, outcome) if outcome and alike else None

    def _larger(self, first_seen: Program | None) -> Iterator[Sample]:
        program = self.given.program
        if program.earlier or program.elements > variants.LARGEST:
            return  # an earlier call counts because it is alike, and would no longer be
        variables = variants.growable(program, self._search_ends)
        found = [sample for step in (1, 2) if self._may_search and (sample := self._grown(variables, step))]
        if not found and first_seen and first_seen is not program and first_seen.ops == program.ops:
            found = list(filter(None, [self.failing(first_seen)]))
        yield from found

    def _grown(self, variables: Sequence[variants.FreeExtent], step: int) -> Sample | None:
        """With every extent larger, or else as many as can be while the fault stays."""
        start = program = self.given.program
        room = 3 * max(start.elements, self.given.actual.size)
        for variable in variables:
            program = (
                variants.grown(program, variable, variants.extents(variable.extent, step)[0], room) or program
            )
        if program is not start and (sample := self.failing(program)):
            return sample
        best = self.given
        for variable in variables:
            for extent in variants.extents(variable.extent, step):
                larger = self._may_search and variants.grown(best.program, variable, extent, room)
                if larger and (sample := self.failing(larger)):
                    best = sample
                    break
        return None if best is self.given else best

    def _refilled(self, sample: Sample, seed: int) -> list[Sample]:
        """With ordinary values if the fault stays with them; or else with values like those that fail."""
        if sample.program.elements > variants.LARGEST:
            return []

        def first(*fillings: variants.Filling) -> list[Sample]:
            for filling in fillings:
                program = variants.refilled(sample.program, filling, seed)
                inputs = program.inputs.values()
                key = hash((*(tensor.values.tobytes() for tensor in inputs), sample.actual.shape))
                if key in self._drawn:  # as for an infinity: the same case again would prove no more
                    continue
                self._drawn.add(key)
                if not _leaves_domain(program, sample) and (found := self.failing(program, varied=True)):
                    return [found]
            return []

        ordinary = first(variants.fresh, variants.fresh_positive)
        if ordinary:
            return ordinary
        alike = first(variants.nearby, variants.multiples)
        return alike + first(variants.half_fresh) + first(variants.opposite) if self._may_search else alike


def _leaves_domain(program: Program, sample: Sample) -> bool:
    """Whether new values bring NaNs or an overflow, and so would test something else."""
    result = sample.as_if(program)
    if result is None:
        return True
    if not dtypes.is_integer(sample.dtype):
        return bool((result != result).any() and (sample.expected == sample.expected).all())

    def overflows(program: Program, result: np.ndarray) -> bool:
        exact = sample.as_if(edits.retyped(program, sample.dtype, "int64"))
        return exact is not None and bool((exact != result).any())

    return overflows(program, result) and not overflows(sample.program, sample.expected)


def _beyond_luck(explained: Iterable[tuple[Sample, np.ndarray]]) -> bool:
    """Whether a guess explains several different errors, or many equal ones on random values."""
    distinct: set[str] = set()
    drawn = 0
    for sample, where in explained:
        pairs = zip(sample.expected[where][:4096].tolist(), sample.actual[where][:4096].tolist(), strict=True)
        distinct.update(map(repr, pairs))  # as text, NaN equals itself
        drawn += int(where.sum()) * sample.varied
    return len(distinct) >= _ENOUGH_DISTINCT or drawn >= _ENOUGH_ALIKE
