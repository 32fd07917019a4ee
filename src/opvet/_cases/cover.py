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
from .aims import LANES, MUCH_USED, Aim, Lane, first_looks
from .case import Case, Kind, Selection, Source
from .draft import Draft, Point
from .form import Family, Form
from .points import draw
from .schedule import interleave
from .variations import Varying, variations, varied

# How many elements cost as much as the fixed part of a case, which for ONNX includes loading a model.
_ELEMENTS_A_CASE = {"aten": 50_000, "onnx": 100_000}
_MOST_WORK = 1 << 25
_ATTEMPTS = 5
_OPENING_SHARE = 2
_VARIATION_SHARE = 0.05  # of a form's weight, for each unit of a variation's own
_FAVOURED = {Kind.IN_PLACE: 2.5}  # few forms have it, and the others spend nothing on it
_SATURATION = 100  # cases of one form, after which the next is worth half as much


@dataclass(frozen=True)
class _Priced:
    case: Case
    cost: float  # in small cases
    staleness: float = 1


@dataclass(frozen=True)
class _Subject:
    """A form as one run covers it."""

    form: Form
    dtypes: Sequence[str]
    selection: Selection
    family: Family

    def dice(self, lane: str) -> random.Random:
        return self.selection.random(self.form.op, self.form.name, self.form.dtypes[0], lane)


def source(name: str, families: Sequence[Family]) -> Source:
    def operators(dialect: str) -> set[str]:
        return {form.operator for family in families for form in family.forms if form.dialect == dialect}

    return Source(name, partial(_cases, families), operators)


def _cases(families: Sequence[Family], selection: Selection) -> Iterator[Case]:
    subjects = [
        _Subject(form, dtypes, selection, family)
        for family in families
        for form in family.forms
        if form.dialect == selection.dialect
        and selection.wants_op(form.operator)
        and (dtypes := [dtype for dtype in form.dtypes if selection.wants_dtype(dtype)])
    ]
    subjects.sort(key=lambda subject: -subject.form.weight)
    lanes = interleave((lane for subject in subjects for lane in _lanes(subject)), _price)
    for priced in interleave(((_OPENING_SHARE, _opening(subjects)), (1, lanes))):
        yield priced.case


def _price(priced: _Priced) -> float:
    return priced.cost * priced.staleness


def _opening(subjects: Sequence[_Subject]) -> Iterator[_Priced]:
    """However short the run, each operator is tried before the light ones have earned a turn."""
    seen: Counter[str] = Counter()
    looks = []
    for subject in subjects:
        dice, operator = subject.dice("opening"), subject.form.operator
        aims = first_looks(subject.form, subject.dtypes[0], dice)
        later = seen[operator] > 0 and subject.form.weight < MUCH_USED
        for aim in aims:
            looks.append(((aim is aims[-1] and len(aims) > 1) + later, subject, aim, dice))
        seen[operator] += 1
    for _, subject, aim, dice in sorted(looks, key=lambda look: look[0]):
        if priced := _priced(subject, aim, Kind.VALUES if aim.value_class else Kind.REMAINDER, dice):
            yield priced


def _lanes(subject: _Subject) -> Iterator[tuple[float, Iterator[_Priced]]]:
    form = subject.form
    taken = count()

    def saturating(lane: Iterator[_Priced]) -> Iterator[_Priced]:
        """The longer a run, the more of it goes to the lighter forms."""
        return (_Priced(priced.case, priced.cost, 1 + next(taken) / _SATURATION) for priced in lane)

    for name, lane in LANES.items():
        if share := lane.share(form) * subject.family.lanes.get(name, 1):
            yield form.weight * share, saturating(_lane(subject, name, lane))
    for varying in _variations(form.dialect, subject.family.without):
        yield (
            form.weight * _VARIATION_SHARE * varying.weight * _FAVOURED.get(varying.kind, 1),
            saturating(_varied_lane(subject, varying)),
        )


@cache
def _variations(dialect: str, without: frozenset[Kind]) -> list[Varying]:
    """Those for the kinds of trigger that a form does not describe itself."""
    described = {lane.kind for lane in LANES.values()} | without
    return [varying for varying in variations(dialect) if varying.kind not in described]


def _varied_lane(subject: _Subject, varying: Varying) -> Iterator[_Priced]:
    dice = subject.dice(varying.label)
    layouts = [
        other
        for other in _variations(subject.form.dialect, subject.family.without)
        if other.kind is Kind.LAYOUT
    ]
    other_kernel = varying.kind in (Kind.BACKWARD, Kind.IN_PLACE)  # which reads strides in a way of its own
    for done in count():
        views = (
            dice.choices(layouts, [other.weight for other in layouts]) if other_kernel and done % 2 else []
        )
        if priced := _priced(subject, Aim(), varying.kind, dice, done % 3 == 2, (varying, *views)):
            yield priced


def _lane(subject: _Subject, name: str, lane: Lane) -> Iterator[_Priced]:
    """The first pass mostly changes little besides what it aims at. Later ones leave more to the dice."""
    dice = subject.dice(name)
    for done in count():
        idle = True
        for aim in lane.aims(subject.form, subject.dtypes, dice):
            if priced := _priced(subject, aim, lane.kind, dice, rich=done > 0 or dice.random() < 0.3):
                idle = False
                yield priced
        if idle or done + 1 >= lane.passes:
            return


def _priced(
    subject: _Subject,
    aim: Aim,
    kind: Kind,
    dice: random.Random,
    rich: bool = False,
    first: Sequence[Varying] = (),
) -> _Priced | None:
    """A case for the aim, redrawn if its attributes make it far larger than its extents call for."""
    form = subject.form
    drawn = []
    for _ in range(_ATTEMPTS):
        point = draw(form, aim, subject.dtypes, dice, rich)
        drawn.append((*_written(form, point), point))
        if drawn[-1][0] <= 50_000 + 8 * math.prod(point.settings[role] for role in point.aimed):
            break
    work, program, point = min(drawn, key=lambda attempt: attempt[0])
    if work > _MOST_WORK:
        return None
    chosen = list(first)
    if rich and dice.random() < 0.4:
        others = [
            varying for varying in _variations(form.dialect, subject.family.without) if varying not in first
        ]
        chosen += dice.choices(others, [varying.weight for varying in others])

    def build() -> Program | None:
        # A tensor keeps its values once they are built, and each of thousands of lanes its latest case.
        own = replace(program, inputs={name: replace(tensor) for name, tensor in program.inputs.items()})
        changed = varied(own, chosen, random.Random(point.seed)) if chosen else own
        return changed if first else changed or own

    label = " ".join(filter(None, (form.name, str(aim), *(varying.label for varying in first))))
    case = Case(program.ops, point.dtype, subject.family.kind or kind, build, label)
    return _Priced(case, 1 + work / _ELEMENTS_A_CASE[form.dialect])


def example(form: Form, dtype: str, dice: random.Random) -> Program:
    """A small call with ordinary values."""
    return _written(form, draw(form, Aim(dtype=dtype), [dtype], dice, rich=False))[1]


def _written(form: Form, point: Point) -> tuple[int, Program]:
    """The Program, whose values are still recipes, and about how many elements checking it will handle."""
    draft = Draft(form.op, point, form.opset)
    form.write(draft)
    program = draft.program()
    extents = sorted(point.settings[role] for role in form.roles)
    return max(program.elements, draft.work, math.prod(extents[-2:]), math.prod(extents) // 16), program
