"""The cases that are tried near the smallest failing one, to find the trigger."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from .._dialects import dialect
from .._judge import Mismatch, Outcome, Verdict
from .._program import Program, Recipe, dtypes, edits, roles
from .._program.facts import Fact
from .._program.resize import FreeExtent
from .._program.trigger import Condition, Trigger
from .cached_checker import CachedChecker
from .gradients import refitted
from .induction import Induction
from .observation import Observation, all_facts
from .signature import FailureSignature
from .trivial import is_trivial

_LUCKY_SIZE = 256  # elements, below which a case may well pass by luck twice
_ROOM = 1 << 15  # elements that a probe may have, however small the smallest case is
_SINGLE_RANGE = ("float32", "bfloat16")
_EXTREME = 1e18  # its square is about the largest float32
_GROWTH = 4.5  # or so many times the smallest case's


class Survey:
    """Runs variations of the smallest failing case, and keeps in `samples` which fail and which pass."""

    def __init__(
        self, cached: CachedChecker, program: Program, outcome: Outcome, known: Sequence[Trigger] = ()
    ) -> None:
        self.cached = cached
        self.program = program
        self.signature = FailureSignature.of(outcome)
        self._mismatch = outcome.mismatch
        self.samples = [Observation(program, failed=True)]
        self._induction = Induction(all_facts(self.samples[0]))
        self.unbounded: set[Fact] = set()  # a ceiling on these has given way
        self.tested: set[Condition] = set()  # whose bounds have been bisected
        self.variables: dict[object, list[FreeExtent]] = {}  # of the cases for which they were found
        self._induced: tuple[object, tuple[list[Condition], list[Observation]]] | None = None
        self._known = [trigger for trigger in known if not trigger.matches(program)]  # of other faults
        self._size = cached.size(program) or 0
        self._most_elements = max(_ROOM, _GROWTH * self._size)

    @property
    def few(self) -> bool:
        """Whether checks are slow, so that fewer variations should be tried."""
        return self.cached.slow or self._size > _ROOM

    def conditions(self) -> list[Condition]:
        """The simplest conditions that explain the samples so far."""
        return self.induced()[0]

    def induced(self, *more: Observation) -> tuple[list[Condition], list[Observation]]:
        """The conditions, and the samples that meet them and pass."""
        samples = [*self.samples, *more]
        key = [(sample, sample.untied) for sample in samples], set(self.unbounded)
        if self._induced is None or self._induced[0] != key:
            self._induced = key, self._induction.induce(samples, self.unbounded)
        return self._induced[1]

    @cached_property
    def _computes(self) -> bool:
        return self._mismatch is not None and not is_trivial(self.program, self._mismatch.name)

    def _has_become_trivial(self, program: Program) -> bool:
        return self._mismatch is not None and self._computes and is_trivial(program, self._mismatch.name)

    def _names_no_index(self, program: Program) -> bool:
        """Whether an attribute has come to name an index that is out of range, and so has no effect."""
        named = any(map(self.valid, _at_named_index(self.program)))
        return named and not all(map(self.valid, _at_named_index(program)))

    def fits(self, program: Program) -> bool:
        """Whether its inputs are small enough. Ask this before reading a fact, which may build values."""
        return program.elements <= self._most_elements

    def valid(self, program: Program) -> bool:
        """Whether a case is valid, and not too large to try."""
        size = self.cached.size(refitted(program)) if self.fits(program) else None
        return size is not None and size <= self._most_elements

    def first_valid(self, proposals: Iterable[Program]) -> Program | None:
        return next(filter(self.valid, proposals), None)

    def fails(self, program: Program) -> bool | None:
        """Whether a case shows the fault; None if it tells nothing either way."""
        if not self.valid(program):
            return None
        outcome = self.cached.outcome(program)
        if outcome is None or not outcome.verdict.judged:
            return None
        if outcome.verdict is Verdict.OK:
            return False
        if any(trigger.matches(program) for trigger in self._known):
            return None
        return self.signature.resembles(FailureSignature.of(outcome)) or None

    def is_masked(self, program: Program) -> bool:
        """Whether the right result equals the value that the fault gives, so that a pass proves nothing."""
        mismatch = self._mismatch
        if mismatch is None:
            return False
        right = dialect(program.dialect).evaluate(program).values.get(mismatch.name)
        wrong = mismatch.actual[mismatch.bad][:1]
        if right is None:
            return False
        if right.data.dtype.kind == "f" and "lost" not in self.signature.signs and np.isnan(right.data).all():
            return True
        # Where all results are alike, none can be seen to be misplaced.
        misplaced = right.data.dtype.kind == "f" and right.data.size > 1 and _is_shuffled(mismatch)
        return bool((right.data == (right.data.flat[0] if misplaced else wrong)).all())

    def always_masked(self, program: Program) -> bool:
        """Whether a case is masked on its own values and on all the others that are tried."""
        return all(map(self.is_masked, filter(self.valid, (program, *self._refilled(program)))))

    def judge(self, program: Program | None) -> Observation | None:
        """Run a case. It counts as passing only if it also passes on other values, and so not by luck."""
        if program is None:
            return None
        program = refitted(program)
        failed = self.fails(program)
        if failed:
            return Observation(program, True)
        if moved := self._at_own_limits(program):
            program, failed = moved, self.fails(moved)
            if failed:
                return Observation(program, True)
            if failed is not None and _overflows(program):  # the reference has no wider type than float64
                return None
        refills = list(self._refilled(program)) if self.signature.signs else []
        if failing := next(filter(self.fails, refills), None):
            return Observation(failing, True)
        if failed is None or self._has_become_trivial(program) or self._names_no_index(program):
            return None
        retyped = _dtypes(program) != _dtypes(self.program)  # which changes the values too
        return Observation(program, False, of_values=retyped)

    def record(self, program: Program | None) -> Observation | None:
        """As `judge`, and add the result to `samples`."""
        sample = self.judge(program)
        if sample is not None:
            self.samples.append(sample)
        return sample

    def _refilled(self, program: Program) -> Iterator[Program]:
        if not self.valid(program):
            return
        yield from self._with_own_values(program)
        yield filled(program, Recipe("integers", 1, -3, 3))
        yield from self._reindexed(program)
        if not self.few and (self.cached.size(program) or 0) < _LUCKY_SIZE:
            yield filled(program, Recipe("normal", 2))
            yield filled(program, Recipe("integers", 3, -2, 2))

    def _with_own_values(self, program: Program) -> Iterator[Program]:
        """The case on the smallest case's values, tiled. A recipe draws other values at another size."""
        tiled = {
            name: edits.with_values(tensor, np.resize(own.values, tensor.shape))
            for name in free_inputs(program)
            for tensor, own in [(program.inputs[name], self.program.inputs.get(name))]
            if own and own.size and isinstance(own.data, Recipe) and own.data.kind != "full"
            if own.dtype == tensor.dtype and own.shape != tensor.shape
        }
        if tiled:
            yield edits.with_inputs(program, tiled)

    def _at_own_limits(self, program: Program) -> Program | None:
        """A case in another float type, with the values near the ends of float32's range moved to its own."""
        single, moved = dtypes.float_format("float32"), {}
        for name in free_inputs(program):
            tensor, own = program.inputs[name], self.program.inputs.get(name)
            if own and own.dtype in _SINGLE_RANGE and tensor.dtype in ("float16", "float64"):
                form, values = dtypes.float_format(tensor.dtype), dtypes.widen(own.values).copy()
                large, tiny = abs(values) > _EXTREME, abs(values) < 1 / _EXTREME
                if (
                    own.shape == tensor.shape
                    and np.nan_to_num(values[large | tiny], posinf=0, neginf=0).any()
                ):
                    values[large] = values[large] / single.largest * form.largest
                    values[tiny] = values[tiny] / single.smallest_normal * form.smallest_normal
                    moved[name] = edits.with_values(tensor, values)
        return edits.with_inputs(program, moved) if moved else None

    def _reindexed(self, program: Program) -> Iterator[Program]:
        """The case with other indices, since a new size or attribute may only have moved the fault."""
        for name in sorted(roles.index_inputs(program) & set(self.program.inputs)):
            tensor, own = program.inputs[name], self.program.inputs[name]
            kept = [own.values] * bool(tensor.shape == own.shape and own.values.any())
            for places in (*kept, np.zeros(tensor.shape))[: len(kept) if self.few else None]:
                yield edits.with_inputs(program, {name: edits.with_values(tensor, places)})
        yield from _at_named_index(program)

    def nearest_pass(self, condition: Condition, conditions: Sequence[Condition]) -> Observation | None:
        """The passing case that is closest to meeting the trigger, and misses it on this condition."""

        def distance(sample: Observation) -> tuple[int, float]:
            found, own = sample.value(condition.fact), self.samples[0].value(condition.fact)
            target = condition.value if condition.test in (">=", "<=") else own
            numbers = type(found) in (int, float) and type(target) in (int, float)
            gap = abs(found - target) if numbers else 0 if type(found) is type(own) else math.inf
            return sum(map(sample.breaks, conditions)), gap

        missing = (sample for sample in self.samples if not sample.failed and sample.breaks(condition))
        return min(missing, key=distance, default=None)

    def nearest_failure(self, condition: Condition) -> Observation:
        """The failing case that is nearest to a condition's bound, or else the smallest failing case."""
        failing = [sample for sample in self.samples if sample.failed]
        bounded = [sample for sample in failing if type(sample.value(condition.fact)) in (int, float)]
        if condition.test not in (">=", "<=") or not bounded:
            return failing[0]
        return min(bounded, key=lambda sample: abs(sample.value(condition.fact) - condition.value))


