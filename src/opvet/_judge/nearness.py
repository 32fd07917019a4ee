"""How far off an element may be and only have lost digits. Beyond that it is wrong."""

from __future__ import annotations

import numpy as np

from .._dialects import Trait
from .._dialects.precision import is_quantised
from .._program import dtypes
from .allowance import DEVIATIONS, Allowances
from .distance import finite_size, sample

VISIBLE = 1 / 32  # of a value: no loss of digits, in any type
_FEW = 4  # elements say nothing of how a kernel rounds


def limit(allowances: Allowances, name: str, error: np.ndarray) -> np.ndarray:
    """For each element of a float result, by the runs that have been made."""
    value, allowance = allowances.expected.values[name], allowances.of(name)
    size = finite_size(value.data)
    if allowances.exact:
        return _of_exact(allowances, name, size)
    if (allowances.settled and allowances.sums.whole) or allowances.rounds_to_whole:
        return allowance
    most = 4 if allowances.in_half else 32
    # A kernel that is noisy throughout is visibly off wherever a value happens to be near 0.
    ratios = sample(error) / sample(allowance)
    ratios = ratios[np.isfinite(ratios)]
    by_loose_runs = allowances.in_half and len(allowances.inexact) == 1
    least = 2 if by_loose_runs or len(ratios) < _FEW else np.clip(8 * np.quantile(ratios, 0.75), 2, most)
    near = np.fmax(least * allowance, np.fmin(most * allowance, VISIBLE * size))
    near = np.fmin(np.fmax(near, allowances.climb(name)), beside_the_rest(allowances, name, error))
    if loose := allowances.runs.loose.get(name):
        deviation = loose.deviation(pooled=True)
        cancels = _is_a_function(allowances) and Trait.APPROXIMATED in allowances.any
        if cancels:  # as 1 + erf(x) does, if erf is stored
            roundoff = dtypes.float_format(allowances.precision.of(value.dtype, allowances.any)).roundoff
            # Only the negative tail of x·Φ(x) multiplies that error by x.
            gate = np.where((value.data.real <= 0) & (size < 0.5), allowances.gate(name), 1)
            deviation = deviation + roundoff / 4 * gate
        lost = 1.5 * DEVIATIONS * _share_shown(allowances, name, error, deviation) * deviation
        if _is_a_function(allowances) and not cancels and Trait.STAGED not in allowances.any:
            lost = np.fmin(lost, size / 8)  # a function of exact operands has no sum in which to cancel
        near = np.fmax(near, allowances.own(name) + lost)
    if _is_a_function(allowances):  # a formula such as (eˣ − e⁻ˣ)/2 is only as sure as the 1 in it
        near = np.fmax(near, np.fmin(4 * dtypes.float_format(value.dtype).roundoff, VISIBLE * size))
    if len(allowances.inexact) > 1:  # a value on the way may have vanished
        near = np.fmax(near, dtypes.float_format(value.dtype).smallest_normal)
    return np.asarray(near + one_step(allowances, name))


def beside_the_rest(allowances: Allowances, name: str, error: np.ndarray) -> np.ndarray | float:
    """An operator that may round to half on the way gets that room only if its other elements need it."""
    value, spread = allowances.expected.values[name], allowances.runs.usual.get(name)
    if spread is None or not _normalises(allowances) or not dtypes.is_float(value.dtype):
        return np.inf
    if (share := _share_shown(allowances, name, error, spread.deviation())) == 1:
        return np.inf
    room = 2 * (allowances.own(name) + share * allowances.deviations(name))
    return np.asarray(np.fmax(room, VISIBLE * finite_size(value.data)))


def _is_a_function(allowances: Allowances) -> bool:
    return len(allowances.inexact) == 1 and Trait.POINTWISE in allowances.any and not allowances.settled


def _normalises(allowances: Allowances) -> bool:
    return len(allowances.inexact) == 1 and Trait.NORMALISES in allowances.any


def _share_shown(allowances: Allowances, name: str, error: np.ndarray, deviation: np.ndarray) -> float:
    """How much of the noise of rounding to half on the way shows in a result as a whole.

    A kernel that rounds so does it in most elements, so one that is off alone has another cause.
    """
    value, traits = allowances.expected.values[name], allowances.any
    held = allowances.precision.of(value.dtype, traits)
    uneven = Trait.SCATTERED in traits or (
        Trait.STAGED in traits and not traits & (Trait.NORMALISES | Trait.APPROXIMATED)
    )
    if len(allowances.inexact) != 1 or uneven or held not in ("float16", "bfloat16"):
        return 1.0
    spacing, deviation = dtypes.ulp(finite_size(sample(value.data)), held), sample(deviation)
    telling = (deviation > 2 * spacing) & np.isfinite(deviation)
    if Trait.NORMALISES in traits:  # a channel whose values are all alike is exact however a kernel rounds
        rounded = telling & (dtypes.widen(dtypes.convert(sample(value.data), held)) != sample(value.data))
        telling = rounded if rounded.any() else telling
    if telling.sum() < _FEW:
        return 1.0
    beyond = np.fmax(sample(error) - spacing / 2, 0)[telling] / deviation[telling]
    return float(np.clip(32 * np.quantile(np.fmin(beyond, 1), 0.75), 1 / 64, 1))


def _of_exact(allowances: Allowances, name: str, size: np.ndarray) -> np.ndarray:
    """A cast may truncate, or be skipped because the next undoes it. A clamp may be done by arithmetic."""
    dtype, narrowest = allowances.expected.values[name].dtype, allowances.expected.narrowest
    allowance = allowances.of(name)
    if dtypes.float_format(narrowest).digits < dtypes.float_format(dtype).digits:
        return np.asarray(np.fmax(allowance, dtypes.ulp(size, narrowest)))
    near = np.where(allowance > 0, dtypes.ulp(size, dtype) * (not is_quantised(dtype)), 0)
    if Trait.BOUNDS in allowances.any:
        operands = [
            t for t in allowances.program.inputs.values() if t.shape == size.shape and t.dtype == dtype
        ]
        reach = np.max([size, *(finite_size(dtypes.widen(operand.values)) for operand in operands)], 0)
        near = np.fmax(near, np.fmin(2 * dtypes.ulp(reach, dtype), VISIBLE * size))
    return np.asarray(near)


def one_step(allowances: Allowances, name: str) -> np.ndarray | float:
    """How far a result moves if the quantisers round a computation give the neighbouring numbers.

    Fused into one kernel, they scale in fixed point or look up a table.
    """
    if not allowances.has_fused_quantiser or not all(allowances.runs.stepped):
        return 0.0
    scattered, leaning = (spreads[name] for spreads in allowances.runs.stepped)
    # Where later nodes mix many steps, the largest of a few draws is not the largest possible.
    mixed = np.where(
        scattered.largest > 1.01 * scattered.deviation(), 3 * scattered.deviation(pooled=True), 0
    )
    return finite_size(np.fmax(mixed + scattered.largest, leaning.largest))
