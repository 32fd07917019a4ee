"""The order of the cases of `--giant`. Only a few hundred run in five minutes, so each must try a new thing.

An index overflows in one kernel, and a backward pass has kernels of its own. Elementwise operators mostly
share the code that indexes their operands, so a few stand for all until the other operators have had a turn.
"""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import Any

from .._dialects import Tag, operator_named
from .._program import Program, dtypes
from . import borrowed, cover
from .borrowed.rounds import share_of
from .borrowed.sample import BorrowedSample
from .case import CaseKind, CaseSource, Selection, SweepCase
from .design import Design
from .factors import by_rank
from .families import FAMILIES
from .form import Form
from .giant_tiles import GiantAim, Limit, enlarged
from .schedule import interleave
from .variations import in_dtype, preconditions

# The first also shows most faults of the lower limits. Those are for devices with less memory.
LIMITS = (Limit(2**32, "elements"), Limit(2**31, "elements"), Limit(2**32, "bytes"), Limit(2**31, "bytes"))
_WIDTHS = (1024, 4096, 256, 64, 1000, 129, 8, 3)  # kernels pick their method by a row's length and alignment
_NARROW_FIRST = ("float16", "bfloat16", "uint8", "int8", "bool", "float32", "int16", "int32")
_AXES = {"leading": 0.5, "last": 1.0, "middle": 1.0}
_FLAG = {False: 1.0, True: 0.6}
_ATTEMPTS = 4
_MUCH_USED = 1.8
_ALIKE = Tag.ELEMENTWISE | Tag.CAST | Tag.COMPARISON
_COPYING = Tag.MOVES | Tag.RANDOM_IN_TRAINING | Tag.READS_SHAPE  # most of these end in a copy or a fill
_ALIKE_SHARE = 0.45
_BACKWARD_SHARE = 0.6  # of the forward kernel's
_FURTHER_FORM_SHARE = 0.7  # for each form of an operator but the first
_BORROWED_SHARE = 0.5  # beside 1 for the families; many borrowed calls cannot be repeated, and give no case
_BEFORE_BORROWED = 40  # cases, during which the samples can be collected


@dataclass(frozen=True)
class _GiantOperator:
    """An operator with a way to get small calls of it."""

    op: str
    name: str
    dtypes: Sequence[str]
    weight: float
    example: Callable[..., Program | None]  # takes a dtype, a generator, and attributes by name
    attributes: Mapping[str, Sequence[Any]] = field(default_factory=dict)


def source(deadline: float) -> CaseSource:
    families = cover.source("families", [family for family in FAMILIES if family.giant])
    return CaseSource("giant", partial(_cases, deadline), families.operators)


def _cases(deadline: float, selection: Selection) -> Iterator[SweepCase]:
    streams = []
    described: set[str] = set()
    for family in (family for family in FAMILIES if family.giant):
        forms = sorted(family.forms_in(selection.dialect), key=lambda form: -form.weight)
        described.update(form.operator for form in forms)
        streams += _streams(_of_forms(forms), selection, family.name)
    if selection.ops is not None:  # each operator that was asked for comes before any comes again
        yield from (next(cases) for _, cases, backward in streams if not backward)
    own = interleave((weight, cases) for weight, cases, _ in streams)
    if selection.ops is not None and selection.ops <= described:
        yield from own
        return
    samples = borrowed.samples(selection.dialect, deadline)  # this starts to collect them
    yield from islice(own, _BEFORE_BORROWED if selection.ops is None else 0)
    others = _streams(_of_samples(samples, described), selection, "borrowed")
    yield from interleave(
        ((1, own), (_BORROWED_SHARE, interleave((weight, cases) for weight, cases, _ in others)))
    )


