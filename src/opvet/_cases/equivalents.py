"""Equivalent calls: a case that has just passed, in other layouts, in place, or with `out=`.

They must give the results that were just judged, so most need neither the reference nor the judge.
The plan lacks them, and only a timed sweep has them.
"""

from __future__ import annotations

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._backends import Description
from .._backends.check import Checker, Lost, OutOfTime, after_error
from .._dialects import FEATURES, Evaluation, Tag, dialect, has_tag
from .._dialects.contract import Outline
from .._judge import Outcome, Symptom, Verdict
from .._program import GRADIENT, Layout, Program, edits, roles
from .case import CaseKind
from .variations import layouts, preconditions

MOST_EQUIVALENTS = 4  # of one case
_MOST_ELEMENTS = 1 << 16  # of its inputs and results together
_FEW_ELEMENTS = 1 << 12  # a larger case gets half as many
_USUAL_VIEWS = ("channels-last", "transposed")
_MOST_LEFT_OUT = 16  # cases in a row


class Equivalent(NamedTuple):
    """One equivalent call, with its outcome. That is None if the reference refuses the call."""

    kind: CaseKind
    program: Program
    outcome: Outcome | None


Followed = tuple[Outcome | None, list[Equivalent]]
"""A case's outcome, and its equivalents."""


def has_equivalents(backend: Description) -> bool:
    """Whether they are cheap there. A compiler would build a kernel for each."""
    return FEATURES[backend.dialect].has_strides and not (backend.fuses or backend.lowers or backend.pack > 1)


def check_with_equivalents(
    checker: Checker, programs: Sequence[Program], seeds: Sequence[str]
) -> list[Followed]:
    """Check the cases, and then the equivalents of those that have passed and have a seed."""
    checked: list[Followed] = [(outcome, []) for outcome in checker.check_all(programs)]
    calls: list[tuple[int, CaseKind, Program, Outcome]] = []
    for at, (program, (outcome, own), seed) in enumerate(zip(programs, checked, seeds, strict=True)):
        try:
            if seed and outcome:
                calls += [(at, *call) for call in equivalents(program, outcome, random.Random(seed))]
        except Exception as error:
            own.append(Equivalent(CaseKind.LAYOUT, program, after_error(error)))
    try:
        found = checker.check_against([(program, known) for _, _, program, known in calls]) if calls else []
    except Lost:
        raise
    except OutOfTime:  # what the cases themselves have shown is still to be reported
        return checked
    for (at, kind, program, _), outcome in zip(calls, found, strict=True):
        checked[at][1].append(Equivalent(kind, program, outcome))
    return checked


