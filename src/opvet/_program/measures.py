"""What a trigger can say of an operand's values. Each measure reads them as rows of float64."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np


class Measure(NamedTuple):
    read: Callable[[np.ndarray], Any]
    text: str
    denial: str = ""  # the text when a yes-or-no measure is false


def _holds(what: str, where: Callable[[np.ndarray], np.ndarray]) -> Measure:
    return Measure(
        lambda rows: where(rows).any(),
        f"{{arg}} holds {what}",
        f"{{arg}} holds no {what.removeprefix('a ').removeprefix('an ')}",
    )


def _finite(rows: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(rows), rows, 0.0)


def _mean_over_spread(rows: np.ndarray) -> float:
    """All the values count as a row too, since a call may reduce several axes at once."""
    parts = _finite(rows), _finite(rows).ravel()
    return max(float(np.where(x.std(-1) > 0, abs(x.mean(-1)) / x.std(-1), 0).max()) for x in parts)


def _tiniest(rows: np.ndarray) -> float:
    sizes = abs(_finite(rows))
    return float(sizes[sizes > 0].min(initial=1.0))


MEASURES: Mapping[str, Measure] = {
    "nan": _holds("NaN", np.isnan),
    "inf": _holds("an infinity", np.isinf),
    "positive inf": _holds("+inf", np.isposinf),
    "negative inf": _holds("-inf", np.isneginf),
    "negative": _holds("a negative value", lambda rows: rows < 0),
    "negative row": Measure(
        lambda rows: (rows < 0).all(-1).any(), "a row of {arg} is all negative", "no row of {arg} is negative"
    ),
    "fraction": _holds("a fraction", lambda rows: _finite(rows) % 1 != 0),
    "positive": _holds("a positive value", lambda rows: rows > 0),
    "half": _holds("a value halfway between integers", lambda rows: _finite(rows) % 1 == 0.5),
    "zero": _holds("a zero", lambda rows: rows == 0),
    "negative zero": _holds("-0.0", lambda rows: (rows == 0) & np.signbit(rows)),
    "ties": _holds("ties", lambda rows: np.diff(np.sort(rows)) == 0),
    "magnitude": Measure(lambda rows: abs(np.nan_to_num(rows)).max(), "max(abs({arg}))"),
    "largest": Measure(lambda rows: np.nan_to_num(rows).max(), "max({arg})"),
    "least": Measure(lambda rows: np.nan_to_num(rows).min(), "min({arg})"),
    "row maximum": Measure(
        lambda rows: np.nan_to_num(rows).max(-1).min(), "a row of {arg} is all negative, with its maximum"
    ),
    "large mean": Measure(_mean_over_spread, "a row of {arg} has mean / spread"),
    "tiniest": Measure(_tiniest, "the smallest nonzero abs({arg})"),
}
"""An infinity reads as the largest float, so it is beyond every bound."""

SPECIAL = ("nan", "inf", "positive inf", "negative inf", "negative zero")
"""A case does not hold these by chance, as it may hold a fraction or a large number."""
