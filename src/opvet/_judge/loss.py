"""How much of an output is left once a model's own types have rounded it. The precision stage judges this."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .._program import dtypes
from .outcome import Verdict

AIM = 0.99  # the cosine that quantisation is to leave, unless the user names one
RUINED = 0.9
_LOWEST_HALF = -65504.0


@dataclass(frozen=True)
class Loss:
    """The distance of one output from its exact values."""

    output: str
    cosine: float = 1.0
    error: float = 0.0  # the norm of the difference over that of the exact values
    worst_row: float = 0.0  # the same for the row that is furthest off, such as one token's
    lost: float = 0.0  # the share of elements that became NaN or infinite

    @property
    def worst(self) -> float:
        return math.inf if self.lost else max(self.error, self.worst_row)

    @property
    def broad(self) -> float:
        """As `worst`, but one row counts for less, since ordinary rounding hits some rows harder."""
        return math.inf if self.lost else max(self.error, self.worst_row / 5)


def is_mask(values: np.ndarray) -> np.ndarray:
    """Where values only stand for minus infinity: -1e9, or the lowest number of a type."""
    return np.asarray((values <= -1e8) | (np.abs(values - _LOWEST_HALF) < 512))


def loss_of(output: str, exact: np.ndarray, got: np.ndarray) -> Loss:
    """For whole numbers and booleans, the error is the share of elements that differ."""
    if exact.shape != got.shape:
        return Loss(output, 0.0, 1.0, 1.0)
    if not exact.size:
        return Loss(output)
    if not any(dtypes.is_float(dtypes.name_of(side.dtype)) for side in (exact, got)):
        share = float(np.mean(exact != got))
        return Loss(output, 1 - share, share, share)
    width = exact.shape[-1] if exact.ndim else 1
    right, given = (_real(side).reshape(-1, width * (1 + (exact.dtype.kind == "c"))) for side in (exact, got))
    with np.errstate(all="ignore"):
        counted = np.isfinite(right) & ~(is_mask(right) & (given <= -1e4))
        lost = counted & ~np.isfinite(given)
        right, given = np.where(counted, right, 0), np.where(counted & ~lost, given, 0)
        unit = max(np.abs(right).max(), np.abs(given).max()) or 1.0  # so that no square overflows
        right, given = right / unit, given / unit
        sizes, errors = (np.linalg.norm(side, axis=1) for side in (right, given - right))
        size, error, other = (float(np.linalg.norm(side)) for side in (sizes, errors, given))
        if not (size and other):
            return Loss(output, float(size == other), float(size != other), 0.0, float(lost.mean()))
        # A row that happens to be near zero is measured against a usual one.
        usual = max(float(np.median(sizes)), size / math.sqrt(len(sizes)) / 8)
        cosine = float(np.clip(np.sum(right * given) / size / other, -1, 1))
        return Loss(
            output, cosine, error / size, float(np.max(errors / np.fmax(sizes, usual))), lost.mean().item()
        )


def _real(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "c":
        return np.ascontiguousarray(values, np.complex128).view(np.float64)
    return values.astype(np.float64)


def verdict_on_quantisation(cosine: float, least: float | None, inputs_are_made: bool) -> Verdict:
    """`least` is the user's `--min-cosine`. Made-up inputs lie outside what a model was calibrated on."""
    if cosine >= (AIM if least is None else least):
        return Verdict.OK
    ruined = least is not None or cosine < RUINED
    return Verdict.WRONG if ruined and not inputs_are_made else Verdict.IMPRECISE
