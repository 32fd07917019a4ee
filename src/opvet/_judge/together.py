"""The errors of one result, judged together. Those of rounding are small on average, and lean neither way."""

from __future__ import annotations

import math

import numpy as np

from .._dialects import Trait
from .._program import dtypes
from .allowance import Allowances
from .distance import finite_size, sample
from .nearness import VISIBLE
from .outcome import Bias

_FEW = 32  # unlike values, below which an average says no more than the elements do
_TYPICAL = 0.6  # of an allowance, which rounding errors stay well under on average
_PLAIN = 5e-4  # a scale that is off by less is a loss of digits


def typical(expected: np.ndarray, error: np.ndarray, room: np.ndarray) -> float:
    """The root mean square of the errors that are within `room`, over the most that rounding gives."""
    if error.size < _FEW:
        return 0.0
    ratios = sample(error) / sample(room)
    ratios = ratios[within := ratios <= 1]
    if ratios.size < _FEW:
        return 0.0
    excess = math.sqrt(np.square(ratios).sum() / ratios.size) / _TYPICAL
    return excess if excess <= 1 or len(np.unique(sample(expected)[within])) >= _FEW else 0.0


def bias(allowances: Allowances, name: str, actual: np.ndarray, room: np.ndarray) -> Bias | None:
    """The scale by which a result is off, if that is more than rounding explains.

    Each element counts by how sure it is, and only if it is within `room`.
    """
    value = allowances.expected.values[name]
    expected, allowance = sample(value.data), sample(allowances.of(name))
    error = sample(actual) - expected
    # Two roundings may be shared by all elements: a sum and its reciprocal, or two truncated operands.
    roundoff = dtypes.float_format(allowances.precision.of(value.dtype, allowances.any)).roundoff
    narrowed = value.dtype in allowances.precision.matrix
    products = sum(narrowed and Trait.MATRIX in traits for traits in allowances.inexact)
    explained = max(_PLAIN, 2 * roundoff * max(products, 1))
    if not np.count_nonzero(np.abs(error) > explained * np.abs(expected)):
        return None  # the scale is a mean of the relative errors, so it is no larger than the largest
    usable = (
        (np.abs(error) <= sample(room))
        & (np.abs(expected) > 2 * sample(allowances.own(name)))
        & (allowance > 0)
    )
    usable &= np.isfinite(allowance)
    sureness = np.where(usable, expected / allowance, 0)
    total = float(np.sum(np.abs(sureness) ** 2))
    if not 0 < total < math.inf:
        return None

    def scale_of(changes: np.ndarray) -> float:
        return float(np.nansum(sureness.conj() * np.where(usable, changes / allowance, 0)).real / total)

    if abs(scale := scale_of(error)) <= explained:
        return None
    floor = sample(np.broadcast_to(allowances.floor(name), value.data.shape))
    explained += abs(scale_of(floor * expected / finite_size(expected)))
    if usual := allowances.runs.usual.get(name):
        explained = max(explained, 4 * math.sqrt(np.mean([scale_of(run) ** 2 for run in usual.changes])))
    if loose := allowances.runs.loose.get(name):  # what leans there does so one way and the other in turn
        leanings = [scale_of(run) * (-1) ** turn for turn, run in enumerate(loose.changes)]
        explained = max(explained, 4 * (abs(float(np.mean(leanings))) - float(np.std(leanings))))
        if Trait.FOLDS in allowances.any:  # with few channels, the errors of their factors do not average out
            explained = max(explained, 4 * math.sqrt(np.mean(np.square(leanings))))
    # What chance adds. Equal values have equal errors, and so do not add to the evidence.
    scatter = math.sqrt(np.mean(np.abs((error - scale * expected) / allowance)[usable] ** 2))
    unlike = len(np.unique(expected[usable]))
    explained = math.hypot(explained, max(1, 5 * scatter) * math.sqrt(usable.sum() / unlike / total))
    if unlike == 1 and allowances.in_half:  # any error of one value is a scale, and so shows no bias
        explained = max(explained, VISIBLE)
    return Bias(scale, explained) if abs(scale) > explained else None
