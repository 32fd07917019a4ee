"""The order of a sweep's cases: which sources there are, and the share that each gets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._backends import Description
from . import cover
from .case import Case, Selection, Source
from .families import FAMILIES
from .names import DIALECTS, dtypes_named, operators_named
from .schedule import interleave


@dataclass(frozen=True)
class Request:
    """What the user asked of a sweep, in their own words."""

    ops: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    like: Path | None = None
    giant: bool = False
    cases: int | None = None


@dataclass(frozen=True)
class Plan:
    selection: Selection
    sources: Sequence[tuple[float, Source]]  # each with its share of the cases
    notes: tuple[str, ...] = ()

    def cases(self) -> Iterator[Case]:
        return interleave((share, source.cases(self.selection)) for share, source in self.sources)

    def operators(self) -> set[str]:
        """Those that it has cases for."""
        known = (op for _, source in self.sources for op in source.operators(self.selection.dialect))
        return set(filter(self.selection.wants_op, known))


def plan(request: Request, backend: Description, seed: int) -> Plan:
    """Raises UsageError for a name that selects nothing."""
    dialect = backend.dialect
    sources = [(6.0, cover.source("families", FAMILIES))]
    ops, foreign = operators_named(request.ops, dialect, [source for _, source in sources])
    note = f"Left out, as this backend runs {DIALECTS[dialect]} operators: {', '.join(foreign)}."
    return Plan(
        Selection(dialect, seed, ops, dtypes_named(request.dtypes)), sources, (note,) if foreign else ()
    )
