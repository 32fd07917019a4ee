"""The sweep's basic types: a case, the user's selection, and a source of cases."""

from __future__ import annotations

import enum
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from .._errors import OutOfTime, UsageError
from .._program import Program


class CaseKind(str, enum.Enum):
    """The kind of trigger that a case is aimed at. Coverage is counted by it."""

    PLAIN = "plain"
    EXTENT = "extent"  # a limit on one extent, or on a product of extents
    REMAINDER = "remainder"  # of a tile
    EMPTY = "empty"
    ATTRIBUTE = "attribute"
    VALUES = "values"
    DTYPE = "dtype"
    LAYOUT = "layout"
    IN_PLACE = "in-place"
    OUT = "out="
    BACKWARD = "backward"
    CONSTANT = "constant"
    DYNAMIC = "dynamic"
    OPSET = "opset"
    STATE = "state"  # repeats, and near-identical calls in a row
    GRAPH = "graph"
    GIANT = "giant"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True, eq=False)
class SweepCase:
    """A Program that is not built yet, so that listing or skipping it costs little.

    `build` gives the same Program whenever, and in whichever thread, it is called. It gives None if
    there turns out to be no such case. The reference may still refuse the Program as invalid.
    """

    ops: tuple[str, ...]  # the operators under test, named as in `Node.op`
    dtype: str  # of the main operand
    kind: CaseKind
    build: Callable[[], Program | None]
    label: str = ""  # what sets it apart, for `--list`: "out_channels=1025"


@dataclass(frozen=True)
class Selection:
    """The dialect, seed, operators and dtypes of a sweep, with the user's names resolved."""

    dialect: str
    seed: int = 0
    ops: frozenset[str] | None = None  # as in `Node.op`; None for all
    dtypes: frozenset[str] | None = None
    equivalents: bool = False  # whether the sweep follows each case with its `equivalents`

    def wants_op(self, *ops: str) -> bool:
        """Whether any of these operators was asked for."""
        return self.ops is None or not self.ops.isdisjoint(ops)

    def wants_dtype(self, dtype: str) -> bool:
        return self.dtypes is None or dtype in self.dtypes

    def wants(self, case: SweepCase) -> bool:
        return self.wants_op(*case.ops) and self.wants_dtype(case.dtype)

    def random(self, *key: object) -> random.Random:
        """A generator that is seeded only by the seed and the text of `key`, on any machine."""
        return random.Random("/".join(map(str, (self.seed, *key))))


@dataclass(frozen=True)
class CaseSource:
    """A supply of cases, which the plan interleaves with the others.

    `cases` gives only what the selection wants, the most valuable first, and the same sequence for
    the same selection. It may be endless, but ends if nothing is wanted. Slow preparation belongs
    inside the iterator, which the plan does not touch before it needs a case.
    """

    name: str
    cases: Callable[[Selection], Iterator[SweepCase]]
    operators: Callable[[str], Iterable[str]]  # given a dialect, the operators that it has cases for
    notes: Sequence[str] = ()  # for the report, read when the run ends

    def stream(self, selection: Selection) -> Iterator[SweepCase]:
        """Its cases. If making them fails, the last case raises that error when it is built."""
        try:
            yield from self.cases(selection)
        except (OutOfTime, UsageError):
            raise
        except Exception as error:
            yield SweepCase((self.name,), "", CaseKind.PLAIN, partial(_fail, error))


def no_case() -> None:
    """The `build` of a place in the plan that holds no case."""


def _fail(error: Exception) -> None:
    raise error


Change: TypeAlias = Callable[[Program, random.Random], Program | None]
"""A Program changed in one respect, or None if the change does not apply to it."""
