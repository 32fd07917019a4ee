"""Turn samples into cases: first one unchanged call of each operator, then a covering design for each."""

from __future__ import annotations

import random
from collections.abc import Collection, Iterable, Iterator, Sequence

from ..._dialects import Tag, Trait, dialect, operator_named
from ..._dialects.vocabulary import vocabulary
from ..case import CaseKind, Selection, SweepCase, no_case
from ..schedule import interleave
from ..variations import preconditions
from .paired import PairedSamples, unchanged
from .sample import BorrowedSample

_NO_CASE = SweepCase((), "", CaseKind.PLAIN, no_case)
_UNCHANGED_SHARE = 0.2  # beside 1 for the design, until each sample has run as it is
_DESCRIBED_SHARE = 0.2
_OWN_KERNEL = 1.7  # a factor on the share, as are the next two
_COMPOSITE = 0.65
_COMPOSITE_COPY = 0.3
_LESSER_SHARE = 0.25
_RARER = Tag.ON_LISTS | Tag.SPECIAL_FUNCTION | Tag.CONDITIONED | Tag.RIGID


def cases(
    selection: Selection,
    parts: Iterable[Sequence[BorrowedSample] | None],
    name: str,
    described: Collection[str] = (),
) -> Iterator[SweepCase]:
    """`name` goes into the seeds. A part that is None is still being collected, and gives an empty case.

    The `described` operators have families too, so they come later and less often.
    """
    by_operator: dict[str, list[BorrowedSample]] = {}
    for part in parts:
        if part is None:
            yield _NO_CASE
        for sample in part or ():
            if selection.wants_op(sample.op) and any(
                map(selection.wants_dtype, (sample.dtype, *sample.dtypes))
            ):
                by_operator.setdefault(sample.op, []).append(sample)
                if len(by_operator[sample.op]) == 1 and sample.op not in described:
                    yield unchanged(selection, sample, selection.random(name, sample.op, "first"))
    yield from interleave(
        (
            _DESCRIBED_SHARE if op in described else share_of(samples[0]) * _novelty(samples[0]),
            _of_operator(selection, samples, op not in described, selection.random(name, op)),
        )
        for op, samples in by_operator.items()
    )


def share_of(sample: BorrowedSample) -> float:
    """Less for an operator that computes nothing or has no operand, and for the long lists of rare ones."""
    program = sample.program
    if not program or not program.inputs or dialect(program.dialect).gives_views(program.nodes[0]):
        return _LESSER_SHARE
    return 2 * _LESSER_SHARE if operator_named(sample.op).tags & _RARER else 1


def _novelty(sample: BorrowedSample) -> float:
    """Less for an operator that is made of others, since their own cases meet the same kernels."""
    program = sample.program
    if not program or vocabulary(program.dialect).has_own_kernel(sample.op):
        return 1 if operator_named(sample.op).tags & _RARER else _OWN_KERNEL
    return _COMPOSITE_COPY if preconditions.all_have(program, Trait.EXACT) else _COMPOSITE


def _of_operator(
    selection: Selection, samples: Sequence[BorrowedSample], begun: bool, rng: random.Random
) -> Iterator[SweepCase]:
    """Endless cases of one operator. If it has `begun`, its first sample has run."""
    unrun = (unchanged(selection, sample, rng) for sample in samples[begun:])
    yield from interleave(((_UNCHANGED_SHARE, unrun), (1, PairedSamples(selection, samples, rng).cases())))