def _of_forms(forms: Sequence[Form]) -> Iterator[_GiantOperator]:
    seen: Counter[str] = Counter()
    for form in forms:
        # The much-used operators come first, but no more often: others have tried them at this size.
        weight = math.sqrt(math.sqrt(form.weight)) * (_FURTHER_FORM_SHARE if seen[form.operator] else 1)
        seen[form.operator] += 1
        example = partial(cover.example, form)
        yield _GiantOperator(
            form.operator, f"{form.op} {form.name}", form.dtypes, weight, example, form.attributes
        )


def _of_samples(samples: Iterable[BorrowedSample], described: Collection[str]) -> Iterator[_GiantOperator]:
    by_operator: dict[str, list[BorrowedSample]] = {}
    for sample in samples:
        if sample.op not in described:
            by_operator.setdefault(sample.op, []).append(sample)
    for place, (op, own) in enumerate(by_operator.items()):  # those of neural networks come first
        weight = share_of(own[0]) / (1 + place / len(by_operator))
        weight *= _ALIKE_SHARE if operator_named(op).tags & _COPYING else 1
        yield _GiantOperator(op, op, (own[0].dtype, *own[0].dtypes), weight, partial(_sampled, own[:4]))


def _sampled(samples: Sequence[BorrowedSample], dtype: str, rng: random.Random) -> Program | None:
    program = rng.choice(samples).program
    return program and in_dtype(preconditions.refilled(program, rng), dtype, rng)


def _streams(
    subjects: Iterable[_GiantOperator], selection: Selection, group: str
) -> list[tuple[float, Iterator[SweepCase], bool]]:
    """For each kernel that was asked for: its weight, its cases, and whether it is a backward one.

    The operators of a group share one design. Their kernels are alike, so they try different conditions.
    """
    design = Design(selection.random("giant", group))
    wanted = list(filter(selection.wants_dtype, (*_NARROW_FIRST, *sorted(selection.dtypes or ()))))
    streams = []
    for subject in subjects:
        weight = subject.weight * (_ALIKE_SHARE if operator_named(subject.op).tags & _ALIKE else 1)
        for backward, share in ((False, 1), (True, _BACKWARD_SHARE)):
            types = [
                name for name in wanted if name in subject.dtypes and (dtypes.is_float(name) or not backward)
            ]
            if types and selection.wants_op(subject.op):
                streams.append((weight * share, _of_kernel(subject, types, backward, design), backward))
    return streams


def _of_kernel(
    subject: _GiantOperator, types: Sequence[str], backward: bool, design: Design
) -> Iterator[SweepCase]:
    """Endless cases. The first is the likeliest to fit and to fail, and later ones differ from it."""
    for turn in count():
        design.choose("kernel", {(subject.name, backward): 1})
        design.choose("backward", {backward: 1})
        usual = 0.3 if turn else 1
        plain = 1 if not turn and subject.weight >= _MUCH_USED else 0  # it will have more turns soon
        dtype = design.choose("dtype", by_rank(types, 0.2), usual)
        attributes = {
            name: design.choose(name, by_rank(values), plain or (0.2 if turn else 0.5))
            for name, values in subject.attributes.items()
        }
        aim = GiantAim(
            design.choose("limit", by_rank(LIMITS), 0.55 if turn else 1),
            design.choose("width", by_rank(_WIDTHS), usual),
            design.choose("repeated axis", _AXES, plain or (0 if turn else 0.6)),
            backward,
            design.choose("memory format", _FLAG, usual),
            design.choose("past the limit", _FLAG, usual),
        )
        design.end_case()
        build = partial(_build, subject, dtype, attributes, aim, design.rng.getrandbits(48))
        yield SweepCase((subject.op,), dtype, CaseKind.GIANT, build, str(aim))


def _build(
    subject: _GiantOperator, dtype: str, attributes: Mapping[str, Any], aim: GiantAim, seed: int
) -> Program | None:
    rng = random.Random(seed)
    for attempt in range(_ATTEMPTS):
        # Some attributes leave no axis that can repeat, so later attempts draw others.
        small = subject.example(dtype, rng, **{} if attempt else attributes)
        if program := small and enlarged(small, aim, rng):
            return program
    return None
