"""How far off each node of a model is when it runs alone."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._judge import Outcome, Verdict
from ..._judge.distance import distance, finite_size
from ..._program import Node, dtypes

if TYPE_CHECKING:
    from .locator import Site


def relative_error(outcome: Outcome) -> float | None:
    """The largest error in a result, over that result's largest value. None if nothing was compared."""
    if not outcome.verdict.judged or outcome.expected is None or not outcome.actual:
        return None
    worst = 0.0
    for name, value in outcome.expected.values.items():
        actual = outcome.actual.get(name)
        if actual is None or actual.shape != value.data.shape or value.dtype == "string":
            continue
        with np.errstate(all="ignore"):
            error = float(distance(value.data, dtypes.widen(actual), value.dtype).max(initial=0))
        if error:
            worst = max(worst, error / (float(finite_size(value.data).max()) or error))
    return float(f"{worst:.2g}") if worst < math.inf else math.inf


def profile(
    nodes: Sequence[Node],
    verdicts: Mapping[int, Verdict],
    errors: Mapping[int, float | None],
    sites: Sequence[Site],
) -> list[dict[str, Any]]:
    """`model.profile` of `report.json`: each node's verdict and error alone, and its error in a site."""
    together: dict[int, float | None] = {}
    for site in sites:
        if len(site.program.nodes) > 1:
            together.update(dict.fromkeys(site.indices, relative_error(site.outcome)))
    return [
        {
            "name": node.name,
            "op": node.op,
            "verdict": str(verdicts.get(index, "not reached")),
            "error": errors.get(index),
            "error_together": together.get(index),
        }
        for index, node in enumerate(nodes)
    ]
