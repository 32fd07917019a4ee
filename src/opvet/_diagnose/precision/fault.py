"""What the precision stage finds: a cause, and the values at which it begins."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Cause(str, enum.Enum):
    """Why a rounding does harm. The values are those of `report.json`."""

    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    WHOLE_NUMBER = "whole number"  # an index or a position that the type cannot tell from the next
    CANCELLATION = "cancellation"  # the result depends on digits that its operands have lost
    DRIFT = "drift"  # small errors add up over many nodes
    CLAMPED = "clamped constant"
    INFINITE = "infinite constant"
    MASK = "mask"  # this one and the rest are those of quantisers
    SATURATED = "saturated range"
    OUTLIER = "outlier channel"
    UNUSED_RANGE = "unused range"
    COARSE = "coarse steps"
    WEIGHTS = "weights"  # quantised weights that could not be matched with the source's


@dataclass(frozen=True)
class Reason:
    """A cause, with the value that shows it and the limit that this value is held against."""

    cause: Cause
    dtype: str
    value: float
    limit: float
    channel: tuple[int, int] | None = None  # the axis and the index of an outlier


@dataclass(frozen=True)
class Fault:
    """One cause of a ruined output. Values go by their names in the model's Program."""

    reason: Reason  # at the first of `places`
    places: tuple[str, ...]  # where it begins
    sites: frozenset[str]  # the values that must be exact to cure it
    shown_by: tuple[str, ...]  # the values whose nodes make a case that shows it


@dataclass(frozen=True)
class RankedQuantiser:
    """One line of the ranking of a quantised model's nodes."""

    site: str
    reason: Reason
    alone: float  # the outputs' cosine if nothing else is quantised
    regained: float  # their cosine once it is exact, and all that rank above it
