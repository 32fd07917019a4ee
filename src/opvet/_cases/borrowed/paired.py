"""The covering design of an operator that has only samples: which sample, and what is changed in it."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

from ..._dialects import FEATURES
from ..._program import Program, dtypes, roles
from .. import factors
from ..case import CaseKind, Change, Selection, SweepCase
from ..design import Design
from ..factors import HIDING, LONG, SIZES, by_rank
from ..schedule import interleave
from ..variations import Variation, calls, extents, numbers, operands, preconditions
from .sample import BorrowedSample, features

_LIKELY_DTYPES = {"float32": 1, "float16": 1, "bfloat16": 0.8, "int64": 0.8, "int32": 0.6, "uint8": 0.6}
_OTHER_DTYPE = 0.4
_RESHAPED: dict[str, tuple[Change, CaseKind]] = {
    "empty": (extents.emptied, CaseKind.EMPTY),
    "a large product": (extents.product_past_a_limit, CaseKind.EXTENT),
    "a higher rank": (extents.of_higher_rank, CaseKind.EXTENT),
}
_SIZES = {**SIZES, "thousands": 0.6, "empty": 0.04, "a large product": 0.04, "a higher rank": 0.06}
_OFTEN = {False: 1.0, True: 0.4}
_MOST_AXES = 8
_MOST_COMPARED = 3  # samples that compete for one case


class _Subject:
    """A sample, with what the design has to know of it. Each fact is worked out once."""

    def __init__(self, sample: BorrowedSample) -> None:
        self.sample = sample
        self.dtypes = {sample.dtype, *sample.dtypes}
        self._classes: dict[str, dict[str, float]] = {}

    @property
    def program(self) -> Program:
        assert self.sample.program
        return self.sample.program

    @cached_property
    def kernels(self) -> list[Variation | None]:
        """Those that the call has; None is the forward one. There are none if the sample cannot be read."""
        if (program := self.sample.program) is None:
            return []
        return [
            None,
            *(each for each in factors.kernels(program.dialect) if factors.has_kernel(each, program)),
        ]

    @cached_property
    def features(self) -> list[str]:
        """Without the dtypes, which the design chooses, and the values of indices."""
        return sorted(
            each
            for each in features(self.program)
            if "=[" not in each and each.split()[-1] not in self.dtypes
        )

    @cached_property
    def axes(self) -> dict[tuple[str, int], float]:
        """The axes that may be resized, each by its argument's name and counted from the end."""
        inputs, slots = self.program.inputs, {name: slot for slot, name in roles.slots(self.program.nodes[0])}
        free = (
            (slots.get(name), axis - len(inputs[name].shape)) for name, axis in extents.axes(self.program)
        )
        return {(slot, axis): 1.0 for slot, axis in list(free)[:_MOST_AXES] if slot}

    @cached_property
    def free_operands(self) -> int:
        return len(preconditions.free_inputs(self.program))

    @cached_property
    def options(self) -> dict[str, Change]:
        """Further changes that may apply to this call, by their labels."""
        program, several = self.program, self.free_operands > 1
        mixes = several and not FEATURES[program.dialect].has_opsets and preconditions.promotes_first(program)
        possible = {
            calls.along_another_axis: calls.along_another_axis(program, random.Random(0)) is not None,
            operands.with_a_broadcast_operand: several and preconditions.maps_elements(program),
            operands.with_mixed_dtypes: mixes,
            numbers.with_another_number: bool(numbers.real_attributes(program)),
        }
        return {change.__name__.replace("_", " "): change for change, may in possible.items() if may}

    def classes(self, dtype: str) -> dict[str, float]:
        if dtype not in self._classes:
            names = operands.unusual_classes(self.program, dtype) if self.free_operands else []
            self._classes[dtype] = by_rank(["", *names])
        return self._classes[dtype]


