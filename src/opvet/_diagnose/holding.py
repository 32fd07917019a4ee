"""Holding a trigger's conditions against fresh cases, on both sides of each.

The probes change one thing in the smallest case. A walk of random changes gets far from it, and so shows
which conditions hold only there.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

import numpy as np

from .._dialects import FEATURES
from .._program import Layout, Program, Recipe, edits, resize, roles
from .._program.facts import KINDS, OF_LAYOUT, SIZES, VIEWS
from .._program.trigger import Condition
from . import extents, probes, value_classes
from .induction import is_ceiling, spares_extents
from .observation import Observation
from .survey import Survey, filled

_INSIDE, _OUTSIDE = 24, 3  # fresh cases inside the trigger, and just outside each condition
_FEW_INSIDE, _FEW_OUTSIDE = 4, 1
_DRAWN, _FEW_DRAWN = 14, 4  # cases outside a condition on values
_MOST_ELEMENTS = 1 << 20
_PROPOSALS = 8  # of one change
_DRAWS = 3  # of each kind of change, to find one that crosses a condition
_DTYPES = ("float32", "float16", "float64", "int32", "int64", "uint8")
_EXTENTS = (1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 32, 40, 64, 70)

_Change = Callable[[Program, random.Random], Iterator[Program]]


class Walk:
    """Draws and runs fresh cases. The same case and backend give the same ones."""

    def __init__(self, survey: Survey, starts: Sequence[Observation]) -> None:
        """`starts` are failing cases, the most ordinary last."""
        self._survey, self._failing = survey, list(starts)
        self._starts = tuple(starts)
        self._chance = random.Random(0)
        self._tried = {survey.cached.fingerprint(sample.program) for sample in survey.samples}

    def inside(self, share: float = 1.0) -> Iterator[Observation]:
        """Cases that are each one change away from a failing one, so a pass tells what the fault needs."""
        survey = self._survey
        count = 0 if survey.cached.fatal else _FEW_INSIDE if survey.few else _INSIDE
        for _ in range(round(count * share)):
            start = self._chance.choice([*self._failing[:2], *self._failing[-2:] * 3])
            if sample := self._next(start.program, lambda _: True):
                yield sample
                if sample.failed and sample in survey.samples:
                    self._failing.append(sample)

    def outside(self, condition: Condition, conditions: Sequence[Condition]) -> Iterator[Observation]:
        """Cases that miss this condition and meet the others. They should all pass."""
        survey, others = self._survey, [each for each in conditions if each != condition]

        def misses_it_alone(sample: Observation) -> bool:
            return sample.misses(condition) and not any(map(sample.misses, others))

        starts = [sample for sample in survey.samples if not sample.failed and misses_it_alone(sample)]
        count = _FEW_OUTSIDE if survey.few else _OUTSIDE
        if KINDS[condition.fact.kind].of_values:
            yield from self._on_other_values(condition, others)
            return
        if condition.test == ">=" and starts:  # larger terms may do what more of them did, as in an overflow
            shortest = min(starts, key=lambda sample: sample.program.elements).program
            if failing := next(filter(survey.fails, value_classes.beyond(shortest, others)), None):
                yield Observation(failing, True)
        # These changes need no room to grow, so they start from the most ordinary case.
        in_place = condition.fact.kind in ("attribute", *VIEWS) or spares_extents(condition)
        crossed = self._starts[::-1] if in_place else self._failing[:2]
        crossing = (x for start in crossed for x in _crossings(start.program, condition) if survey.fits(x))
        beyond = (x for x in crossing if misses_it_alone(Observation(x, False)) and survey.valid(x))
        for sample in filter(None, map(survey.judge, islice(beyond, count))):
            if sample.failed and is_ceiling(condition):
                survey.unbounded.add(condition.fact)
            yield sample
        # A step from a passing case keeps whatever makes that pass, so one starts from a failing case.
        for start in self._failing[:-3:-1] if not survey.few else ():
            changes = (x for change in dict.fromkeys(_CHANGES) for x in self._all_of(change, start.program))
            if step := self._first(start.program, changes, misses_it_alone):
                yield step
                starts += [] if step.failed else [step]
                count -= 1
                break
        for _ in range(count if starts else 0):
            start = self._chance.choice([*starts, *starts[-1:] * len(starts)])
            # Extents change most often, since a small case passes by luck most easily.
            if step := self._next(start.program, misses_it_alone, grows=self._chance.random() < 0.5):
                yield step
                starts.append(step)

    def _on_other_values(self, condition: Condition, others: Sequence[Condition]) -> Iterator[Observation]:
        """Cases whose values miss a condition, up to the first that fails."""
        survey = self._survey
        settings = [each for each in others if not KINDS[each.fact.kind].of_values]
        on_values = [each for each in others if each not in settings]
        varied = [each.program for each in (self._starts[-1], *self._failing[::-1])]
        programs = chain(
            islice(value_classes.with_broken_rows(condition, varied), _DRAWN // 2),
            value_classes.against(condition, on_values, survey.program, extents.crowded(survey, settings)),
            (filled(program, Recipe("normal", 4)) for program in varied[:2]),
        )
        cases = (Observation(program, False) for program in programs if survey.fits(program))
        wanted = (x.program for x in cases if x.misses(condition) and not any(map(x.misses, settings)))
        for program in islice(
            filter(self._is_new, filter(survey.valid, wanted)), _FEW_DRAWN if survey.few else _DRAWN
        ):
            if (failed := survey.fails(program)) is not None:
                yield Observation(program, failed, of_values=True)
            if failed:
                return

    def _is_new(self, program: Program) -> bool:
        """True once for each case."""
        count = len(self._tried)
        self._tried.add(self._survey.cached.fingerprint(program))
        return len(self._tried) > count

    def _next(
        self, start: Program, wanted: Callable[[Observation], bool], grows: bool = False
    ) -> Observation | None:
        changes = (_other_extent if grows else self._chance.choice(_CHANGES) for _ in range(4))
        return self._first(start, (change(start, self._chance) for change in changes), wanted)

    def _all_of(self, change: _Change, start: Program) -> Iterator[Iterator[Program]]:
        return (change(start, self._chance) for _ in range(_DRAWS))

    def _first(
        self, start: Program, groups: Iterable[Iterable[Program]], wanted: Callable[[Observation], bool]
    ) -> Observation | None:
        """Run the first new case that is wanted. None if its pass proves nothing."""
        survey = self._survey
        for proposals in groups:
            for program in islice(proposals, _PROPOSALS):
                if survey.fits(program) and wanted(Observation(program, False)) and survey.valid(program):
                    if not self._is_new(program):
                        break
                    sample = survey.judge(program)
                    if sample is None or sample.failed:
                        return sample
                    # An expanded operand has equal values, which hide many faults.
                    hidden = _expanded(program) > _expanded(start) or survey.always_masked(sample.program)
                    return None if hidden else sample
        return None


def _expanded(program: Program) -> int:
    return sum(bool(tensor.layout.broadcast) for tensor in program.inputs.values())


def _crossings(program: Program, condition: Condition) -> Iterator[Program]:
    """Changes of a failing case that real models make, and that a narrow condition would leave out."""
    if is_ceiling(condition):
        yield from _batched(program)
        for name, axis in resize.free_axes(program):
            # All operands grow in step. One that is broadcast may be sent to another kernel.
            ties = islice(resize.ties(program, name, axis), _PROPOSALS)
            tie = max(ties, key=lambda tie: len({name for name, _ in tie.axes}) - len(tie.axes) / 100)
            yield from (
                resize.resize(program, tie, times * tie.extent)
                for times in (4, 64, 512)
                if times * program.elements <= _MOST_ELEMENTS
            )
    elif condition.modulus and condition.fact.kind in ("product", *SIZES):
        # The remainder may be that of one long axis, which a round number on a short one would hide.
        for name, axis in sorted(
            resize.free_axes(program), key=lambda at: program.inputs[at[0]].shape[at[1]]
        ):
            yield from islice(resize.resized(program, name, axis, condition.modulus), _PROPOSALS)
    elif spares_extents(condition):
        for extent in sorted(np.ravel(condition.value).tolist(), reverse=True):
            for name, axis in resize.free_axes(program):
                yield from islice(resize.resized(program, name, axis, extent), _PROPOSALS)
    elif condition.fact.kind == "attribute" and isinstance(condition.value, bool):
        yield edits.with_setting(program, condition.fact.node, condition.fact.arg, not condition.value)
    elif condition.fact.kind in OF_LAYOUT:
        name = dict(roles.slots(program.nodes[condition.fact.node])).get(condition.fact.arg, "")
        if tensor := program.inputs.get(name):
            rank = len(tensor.shape)
            swapped = Layout(order=(*range(rank - 3), rank - 2, rank - 3, rank - 1))  # heads and tokens, say
            padded = Layout(gaps=(*(0,) * (rank - 2), 1, 0))
            usual = (swapped, padded, *(each for each in edits.layouts(rank) if not each.broadcast))
            for layout in (each for each in usual if each.fits(rank)):
                yield edits.with_fields(program, [name], layout=layout, data=tensor.values)


def _other_extent(program: Program, chance: random.Random) -> Iterator[Program]:
    if axes := resize.free_axes(program):
        name, axis = chance.choice(axes)
        old = program.inputs[name].shape[axis]
        near = (old + chance.randrange(1, 17), 2 * old, old + old // 2, 2 * old - 1)
        yield from resize.resized(program, name, axis, chance.choice(near if old > 16 else _EXTENTS))


def _batched(program: Program) -> Iterator[Program]:
    """With a batch axis on the first operand alone."""
    for name in roles.data_inputs(program)[:1]:
        batch = np.stack([program.inputs[name].values] * 2)
        yield edits.with_fields(program, [name], shape=batch.shape, data=batch, layout=Layout(), dynamic=())


def _other_rank(program: Program, chance: random.Random) -> Iterator[Program]:
    if (rank := edits.highest_rank(program)) < 5:
        yield from _batched(program) if chance.random() < 0.5 else ()
        yield from edits.with_axis(program, chance.choice((0, rank)))


def _other_layout(program: Program, chance: random.Random) -> Iterator[Program]:
    if FEATURES[program.dialect].has_strides and program.inputs:
        name = chance.choice(list(program.inputs))
        tensor = program.inputs[name]
        layout = chance.choice(list(edits.layouts(len(tensor.shape))))
        yield edits.with_fields(program, [name], layout=layout, data=tensor.values)


def _other_dtype_of_one(program: Program, chance: random.Random) -> Iterator[Program]:
    if len(names := roles.data_inputs(program)) > 1:
        present = [program.inputs[name].dtype for name in names]
        yield edits.with_dtype(program, [chance.choice(names)], chance.choice([*present * 2, *_DTYPES]))


def _any_of(vary: Callable[[Program, bool], probes.Probes]) -> _Change:
    def change(program: Program, chance: random.Random) -> Iterator[Program]:
        if groups := list(vary(program, False)):
            yield from chance.choice(groups)

    return change


_CHANGES = (
    *[_other_extent] * 6,
    *[_any_of(probes.of_attributes)] * 4,
    _any_of(probes.of_dtypes),
    _other_dtype_of_one,
    _any_of(probes.of_flags),
    *[_other_layout] * 2,
    _other_rank,
)
