"""What a kernel may say of its results beyond `leave_open` and `allow`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...._program import dtypes
from ...choices import Picker, one_reading
from .registry import OnnxCall, OpenResult

Seen = Sequence[np.ndarray | None]
"""The backend's value of each result, with floats in float64. None if it is no output of the Program."""

_NO_WEIGHT = 1e-3


@dataclass(frozen=True)
class Choice(OpenResult):
    make: Callable[[Picker, Seen], Mapping[int, np.ndarray]] | None = None


@dataclass(frozen=True)
class Limited(OpenResult):
    admits: Callable[[np.ndarray], Any] | None = None


def choose(call: OnnxCall, make: Callable[[Picker, Seen], Mapping[int, np.ndarray]]) -> None:
    """A choice that ties elements or results together. `make` gives allowed results, by their place."""
    call.doubts.append(Choice(0, make=make))


def allow_readings(call: OnnxCall, readings: Callable[[], Iterable[Iterable[np.ndarray]]]) -> None:
    """The whole result follows one of these, of which each lists the options for its elements."""

    def make(picker: Picker, seen: Seen) -> Mapping[int, np.ndarray]:
        options = [[as_result(each, call.dtype) for each in reading] for reading in readings()]
        return {0: one_reading(picker, options, seen[0])}

    choose(call, make)


def as_result(values: Any, dtype: str) -> np.ndarray:
    return dtypes.widen(dtypes.convert(np.asarray(values), dtype))


def allow_for_nan(call: OnnxCall, x: np.ndarray, result: np.ndarray, *values: Any) -> None:
    """An operator that is defined by comparing says nothing of NaN, which may take any of its branches."""
    if call.floats:
        call.allow(
            lambda: (np.where(np.isnan(x), value, result) for value in (np.nan, *values) if np.isnan(x).any())
        )


def not_finite(actual: np.ndarray) -> Any:
    return ~np.isfinite(actual)


def tolerate(
    call: OnnxCall, mask: Callable[[], Any], admits: Callable[[np.ndarray], Any] = not_finite, output: int = 0
) -> None:
    """These elements may be lost on the way. A value that `admits` is no fault there, and proves nothing."""
    call.doubts.append(Limited(output, mask=mask, admits=admits))


def tolerate_overflow(call: OnnxCall, mask: Callable[[], Any]) -> None:
    """Runtimes accumulate in a type of their choice, so one wraps integers where another saturates."""
    if call.floats:
        tolerate(call, mask)
    else:
        tolerate(call, mask, lambda actual: np.isin(actual, dtypes.integer_range(call.dtype)))


def tolerate_spread(
    call: OnnxCall,
    mask: Callable[[], Any],
    x: np.ndarray,
    sample: Callable[[np.ndarray], Iterable[np.ndarray]],
) -> None:
    """A tap of weight 0 on an infinity or a NaN may be multiplied or skipped.

    `mask` has the images that hold one. `sample` applies the operator, in each of its readings.
    """

    def admits(actual: np.ndarray) -> Any:
        found = not_finite(actual)
        for result, weight in zip(sample(x), sample(not_finite(x).astype(np.float64)), strict=True):
            found = found | (not_finite(result) & (np.abs(weight) < _NO_WEIGHT))
        return found

    tolerate(call, mask, admits)
