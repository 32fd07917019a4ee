"""Cases made from existing calls: PyTorch's OpInfo samples, ONNX's node tests, or a user's model."""

from __future__ import annotations

import functools
import time
from collections.abc import Collection, Iterator
from itertools import takewhile

from ..._backends.check import OutOfTime
from ..._dialects.vocabulary import vocabulary
from ..._program import Program
from ..case import CaseSource, Selection, SweepCase
from . import like, rounds
from .cache import SampleCache
from .sample import BorrowedSample

__all__ = ["STANDARD", "installed", "of_model", "samples"]

_LATE = "The time ran out while operator samples were collected, once for this release. Give it more --time."

_cache_of = functools.cache(SampleCache)


STANDARD = CaseSource(
    "standard", lambda _: iter(()), lambda dialect: vocabulary(dialect).standard_operators()
)
"""No cases, but the name of every operator that there may be samples of, known without collecting them."""


def _awaited(cached: SampleCache, deadline: float) -> Iterator[list[BorrowedSample]]:
    for part in cached.parts():
        if part is not None:
            yield part
        elif time.monotonic() > deadline:
            cached.problems.append(_LATE)
            raise OutOfTime
        else:
            time.sleep(0.05)


def samples(dialect: str, deadline: float) -> Iterator[BorrowedSample]:
    """All samples of the installed PyTorch or onnx. Raises OutOfTime if collecting them takes too long."""
    return (sample for part in _awaited(_cache_of(dialect), deadline) for sample in part)


def installed(dialect: str, deadline: float, patient: bool, described: Collection[str]) -> CaseSource:
    """The cases from the samples of PyTorch or onnx. It starts collecting those that are not cached.

    A `patient` source waits for them, so that its cases keep their places in the plan. Otherwise the other
    sources go first, and the same cases come later. The `described` operators have families too.
    """
    cached = _cache_of(dialect)
    cached.problems[:] = [each for each in cached.problems if each != _LATE]  # that was an earlier sweep's

    def cases(selection: Selection) -> Iterator[SweepCase]:
        parts = _awaited(cached, deadline) if patient else cached.parts()
        return rounds.cases(selection, parts, "borrowed", described)

    def collected(_: str) -> set[str]:
        return {
            sample.op
            for part in takewhile(lambda part: part is not None, cached.parts())
            for sample in part or ()
        }

    return CaseSource("borrowed", cases, collected, cached.problems)


def of_model(model: Program) -> CaseSource:
    """A model's own distinct calls, and variations of them."""
    found = list(like.samples_of(model))
    return CaseSource(
        "model",
        lambda selection: rounds.cases(selection, [found], "model"),
        lambda dialect: {sample.op for sample in found if dialect == model.dialect},
    )
