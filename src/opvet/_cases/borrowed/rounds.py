"""From samples to cases: every operator once as it came, then round after round of variations."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from ..._program import Program, dtypes
from ..case import Case, Kind, Selection
from ..variations import Varying, variations, varied
from .sample import Sample

_PAIRED = 0.4  # the share of cases that get a second variation: many faults need two conditions
_RETYPED = 0.3  # and of those, whatever their kind, that get another dtype
_NO_CASE = Case((), "", Kind.PLAIN, lambda: None)


def cases(selection: Selection, parts: Iterable[Sequence[Sample] | None], name: str) -> Iterator[Case]:
    """`name` keeps two sources' dice apart. A part that is None is not there yet, and gives up its turn."""
    by_operator: dict[str, list[Sample]] = {}
    for part in parts:
        if part is None:
            yield _NO_CASE
        for sample in part or ():
            if selection.wants_op(sample.op) and any(
                map(selection.wants_dtype, (sample.dtype, *sample.dtypes))
            ):
                if sample.op not in by_operator:
                    by_operator[sample.op] = [sample]
                    yield _case(selection, sample, (), selection.random(name, sample.op, "first"))
                else:
                    by_operator[sample.op].append(sample)
    streams = [
        _of_operator(selection, samples, selection.random(name, op)) for op, samples in by_operator.items()
    ]
    yield from map(next, itertools.cycle(streams))


def _of_operator(selection: Selection, samples: Sequence[Sample], dice: random.Random) -> Iterator[Case]:
    """Endless. The samples not yet run as they came take every third turn."""
    known = variations(selection.dialect)
    weights = [varying.weight for varying in known]
    unrun = list(samples[:0:-1])
    turns = itertools.count()
    while True:
        # Each variation once, the weighty ones early and the light ones not always; then as many by chance.
        deck = [varying for varying in known if dice.random() < varying.weight]
        deck.sort(key=lambda varying: dice.random() / varying.weight)
        for first in deck + dice.choices(known, weights, k=len(deck)):
            if next(turns) % 3 == 2 and unrun:
                yield _case(selection, unrun.pop(), (), dice)
            chosen = [first]
            if dice.random() < _PAIRED:
                chosen += dice.choices(known, weights)
            sample = samples[min(dice.randrange(len(samples)), dice.randrange(len(samples)))]
            yield _case(selection, sample, chosen, dice)


def _case(selection: Selection, sample: Sample, chosen: Sequence[Varying], dice: random.Random) -> Case:
    others = [dtype for dtype in sample.dtypes if dtype != sample.dtype and selection.wants_dtype(dtype)]
    if any(varying.kind is Kind.BACKWARD for varying in chosen):
        others = [dtype for dtype in others if dtypes.is_float(dtype)] or others
    retyped = any(varying.retypes for varying in chosen) or (bool(chosen) and dice.random() < _RETYPED)
    dtype = sample.dtype
    if others and (retyped or not selection.wants_dtype(dtype)):
        dtype = dice.choice(others + [other for other in others if other in ("float16", "bfloat16")])
    kind = chosen[0].kind if chosen else Kind.PLAIN
    label = ", ".join(dict.fromkeys(varying.label for varying in chosen))
    return Case(
        (sample.op,), dtype, kind, partial(_build, sample, chosen, dtype, dice.getrandbits(48)), label
    )


def _build(sample: Sample, chosen: Sequence[Varying], dtype: str, seed: int) -> Program | None:
    if sample.program is None or (chosen and chosen[0].retypes and dtype == sample.dtype):
        return None
    kept = [varying for varying in chosen if not varying.retypes or dtype != sample.dtype]
    return varied(sample.program, kept, random.Random(seed), dtype if dtype != sample.dtype else None)