def equivalents(
    program: Program, outcome: Outcome, rng: random.Random
) -> Iterator[tuple[CaseKind, Program, Outcome]]:
    """Each distinct call, with the outcome that it has if its results are those of the case."""
    if outcome.verdict is not Verdict.OK or not outcome.expected or not _is_free_of_layout(program):
        return
    if (elements := program.elements + outcome.expected.elements) > _MOST_ELEMENTS:
        return
    program = program.without_earlier()
    kernels = [(CaseKind.LAYOUT, program, outcome), *_other_kernels(program, outcome, rng)]
    seen = {(CaseKind.LAYOUT, _layouts_of(program))}
    turns = [*kernels, *[kernels[0]] * (MOST_EQUIVALENTS - 1 - len(kernels) // 2)][:MOST_EQUIVALENTS]
    for kind, call, known in turns if elements <= _FEW_ELEMENTS else rng.sample(turns, 2):
        call = _laid_out_anew(call, rng)
        if (key := (kind, _layouts_of(call))) not in seen:
            seen.add(key)
            yield kind, call, known


def _is_free_of_layout(program: Program) -> bool:
    """Whether it is one call whose results follow from its operands' values alone."""
    calls = [node for node in program.nodes if node.op != GRADIENT]
    if len(calls) > 1 or has_tag(program, Tag.ADDRESSES_STORAGE | Tag.LIE_ALIKE) or not program.inputs:
        return False
    if dialect(program.dialect).gives_views(calls[0]) and not preconditions.written_inputs(program):
        return False
    # A journal could not hold private values, nor make the call again when the sweep is resumed.
    return not any(each.layout.block or each.repeat or each.private for each in program.inputs.values())


def _layouts_of(program: Program) -> tuple[Layout, ...]:
    return tuple(tensor.layout for tensor in program.inputs.values())


def _other_kernels(
    program: Program, outcome: Outcome, rng: random.Random
) -> Iterator[tuple[CaseKind, Program, Outcome]]:
    """The in-place and `out=` forms, if their targets can hold the results as they are."""
    from .variations import aten_forms  # imports PyTorch, which a dialect with strides has loaded

    assert outcome.expected
    values, results = outcome.expected.values, program.nodes[-1].outputs
    if tuple(values) != results:
        return
    shapes, types = {k: v.data.shape for k, v in values.items()}, {k: v.dtype for k, v in values.items()}
    forms = {
        CaseKind.IN_PLACE: aten_forms.in_place(program, rng),
        CaseKind.OUT: aten_forms.into_out(program, rng, Outline(shapes, types, 1)),
    }
    for kind, call in forms.items():
        if call is None:
            continue
        written = preconditions.written_inputs(call)
        targets = [name for _, name in roles.slots(call.nodes[-1]) if name in written]
        if [(call.inputs[name].shape, call.inputs[name].dtype) for name in targets] != [
            (shapes[name], types[name]) for name in results
        ]:
            continue
        holds = dict(zip(targets, results, strict=True))
        names = {name: name for name in call.outputs} | {
            key: holds[key] for key in call.inputs if key in holds
        }
        expected = Evaluation({key: values[name] for key, name in names.items()})
        actual = {key: outcome.actual[name] for key, name in names.items()}
        yield kind, call, outcome.changed(expected=expected, actual=actual)


def _laid_out_anew(program: Program, rng: random.Random) -> Program:
    """With no view, the views of real models, one view, or a view for most operands. The values stay."""
    free = {name: x for name, x in program.inputs.items() if x.size and not x.layout.broadcast}
    chosen, roll = dict.fromkeys(free, Layout()), rng.random()
    if roll < 0.15:
        pass
    elif roll < 0.35:
        for name in rng.choice([list(free), list(free)[:1]]):
            view = next((kind for kind in _USUAL_VIEWS if kind in layouts.possible(free[name].shape)), "")
            chosen[name] = layouts.layout_of(view, free[name].shape, rng)
    else:
        names = rng.sample(list(free), min(len(free), 1 if roll < 0.6 else 4))
        chosen |= {name: layouts.any_layout(free[name], rng, overlapping=False) for name in names}
    changed = {name: free[name].in_layout(new) for name, new in chosen.items() if new != free[name].layout}
    return edits.with_inputs(program, changed)


class Rests:
    """Leaves out the equivalents of more and more cases of an operator, as long as they keep failing.

    One fault would otherwise fill the queue with its cases. After a death or a hang, which cost far more,
    the operator gets none.
    """

    def __init__(self) -> None:
        self._faults: Counter[tuple[str, ...]] = Counter()
        self._left: defaultdict[tuple[str, ...], float] = defaultdict(float)

    def is_resting(self, program: Program) -> bool:
        """Ask once for each case."""
        if resting := self._left[program.ops] > 0:
            self._left[program.ops] -= 1
        return resting

    def note(self, program: Program, found: Sequence[Equivalent]) -> None:
        """Count what became of a case's equivalents."""
        faulty = [each.outcome for each in found if each.outcome and each.outcome.verdict.faulty]
        if faulty:
            self._faults[program.ops] += 1
            fatal = any(outcome.symptom in (Symptom.DIED, Symptom.HUNG) for outcome in faulty)
            rest = math.inf if fatal else min(2 ** self._faults[program.ops], _MOST_LEFT_OUT)
            self._left[program.ops] = max(self._left[program.ops], rest)
