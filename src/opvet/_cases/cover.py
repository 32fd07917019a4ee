"""From families to cases: every kind of trigger on every form, each getting its share of any prefix."""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count

from .._program import Program
from .aims import MUCH_USED, STRATEGIES, Aim, Strategy, opening_aims
from .case import Case, CaseKind, CaseSource, Selection
from .draft import Draft, Point
from .form import Family, Form
from .points import draw
from .schedule import interleave
from .variations import Variation, variations, varied

# How many elements cost as much as the fixed part of a case, which for ONNX includes loading a model.
_ELEMENTS_A_CASE = {"aten": 50_000, "onnx": 100_000}
_MOST_WORK = 1 << 25
_ATTEMPTS = 5
_OPENING_SHARE = 2
_VARIATION_SHARE = 0.05  # of a form's weight, for each unit of a variation's own
_FAVOURED = {CaseKind.IN_PLACE: 2.5}  # few forms have it, and the others spend nothing on it
_SATURATION = 100  # cases of one form, after which the next is worth half as much


@dataclass(frozen=True)
class _PricedCase:
    case: Case
    cost: float  # in small cases
    staleness: float = 1


@dataclass(frozen=True)
class _SelectedForm:
    """A form as one run covers it."""

    form: Form
    dtypes: Sequence[str]
    selection: Selection
    family: Family

    def rng(self, strategy: str) -> random.Random:
        return self.selection.random(self.form.op, self.form.name, self.form.dtypes[0], strategy)


def source(name: str, families: Sequence[Family]) -> CaseSource:
    def operators(dialect: str) -> set[str]:
        return {form.operator for family in families for form in family.forms if form.dialect == dialect}

    return CaseSource(name, partial(_cases, families), operators)


def _cases(families: Sequence[Family], selection: Selection) -> Iterator[Case]:
    subjects = [
        _SelectedForm(form, dtypes, selection, family)
        for family in families
        for form in family.forms
        if form.dialect == selection.dialect
        and selection.wants_op(form.operator)
        and (dtypes := [dtype for dtype in form.dtypes if selection.wants_dtype(dtype)])
    ]
    subjects.sort(key=lambda subject: -subject.form.weight)
    strategies = interleave((strategy for subject in subjects for strategy in _streams(subject)), _price)
    for priced in interleave(((_OPENING_SHARE, _opening(subjects)), (1, strategies))):
        yield priced.case


def _price(priced: _PricedCase) -> float:
    return priced.cost * priced.staleness


def _opening(subjects: Sequence[_SelectedForm]) -> Iterator[_PricedCase]:
    """However short the run, each operator is tried before the light ones have earned a turn."""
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
    form = subject.form
    taken = count()

    def saturating(strategy: Iterator[_PricedCase]) -> Iterator[_PricedCase]:
        """The longer a run, the more of it goes to the lighter forms."""
        return (_PricedCase(priced.case, priced.cost, 1 + next(taken) / _SATURATION) for priced in strategy)

    for name, strategy in STRATEGIES.items():
        if share := strategy.share(form) * subject.family.shares.get(name, 1):
            yield form.weight * share, saturating(_aimed_stream(subject, name, strategy))
    for variation in _variations(form.dialect, subject.family.without):
        yield (
            form.weight * _VARIATION_SHARE * variation.weight * _FAVOURED.get(variation.kind, 1),
            saturating(_varied_stream(subject, variation)),
        )


@cache
def _variations(dialect: str, without: frozenset[CaseKind]) -> list[Variation]:
    """Those for the kinds of trigger that a form does not describe itself."""
    described = {strategy.kind for strategy in STRATEGIES.values()} | without
    return [variation for variation in variations(dialect) if variation.kind not in described]


def _varied_stream(subject: _SelectedForm, variation: Variation) -> Iterator[_PricedCase]:
    rng = subject.rng(variation.label)
    layouts = [
        other
        for other in _variations(subject.form.dialect, subject.family.without)
        if other.kind is CaseKind.LAYOUT
    ]
    other_kernel = variation.kind in (
        CaseKind.BACKWARD,
        CaseKind.IN_PLACE,
    )  # which reads strides in a way of its own
    for done in count():
        views = rng.choices(layouts, [other.weight for other in layouts]) if other_kernel and done % 2 else []
        if priced := _priced(subject, Aim(), variation.kind, rng, done % 3 == 2, (variation, *views)):
            yield priced


def _aimed_stream(subject: _SelectedForm, name: str, strategy: Strategy) -> Iterator[_PricedCase]:
    """The first pass mostly changes little besides what it aims at. Later ones leave more to the dice."""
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
    """A case for the aim, redrawn if its attributes make it far larger than its extents call for."""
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
        others = [
            variation
            for variation in _variations(form.dialect, subject.family.without)
            if variation not in first
        ]
        chosen += rng.choices(others, [variation.weight for variation in others])

    def build() -> Program | None:
        # A tensor keeps its values once they are built, and each of thousands of lanes its latest case.
        own = replace(program, inputs={name: replace(tensor) for name, tensor in program.inputs.items()})
        changed = varied(own, chosen, random.Random(point.seed)) if chosen else own
        return changed if first else changed or own

    label = " ".join(filter(None, (form.name, str(aim), *(variation.label for variation in first))))
    case = Case(program.ops, point.dtype, subject.family.kind or kind, build, label)
    return _PricedCase(case, 1 + work / _ELEMENTS_A_CASE[form.dialect])


def example(form: Form, dtype: str, rng: random.Random) -> Program:
    """A small call with ordinary values."""
    return _written(form, draw(form, Aim(dtype=dtype), [dtype], rng, rich=False))[1]


def _written(form: Form, point: Point) -> tuple[int, Program]:
    """The Program, whose values are still recipes, and about how many elements checking it will handle."""
    draft = Draft(form.op, point, form.opset)
    form.write(draft)
    program = draft.program()
    extents = sorted(point.settings[role] for role in form.roles)
    return max(program.elements, draft.work, math.prod(extents[-2:]), math.prod(extents) // 16), program