class PairedSamples:
    """Gives the cases of one operator, in turn for each of its kernels."""

    def __init__(self, selection: Selection, samples: Sequence[BorrowedSample], rng: random.Random) -> None:
        self._selection, self._rng = selection, rng
        self._subjects = [_Subject(sample) for sample in samples]
        named = [
            *(each.dtype for each in samples),
            *sorted({name for each in samples for name in each.dtypes}),
        ]
        self._dtypes = {
            name: _LIKELY_DTYPES.get(name, _OTHER_DTYPE) for name in named if selection.wants_dtype(name)
        }
        self._floats = {name: chance for name, chance in self._dtypes.items() if dtypes.is_float(name)}

    def cases(self) -> Iterator[SweepCase]:
        """They end only if no sample can be read."""
        others = (
            (
                factors.share_of_kernel(kernel, self._selection, self._subjects[0].sample.op),
                self._of_kernel(kernel),
            )
            for kernel in factors.kernels(self._selection.dialect)
        )
        return interleave(((1, self._of_kernel(None)), *others))

    def _of_kernel(self, kernel: Variation | None) -> Iterator[SweepCase]:
        design, subjects = Design(self._rng), list(self._subjects)
        chances = self._floats if kernel and kernel.kind is CaseKind.BACKWARD else self._dtypes
        while subjects and chances:
            dtype = factors.choose_dtype(design, chances, 0.3)
            fitting = [each for each in subjects if dtype in each.dtypes]
            if not fitting:
                chances = {name: chance for name, chance in chances.items() if name != dtype}
            # Samples are read only as they come up, so that a short run reads few.
            compared = self._rng.sample(fitting, min(len(fitting), _MOST_COMPARED))
            subjects = [each for each in subjects if each not in compared or kernel in each.kernels]
            if options := {each: each.features for each in compared if kernel in each.kernels}:
                yield self._case(design, kernel, design.choose_whole(options), dtype)
            else:
                design.end_case()

    def _case(self, design: Design, kernel: Variation | None, subject: _Subject, dtype: str) -> SweepCase:
        rng = self._rng
        program, retyped = subject.program, dtype != subject.sample.dtype
        kinds = [CaseKind.DTYPE] * retyped

        # A resize comes first, since what it finds out about a sample is kept for that very Program.
        size = design.choose("size", _SIZES) if subject.axes else "small"
        before: list[tuple[str, Change]] = []
        if size in _RESHAPED:
            before.append((size, _RESHAPED[size][0]))
        elif size != "small":
            slot, axis = design.choose(("axis", size), subject.axes)
            extent = factors.extent_of(size, rng)
            before.append((f"{slot}.shape[{axis}]={extent}", partial(_resized, slot, axis, extent)))
        options = [each for each in subject.options.items() if design.choose(each[0], _OFTEN)]
        ordinary = 0.75 if kernel and kernel.kind is CaseKind.BACKWARD else 0.5
        values = design.choose("values", subject.classes(dtype), ordinary)
        after = [(values, partial(operands.with_unusual_values, value_class=values))] * bool(values) + options
        views = factors.layout_changes(design, program, kernel)
        last = [*views, *factors.extra_changes(design, program.dialect)]
        design.end_case(
            ("size", size) if size == "empty" else ("values", values) if values in HIDING else None
        )

        # The report counts a case under one kind of trigger, so that change must not be left out.
        sized = _RESHAPED[size][1] if size in _RESHAPED else CaseKind.EXTENT if size in LONG else None
        kinds += [CaseKind.VALUES] * bool(values) + [CaseKind.LAYOUT] * bool(views)
        kind = kernel.kind if kernel else sized or rng.choice(kinds or [CaseKind.PLAIN])
        steps = [(change, kind is sized) for _, change in before]
        steps += [(partial(_in_dtype, dtype), True)] * retyped
        steps += [(change, False) for _, change in after]
        steps += [(kernel, True)] if kernel else []
        steps += [(change, False) for _, change in last]
        words = [word for word, _ in (*before, *after, *([(kernel.label, 0)] if kernel else []), *last)]
        build = partial(_build, subject.sample, steps, rng.getrandbits(48))
        return SweepCase((subject.sample.op,), dtype, kind, build, ", ".join(words))


def unchanged(selection: Selection, sample: BorrowedSample, rng: random.Random) -> SweepCase:
    """The sample as it is, but in a dtype that was asked for."""
    dtype = sample.dtype
    if not selection.wants_dtype(dtype):
        dtype = rng.choice(list(filter(selection.wants_dtype, sample.dtypes)))
    steps = [(partial(_in_dtype, dtype), True)] * (dtype != sample.dtype)
    return SweepCase((sample.op,), dtype, CaseKind.PLAIN, partial(_build, sample, steps, rng.getrandbits(48)))


def _build(sample: BorrowedSample, steps: Sequence[tuple[Change, bool]], seed: int) -> Program | None:
    return sample.program and factors.changed(sample.program, steps, seed)


def _in_dtype(dtype: str, program: Program, rng: random.Random) -> Program | None:
    return operands.in_dtype(program, dtype, rng)


def _resized(slot: str, axis: int, extent: int, program: Program, rng: random.Random) -> Program | None:
    """This axis at this extent, or another axis if this one cannot change."""
    name = dict(roles.slots(program.nodes[0]))[slot]
    exact = extents.with_extent(program, name, axis + len(program.inputs[name].shape), extent, rng)
    return exact or extents.with_any_extent(program, extent, rng)
