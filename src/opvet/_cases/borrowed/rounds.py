"""Turn samples into cases: first one unchanged call of each operator, then rounds of variations."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from ..._program import Program, dtypes
from ..case import CaseKind, Selection, SweepCase, no_case
from ..variations import Variation, variations, varied
from .sample import BorrowedSample

_PAIRED = 0.4  # the share of cases that get a second variation: many faults need two conditions
_RETYPED = 0.3  # the share of varied cases that also get another dtype
_NO_CASE = SweepCase((), "", CaseKind.PLAIN, no_case)


def cases(
    selection: Selection, parts: Iterable[Sequence[BorrowedSample] | None], name: str
) -> Iterator[SweepCase]:
    """`name` goes into the seeds. A part that is None is still being collected, and gives an empty case."""
    by_operator: dict[str, list[BorrowedSample]] = {}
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


def _of_operator(
    selection: Selection, samples: Sequence[BorrowedSample], rng: random.Random
) -> Iterator[SweepCase]:
    """Endless variations of one operator's samples. The unchanged samples run in between, once each."""
    known = variations(selection.dialect)
    weights = [variation.weight for variation in known]
    unrun = list(samples[:0:-1])
    turns = itertools.count()
    while True:
        # First each variation once (one of low weight may be left out), then as many random ones.
        deck = [variation for variation in known if rng.random() < variation.weight]
        deck.sort(key=lambda variation: rng.random() / variation.weight)
        for first in deck + rng.choices(known, weights, k=len(deck)):
            if next(turns) % 3 == 2 and unrun:
                yield _case(selection, unrun.pop(), (), rng)
            chosen = [first]
            if rng.random() < _PAIRED:
                chosen += rng.choices(known, weights)
            sample = samples[min(rng.randrange(len(samples)), rng.randrange(len(samples)))]
            yield _case(selection, sample, chosen, rng)


def _case(
    selection: Selection, sample: BorrowedSample, chosen: Sequence[Variation], rng: random.Random
) -> SweepCase:
    others = [dtype for dtype in sample.dtypes if dtype != sample.dtype and selection.wants_dtype(dtype)]
    if any(variation.kind is CaseKind.BACKWARD for variation in chosen):
        others = [dtype for dtype in others if dtypes.is_float(dtype)] or others
    retyped = any(variation.retypes for variation in chosen) or (bool(chosen) and rng.random() < _RETYPED)
    dtype = sample.dtype
    if others and (retyped or not selection.wants_dtype(dtype)):
        dtype = rng.choice(others + [other for other in others if other in ("float16", "bfloat16")])
    kind = chosen[0].kind if chosen else CaseKind.PLAIN
    label = ", ".join(dict.fromkeys(variation.label for variation in chosen))
    return SweepCase(
        (sample.op,), dtype, kind, partial(_build, sample, chosen, dtype, rng.getrandbits(48)), label
    )


def _build(sample: BorrowedSample, chosen: Sequence[Variation], dtype: str, seed: int) -> Program | None:
    if sample.program is None or (chosen and chosen[0].retypes and dtype == sample.dtype):
        return None
    kept = [variation for variation in chosen if not variation.retypes or dtype != sample.dtype]
    return varied(sample.program, kept, random.Random(seed), dtype if dtype != sample.dtype else None)
