"""Turn families into cases.

Most of a form's cases come from a covering design for each of its kernels, and are unusual in many ways at
once. The others come from a stream for each strategy and each variation, and are unusual in one or two. The
streams are interleaved by weight, so a sweep of any length tries all kinds of trigger.
"""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from typing import Any

from .._dialects import FEATURES
from .._program import Program
from . import factors
from .aims import LONG_LIMITS, MUCH_USED, STRATEGIES, Aim, Strategy, opening_aims
from .case import CaseKind, CaseSource, Change, Selection, SweepCase
from .design import Design
from .draft import Draft, Point
from .factors import KERNELS
from .form import Family, Form
from .paired import PairedAims
from .points import draw
from .schedule import interleave
from .variations import Variation, calls, variations

_MOST_WORK = 1 << 25
_ATTEMPTS = 5
_MOST_MISSES = 4  # cases in a row without the kernel that their design is for
_OPENING_SHARE = 3
_MOST_OPENING_COST = 12
_MOST_PAIRED_WORK = 600_000  # a larger case would cost as much as a dozen that meet more pairs
_PAIRED_SHARE = 3.2  # of a form's weight, beside the shares of the strategies
_BACKWARD_WORK = 3  # its forward pass runs once to build the case, and again in each run
_VARIATION_SHARE = 0.02  # of a form's weight, for a variation of weight 1
_USE = 0.65  # the power of a form's weight; an operator that is used less was also tested less by others
# By their numbers, the cases of each forward design that are sure to follow earlier calls.
_AFTER_OTHERS = {**dict.fromkeys((2, 7, 12), calls.after_a_near_twin), 5: calls.repeated}
_SATURATION = 400  # cases of one form, after which the next is worth half as much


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
        """The variations for the kinds of trigger that no strategy aims at, and that are no kernel."""
        left_out = {*(strategy.kind for strategy in STRATEGIES.values()), *KERNELS, *self.family.without}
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
        later = seen[operator] > 0 and subject.form.weight < MUCH_USED
        opening += [
            (turn + later, subject, aim, rng) for turn, aim in opening_aims(subject.form, subject.dtypes, rng)
        ]
        seen[operator] += 1
    for _, subject, aim, rng in sorted(opening, key=lambda entry: entry[0]):
        long = LONG_LIMITS[0] in aim.settings.values()
        kind = CaseKind.VALUES if aim.value_class else CaseKind.EXTENT if long else CaseKind.REMAINDER
        if (priced := _priced(subject, aim, kind, rng)) and priced.cost <= _MOST_OPENING_COST:
            yield priced


def _streams(subject: _SelectedForm) -> Iterator[tuple[float, Iterator[_PricedCase]]]:
    """All the streams of one form, each with its weight."""
    form = subject.form
    taken = count()
    weight = form.weight**_USE

    def staler(priced: _PricedCase) -> _PricedCase:
        return _PricedCase(priced.case, priced.cost, 1 + next(taken) / _SATURATION)

    def saturating(strategy: Iterator[_PricedCase]) -> Iterator[_PricedCase]:
        """Make each further case of this form cost more, so a long sweep moves on to other forms."""
        return map(staler, strategy)  # a generator would keep its last case, and there are thousands

    for name, strategy in STRATEGIES.items():
        if share := strategy.share(form) * subject.family.shares.get(name, 1):
            yield weight * share, saturating(_aimed_stream(subject, name, strategy))
    for variation in subject.variations:
        share = _VARIATION_SHARE * variation.weight
        yield weight * share, saturating(_varied_stream(subject, variation))
    paired = _PAIRED_SHARE * weight
    yield paired, saturating(_paired_stream(subject, None))
    for kernel in factors.kernels(form.dialect):
        if kernel.kind not in subject.family.without:
            share = factors.share_of_kernel(
                kernel, subject.selection, form.operator, subject.family.backward_kernels
            )
            yield paired * share, saturating(_paired_stream(subject, kernel))


