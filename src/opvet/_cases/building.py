"""Builds a batch of cases in the reference's fork.

Building a case asks the reference about one call on average, and a round trip costs more than the answer.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from .._dialects import isolation
from .._program import Program
from .case import SweepCase

_T = TypeVar("_T")


def built_in_fork(builds: Sequence[Callable[[], _T]]) -> dict[int, _T]:
    """What each of these gives, by its index. They must be fit to pickle, as those of a `portable` plan are.

    One that fails is left out, and so are all if the fork dies. The caller builds those, and so sees why.
    """
    return isolation.tried_in_fork(partial(_built, builds)) or {}


def already_built(case: SweepCase, program: Program | None) -> SweepCase:
    """The case with a `build` that costs nothing."""
    return replace(case, build=partial(_given, program))


def _given(program: Program | None) -> Program | None:
    return program


def _built(builds: Sequence[Callable[[], _T]]) -> dict[int, _T]:
    results = {}
    for index, build in enumerate(builds):
        with contextlib.suppress(Exception):
            results[index] = result = build()
            if isinstance(result, Program):
                forget_values(result)
    return results


def forget_values(program: Program) -> None:
    """Free those that recipes have made. Many large cases would take much memory with them."""
    for call in (program, *program.earlier):
        for tensor in call.inputs.values():
            tensor.forget_values()
