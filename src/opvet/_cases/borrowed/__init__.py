"""Breadth: valid calls from OpInfo, from ONNX's node tests or from a model, under the variations."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable, Iterator
from itertools import takewhile

from ..._backends.check import OutOfTime
from ..._program import Program
from ..case import Case, CaseSource, Selection
from . import like, rounds
from .cache import SampleCache
from .sample import BorrowedSample

__all__ = ["STANDARD", "installed", "of_model", "samples"]

_cache_of = functools.cache(SampleCache)


def _standard_operators(dialect: str) -> Iterable[str]:
    if dialect == "onnx":
        import onnx.defs

        return {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    import torch

    names = (name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names())
    return {name.replace("::", ".") for name in names if name.startswith("aten::")}


STANDARD = CaseSource("standard", lambda _: iter(()), _standard_operators)
"""No cases, but the name of every operator that there may be samples of, known without collecting them."""


def _awaited(cached: SampleCache, deadline: float) -> Iterator[list[BorrowedSample]]:
    for part in cached.parts():
        if part is not None:
            yield part
        elif time.monotonic() > deadline:
            raise OutOfTime
        else:
            time.sleep(0.05)


def samples(dialect: str, deadline: float) -> Iterator[BorrowedSample]:
    """All that come with the installed PyTorch or onnx. Raises OutOfTime while it waits for them."""
    return (sample for part in _awaited(_cache_of(dialect), deadline) for sample in part)


def installed(dialect: str, deadline: float, patient: bool) -> CaseSource:
    """The samples that come with PyTorch or onnx. Those not yet cached are collected from now on.

    While they are, a `patient` source waits, so that its cases keep their places in the plan. Any other
    lets the other sources go first, and gives the same cases in the same order later.
    """
    cached = _cache_of(dialect)

    def cases(selection: Selection) -> Iterator[Case]:
        return rounds.cases(selection, _awaited(cached, deadline) if patient else cached.parts(), "borrowed")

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
