"""Turn families into cases.

Each form has one stream of cases for each strategy and each variation. The streams are interleaved by
weight, so a sweep of any length tries all kinds of trigger in the same proportions.
"""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count

from .._dialects import FEATURES
from .._program import Program
from .aims import MUCH_USED, STRATEGIES, Aim, Strategy, opening_aims
from .case import CaseKind, CaseSource, Selection, SweepCase
from .draft import Draft, Point
from .form import Family, Form
from .points import draw
from .schedule import interleave
from .variations import Variation, variations, varied

_MOST_WORK = 1 << 25
_ATTEMPTS = 5
_OPENING_SHARE = 2
_VARIATION_SHARE = 0.05  # of a form's weight, for a variation of weight 1
_FAVOURED = {CaseKind.IN_PLACE: 2.5}  # a larger share, since few operators have an in-place form
_SATURATION = 100  # cases of one form, after which the next is worth half as much


@dataclass(frozen=True)
class _PricedCase:
    """A case with an estimate of the time that checking it takes."""

    case: SweepCase
    cost: float  # a small case costs 1
    staleness: float = 1  # a factor on the cost, which grows with the cases that its form has had


@dataclass(frozen=True)
class _SelectedForm:
    """A form, with those of its dtypes that the user selected."""

    form: Form
    dtypes: Sequence[str]
    selection: Selection
    family: Family

    @cached_property
    def variations(self) -> list[Variation]:
        """The variations for the kinds of trigger that no strategy aims at."""
        left_out = {strategy.kind for strategy in STRATEGIES.values()} | self.family.without
        return [each for each in variations(self.form.dialect) if each.kind not in left_out]

    def rng(self, strategy: str) -> random.Random:
        return self.selection.random(self.form.op, self.form.name, self.form.dtypes[0], strategy)


def source(name: str, families: Sequence[Family]) -> CaseSource:
    """The cases of these families."""

    def operators(dialect: str) -> set[str]:
        return {form.operator for family in families for form in family.forms_in(dialect)}

    return CaseSource(name, partial(_cases, families), operators)


def _cases(families: Sequence[Family], selection: Selection) -> Iterator[SweepCase]:
    subjects = [
        _SelectedForm(form, dtypes, selection, family)
        for family in families
        for form in family.forms_in(selection.dialect)
        if selection.wants_op(form.operator)
        and (dtypes := [dtype for dtype in form.dtypes if selection.wants_dtype(dtype)])
    ]
    subjects.sort(key=lambda subject: -subject.form.weight)
    strategies = interleave((strategy for subject in subjects for strategy in _streams(subject)), _price)
    for priced in interleave(((_OPENING_SHARE, _opening(subjects)), (1, strategies))):
        yield priced.case


def _price(priced: _PricedCase) -> float:
    return priced.cost * priced.staleness


def _opening(subjects: Sequence[_SelectedForm]) -> Iterator[_PricedCase]:
    """The first cases of every form, so that even a short sweep tries the operators of low weight."""
    seen: Counter[str] = Counter()
    opening = []
    for subject in subjects:
        rng, operator = subject.rng("opening"), subject.form.operator
        aims = opening_aims(subject.form, subject.dtypes[0], rng)
        later = seen[operator] > 0 and subject.form.weight < MUCH_USED
        for aim in aims:
            opening.append(((aim is aims[-1] and len(aims) > 1) + later, subject, aim, rng))
        seen[operator] += 1
    for _, subject, aim, rng in sorted(opening, key=lambda entry: entry[0]):
        if priced := _priced(subject, aim, CaseKind.VALUES if aim.value_class else CaseKind.REMAINDER, rng):
            yield priced