def _at_named_index(program: Program) -> Iterator[Program]:
    """The case with every index equal to the one that an attribute such as `padding_idx` names."""
    for node in program.nodes:
        for index in roles.named_indices(node).values():
            for name in sorted(roles.index_inputs(program)):
                same = edits.with_values(program.inputs[name], np.full(program.inputs[name].shape, index))
                yield edits.with_inputs(program, {name: same})


def _overflows(program: Program) -> bool:
    results = dialect(program.dialect).evaluate(program).values.values()
    return any(each.data.dtype.kind == "f" and not np.isfinite(each.data).all() for each in results)


def _is_shuffled(mismatch: Mismatch) -> bool:
    return np.array_equal(np.sort(mismatch.expected, None), np.sort(mismatch.actual, None))


def _dtypes(program: Program) -> set[str]:
    return {tensor.dtype for tensor in program.inputs.values()}


def free_inputs(program: Program) -> list[str]:
    """The inputs whose values may be varied. A graph's scalars are not: optimisers match on them."""
    return [
        name for name in roles.data_inputs(program) if program.inputs[name].shape or len(program.nodes) == 1
    ]


def filled(program: Program, recipe: Recipe) -> Program:
    """The Program with new values from this recipe in each free input."""
    inputs = {}
    for place, name in enumerate(free_inputs(program)):
        if program.inputs[name].dtype != "string":
            own = Recipe(recipe.kind, 100 * recipe.seed + place, recipe.low, recipe.high)
            inputs[name] = edits.with_values(program.inputs[name], own)
    return edits.with_inputs(program, inputs)
