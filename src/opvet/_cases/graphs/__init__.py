"""Short graphs, for backends that fuse, rewrite and plan memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ..._dialects import FEATURES
from .. import cover
from ..case import CaseKind, CaseSource, Selection, SweepCase, no_case
from ..draft import Draft, Point
from ..form import Family
from . import aliasing, chains, formulas, rewrites
from .steps import STEPS, ChainStep
from .value import GraphValue

NAMES = ("graph", "graphs", "fusion")
"""The names that select graphs in `--ops`."""

# What goes wrong in a graph depends on its structure far more than on its extents.
_SHARES = {
    "past 2^16": 0,
    "long limits": 0,
    "products": 0,
    "empty": 0,
    "narrow sums": 0,
    "values in tiles": 0,
    "short limits": 0.1,
    "values": 0.2,
}
_SHARES |= {"remainders": 0.3, "tiled": 0.3, "dtypes": 0.6, "attributes": 2}
# Whatever its inputs, a graph can bring a value to a tie or a kink, where no gradient is specified.
_WITHOUT = frozenset({CaseKind.BACKWARD, CaseKind.OUT, CaseKind.STATE})


def source(around: bool) -> CaseSource:
    """Graphs of only the selected operators. If `around`, any graph that has one of them."""
    return CaseSource("graphs", partial(_cases, around), lambda dialect: ())


def _cases(around: bool, selection: Selection) -> Iterator[SweepCase]:
    dialect = selection.dialect
    op = FEATURES[dialect].graph_name
    fits = any if around else all
    steps = [step for step in STEPS if around or all(map(selection.wants_op, _ops_of(step, dialect)))]
    if not steps:
        return
    patterns = (pattern.form(op) for pattern in (*formulas.PATTERNS, *rewrites.PATTERNS))
    mutations = aliasing.forms(op) if FEATURES[dialect].has_mutation else ()
    forms = [replace(form, dialect=dialect) for form in (*patterns, *mutations, *chains.forms(op, steps))]
    family = Family(
        NAMES[0], forms, kind=CaseKind.GRAPH, shares=_SHARES, without=_WITHOUT, long_extents=False
    )
    for case in cover.source(family.name, [family]).cases(replace(selection, ops=None)):
        # An unwanted graph becomes an empty case. Searching on for a wanted one could stall the plan.
        yield case if fits(map(selection.wants_op, case.ops)) else replace(case, build=no_case)


def _ops_of(step: ChainStep, dialect: str) -> tuple[str, ...]:
    draft = Draft(dialect, FEATURES[dialect].graph_name, Point({}, "float32"))
    step(GraphValue.operand(draft, "x", (1, 4, 4, 4)))
    return draft.program().ops