def _streams(subject: _SelectedForm) -> Iterator[tuple[float, Iterator[_PricedCase]]]:
    """All the streams of one form, each with its weight."""
    form = subject.form
    taken = count()

    def saturating(strategy: Iterator[_PricedCase]) -> Iterator[_PricedCase]:
        """Make each further case of this form cost more, so a long sweep moves on to other forms."""
        return (_PricedCase(priced.case, priced.cost, 1 + next(taken) / _SATURATION) for priced in strategy)

    for name, strategy in STRATEGIES.items():
        if share := strategy.share(form) * subject.family.shares.get(name, 1):
            yield form.weight * share, saturating(_aimed_stream(subject, name, strategy))
    for variation in subject.variations:
        yield (
            form.weight * _VARIATION_SHARE * variation.weight * _FAVOURED.get(variation.kind, 1),
            saturating(_varied_stream(subject, variation)),
        )


def _varied_stream(subject: _SelectedForm, variation: Variation) -> Iterator[_PricedCase]:
    """Random calls of a form under one variation. It never ends."""
    rng = subject.rng(variation.label)
    layouts = [other for other in subject.variations if other.kind is CaseKind.LAYOUT]
    other_kernel = variation.kind in (
        CaseKind.BACKWARD,
        CaseKind.IN_PLACE,
    )  # so try views again
    for done in count():
        views = rng.choices(layouts, [other.weight for other in layouts]) if other_kernel and done % 2 else []
        if priced := _priced(subject, Aim(), variation.kind, rng, done % 3 == 2, (variation, *views)):
            yield priced


def _aimed_stream(subject: _SelectedForm, name: str, strategy: Strategy) -> Iterator[_PricedCase]:
    """The cases of one strategy. The first round varies little but the aim; later ones vary more."""
    rng = subject.rng(name)
    for done in count():
        idle = True
        for aim in strategy.aims(subject.form, subject.dtypes, rng):
            if priced := _priced(subject, aim, strategy.kind, rng, rich=done > 0 or rng.random() < 0.3):
                idle = False
                yield priced
        if idle or done + 1 >= strategy.passes:
            return


def _priced(
    subject: _SelectedForm,
    aim: Aim,
    kind: CaseKind,
    rng: random.Random,
    rich: bool = False,
    first: Sequence[Variation] = (),
) -> _PricedCase | None:
    """A case for the aim, under the variations `first`. None if it would be too large.

    It is drawn again if its random attributes make it far larger than the aim needs.
    """
    form = subject.form
    drawn = []
    for _ in range(_ATTEMPTS):
        point = draw(form, aim, subject.dtypes, rng, rich)
        drawn.append((*_written(form, point), point))
        if drawn[-1][0] <= 50_000 + 8 * math.prod(point.settings[role] for role in point.aimed):
            break
    work, program, point = min(drawn, key=lambda attempt: attempt[0])
    if work > _MOST_WORK:
        return None
    chosen = list(first)
    if rich and rng.random() < 0.4:
        others = [variation for variation in subject.variations if variation not in first]
        chosen += rng.choices(others, [variation.weight for variation in others])

    build = partial(_build, program, chosen, bool(first), point.seed)
    label = " ".join(filter(None, (form.name, str(aim), *(variation.label for variation in first))))
    case = SweepCase(program.ops, point.dtype, subject.family.kind or kind, build, label)
    return _PricedCase(case, 1 + work / FEATURES[form.dialect].case_cost)


def _build(program: Program, chosen: Sequence[Variation], needed: bool, seed: int) -> Program | None:
    # Copy the tensors: they cache their values, and thousands of streams each hold their last case.
    own = replace(program, inputs={name: replace(tensor) for name, tensor in program.inputs.items()})
    changed = varied(own, chosen, random.Random(seed)) if chosen else own
    return changed if needed else changed or own


def example(form: Form, dtype: str, rng: random.Random) -> Program:
    """A small call with ordinary values."""
    return _written(form, draw(form, Aim(dtype=dtype), [dtype], rng, rich=False))[1]


def _written(form: Form, point: Point) -> tuple[int, Program]:
    """The Program, whose values are still recipes, and about how many elements checking it will handle."""
    draft = Draft(form.dialect, form.op, point, form.opset)
    form.write(draft)
    program = draft.program()
    extents = sorted(point.settings[role] for role in form.roles)
    return max(program.elements, draft.work, math.prod(extents[-2:]), math.prod(extents) // 16), program