def _paired_stream(subject: _SelectedForm, kernel: Variation | None) -> Iterator[_PricedCase]:
    """The covering design of a form's forward kernel, or of another. It ends if there is no such kernel."""
    form, family = subject.form, subject.family
    rng = subject.rng(f"pairs of {kernel and kernel.label}")
    design = Design(rng)
    aims = PairedAims(form, subject.dtypes, design, kernel.kind if kernel else None, family.long_extents)
    misses = 0
    for done in count():
        if not aims.dtypes or misses == _MOST_MISSES:
            return
        aim = aims.next()
        point = draw(form, aim, subject.dtypes, rng, rich=False)
        work, program = _written(form, point)
        work *= _BACKWARD_WORK if kernel and kernel.kind is CaseKind.BACKWARD else 1
        views = factors.layout_changes(design, program, kernel, family.usual_views)
        sure = None if kernel else _AFTER_OTHERS.get(done)
        changes = [*views, *factors.extra_changes(design, form.dialect, family.without, sure)]
        aims.end_case(aim.value_class)
        misses = misses + 1 if kernel and not factors.has_kernel(kernel, program) else 0
        if misses or work > _MOST_PAIRED_WORK:
            continue
        steps: list[tuple[Change, bool]] = [(kernel, True)] if kernel else []
        steps += [(change, False) for _, change in changes]
        unusual = {key: value for key, value in aim.settings.items() if value != _default(form, key)}
        words = (form.name, Aim(unusual, "", point.value_class), kernel and kernel.label)
        label = " ".join(map(str, filter(None, (*words, *(word for word, _ in changes))))).strip()
        kind = family.kind or (kernel.kind if kernel else _kind_of(form, point, unusual, bool(views), rng))
        case = SweepCase(program.ops, point.dtype, kind, partial(_build, program, steps, point.seed), label)
        yield _PricedCase(case, 1 + work / FEATURES[form.dialect].case_cost)


def _default(form: Form, key: str) -> object:
    return form.attributes[key][0] if key in form.attributes else None


def _kind_of(form: Form, point: Point, unusual: Collection[str], views: bool, rng: random.Random) -> CaseKind:
    """One of the kinds of trigger that a case has, under which the report counts it."""
    longest = max((point.settings[role] for role in point.aimed), default=0)
    present = {
        CaseKind.EXTENT: longest > 1024,
        CaseKind.REMAINDER: 1 < longest <= 1024,
        CaseKind.ATTRIBUTE: any(key in form.attributes for key in unusual),
        CaseKind.VALUES: point.value_class,
        CaseKind.DTYPE: point.dtype != form.dtypes[0],
        CaseKind.LAYOUT: views,
    }
    return rng.choice([kind for kind, holds in present.items() if holds] or [CaseKind.PLAIN])


def _varied_stream(subject: _SelectedForm, variation: Variation) -> Iterator[_PricedCase]:
    """Random calls of a form under one variation. It never ends."""
    rng = subject.rng(variation.label)
    drawn = (_priced(subject, Aim(), variation.kind, rng, done % 3 == 2, variation) for done in count())
    yield from filter(None, drawn)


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
    variation: Variation | None = None,
) -> _PricedCase | None:
    """A case for the aim, under the variation if there is one. None if it would be too large.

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
    steps = [(variation, True)] if variation else []
    label = " ".join(filter(None, (form.name, str(aim), variation.label if variation else "")))
    build = partial(_build, program, steps, point.seed)
    case = SweepCase(program.ops, point.dtype, subject.family.kind or kind, build, label)
    return _PricedCase(case, 1 + work / FEATURES[form.dialect].case_cost)


def _build(program: Program, steps: Sequence[tuple[Change, bool]], seed: int) -> Program | None:
    # Copy the tensors: they cache their values, and thousands of streams each hold their last case.
    own = replace(program, inputs={name: replace(tensor) for name, tensor in program.inputs.items()})
    return factors.changed(own, steps, seed) if steps else own


def example(form: Form, dtype: str, rng: random.Random, **attributes: Any) -> Program:
    """A small call with ordinary values. The attributes that are not given are random."""
    return _written(form, draw(form, Aim(attributes, dtype), [dtype], rng, rich=False))[1]


def _written(form: Form, point: Point) -> tuple[int, Program]:
    """The Program, whose values are still recipes, and about how many elements checking it will handle."""
    draft = Draft(form.dialect, form.op, point, form.opset)
    form.write(draft)
    program = draft.program()
    extents = sorted(point.settings[role] for role in form.roles)
    return max(program.elements, draft.work, math.prod(extents[-2:]), math.prod(extents) // 16), program
