"""Reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...._program import dtypes
from ...._program.operators import Tag
from ...contract import Trait
from .choices import not_finite, tolerate, tolerate_overflow
from .registry import OnnxCall, axes_of, axis_of, claim, kernel, largest, scalar, vector


def _over(call: OnnxCall, x: np.ndarray, axes: Any) -> dict[str, Any]:
    """NumPy's `axis` and `keepdims` for a reduction."""
    given = call["axes"] if axes is None else axes
    listed = [] if given is None else vector(given, "axes")
    chosen = axes_of(listed or ([] if call.flag("noop_with_empty_axes") else range(x.ndim)), x.ndim)
    if Trait.EXACT not in call.traits:
        call.sums(_count(x, chosen))
    return {"axis": chosen, "keepdims": call.flag("keepdims")}


def _count(x: np.ndarray, axes: tuple[int, ...]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _open_at_overflow(call: OnnxCall, size: Callable[[], Any]) -> None:
    tolerate_overflow(call, lambda: size() >= largest(call.dtype))


def _sum(call: OnnxCall, x: np.ndarray, over: dict[str, Any], power: int = 1) -> Any:
    if not call.floats or power > 1:
        _open_at_overflow(call, lambda: (np.abs(x.astype(np.float64)) ** power).sum(**over))
    return np.sum(x * x if power == 2 else x, dtype=x.dtype, **over)


def _from_real(call: OnnxCall, result: Any) -> Any:
    """No rule says how a fractional result of integers is rounded."""
    if call.floats:
        return result
    call.leave_open(lambda: ~(np.abs(result) < largest(call.dtype)))
    tolerate(call, lambda: np.abs(result) >= 2**20, lambda actual: np.isclose(actual, result, 2.0**-18))
    call.allow(lambda: [np.ceil(result * (1 + 1e-6)), np.floor(result * (1 - 1e-6)), np.rint(result)])
    return np.trunc(np.nan_to_num(result))


@kernel("ReduceSum", Trait.SUMS, Tag.REDUCTION | Tag.WRAPS)
def reduce_sum(call: OnnxCall, x: np.ndarray, axes: Any = None) -> Any:
    return _sum(call, x, _over(call, x, axes))


@kernel("ReduceL1", Trait.SUMS, Tag.REDUCTION | Tag.WRAPS)
def reduce_l1(call: OnnxCall, x: np.ndarray, axes: Any = None) -> Any:
    over = _over(call, x, axes)
    if not call.floats:
        _open_at_overflow(call, lambda: np.abs(x.astype(np.float64)).sum(**over))
    return np.sum(np.abs(x), dtype=x.dtype, **over)


@kernel("ReduceSumSquare", Trait.SUMS, Tag.REDUCTION | Tag.WRAPS)
def reduce_sum_square(call: OnnxCall, x: np.ndarray, axes: Any = None) -> Any:
    return _sum(call, x, _over(call, x, axes), power=2)


@kernel("ReduceMean", Trait.SUMS, Tag.REDUCTION, averages=True)
def reduce_mean(call: OnnxCall, x: np.ndarray, axes: Any = None) -> Any:
    over = _over(call, x, axes)
    total, count = _sum(call, x, over), _count(x, over["axis"])
    if not count:
        call.leave_open(lambda: True)
    if call.floats:
        return total / count
    wide = total.astype(np.uint64 if x.dtype.kind == "u" else np.int64)
    down, rest = np.divmod(wide, wide.dtype.type(max(count, 1)))
    call.allow(lambda: [down, down + (rest != 0)])
    return down + ((rest != 0) & (total < 0))


@kernel("ReduceL2", tags=Tag.REDUCTION)
def reduce_l2(call: OnnxCall, x: np.ndarray, axes: Any = None) -> Any:
    over = _over(call, x, axes)
    squares = np.square(x.astype(np.float64) if not call.floats else x).sum(**over)
    if not call.floats:  # the root of a sum that wrapped or saturated
        call.leave_open(lambda: squares >= largest(call.dtype))
    else:  # the function body squares in the input's type, where tiny values vanish
        _open_at_overflow(call, lambda: squares)
        lost = dtypes.float_format(call.dtype).smallest_normal * _count(x, over["axis"])
        tolerate(
            call,
            lambda: (squares < lost) & x.any(**over),
            lambda actual: (actual >= 0) & (actual <= 2 * np.sqrt(squares)),
        )
    return _from_real(call, np.sqrt(squares))


@kernel("ReduceLogSum", Trait.APPROXIMATED, Tag.REDUCTION)
def reduce_log_sum(call: OnnxCall, x: np.ndarray, axes: Any = None) -> Any:
    over = _over(call, x, axes)
    real = x if call.floats else x.astype(np.float64)
    tolerate(
        call,
        lambda: np.abs(np.nan_to_num(real, posinf=0, neginf=0)).sum(**over) >= largest(call.dtype),
        not_finite if call.floats else lambda actual: True,
    )
    return _from_real(call, np.log(real.sum(**over)))


@kernel("ReduceLogSumExp", Trait.APPROXIMATED, Tag.REDUCTION, unstable_body=True)
def reduce_log_sum_exp(call: OnnxCall, x: np.ndarray, axes: Any = None) -> Any:
    over = _over(call, x, axes)
    claim(call.floats, "how the exponentials of integers are rounded")
    peak = np.max(x, over["axis"], keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(peak), peak, 0)
    total = np.exp(x - shift).sum(**over)
    return np.log(total) + shift.reshape(total.shape)


@kernel("ReduceProd", tags=Tag.REDUCTION | Tag.WRAPS)
def reduce_product(call: OnnxCall, x: np.ndarray, axes: Any = None) -> Any:
    over = _over(call, x, axes)
    _open_at_extreme_product(call, x, lambda logs: logs.sum(**over))
    return np.prod(x, dtype=x.dtype, **over)


def _open_at_extreme_product(call: OnnxCall, x: np.ndarray, total: Callable[[np.ndarray], Any]) -> None:
    """Where a partial product, in some order, leaves the type's range."""

    def logs() -> Any:
        return np.nan_to_num(np.log2(np.abs(x.astype(np.float64))), posinf=0, neginf=0)

    tolerate_overflow(call, lambda: total(np.maximum(logs(), 0)) >= math.log2(largest(call.dtype)))
    if call.floats:  # it vanishes or loses its digits, and may then meet an infinity
        least = math.log2(dtypes.float_format(call.dtype).smallest_normal)
        tolerate(
            call,
            lambda: total(np.minimum(logs(), 0)) < least,
            lambda actual: (
                (np.log2(np.abs(actual)) <= np.maximum(total(logs()), least) + 2)
                | (np.isnan(actual) & (total(np.isinf(x).astype(np.float64)) > 0))
            ),
        )


@kernel("ReduceMax ReduceMin", Trait.EXACT, Tag.REDUCTION)
def reduce_extreme(call: OnnxCall, x: np.ndarray, axes: Any = None) -> Any:
    over = _over(call, x, axes)
    low, high = (-np.inf, np.inf) if call.floats else dtypes.integer_range(call.dtype)
    keeping, skipping, start = (
        (np.maximum, np.fmax, low) if call.node.op == "ReduceMax" else (np.minimum, np.fmin, high)
    )
    if call.floats:  # nothing says whether a NaN is kept or skipped
        call.allow(lambda: [skipping.reduce(x, initial=start, **over)])
    return keeping.reduce(x, initial=start, **over)


def _scan(call: OnnxCall, x: np.ndarray, axis: np.ndarray, operation: np.ufunc) -> np.ndarray:
    along = axis_of(int(scalar(axis, "axis")), x.ndim)
    call.sums(x.shape[along])
    rows = np.moveaxis(x, along, 0)[:: -1 if call.flag("reverse") else 1]
    if call.flag("exclusive"):
        rows = np.concatenate([np.full_like(rows[:1], operation.identity), rows[:-1]])
    return np.moveaxis(operation.accumulate(rows, dtype=x.dtype)[:: -1 if call["reverse"] else 1], 0, along)


@kernel("CumSum", Trait.SUMS, Tag.WRAPS)
def cumulative_sum(call: OnnxCall, x: np.ndarray, axis: np.ndarray) -> Any:
    return _scan(call, x, axis, np.add)


@kernel("CumProd", tags=Tag.WRAPS)
def cumulative_product(call: OnnxCall, x: np.ndarray, axis: np.ndarray) -> Any:
    _open_at_extreme_product(call, x, lambda logs: _scan(call, logs, axis, np.add))
    return _scan(call, x, axis, np.multiply)


@kernel("LogCumSumExp", Trait.APPROXIMATED)
def log_cumulative_sum_exp(call: OnnxCall, x: np.ndarray) -> Any:
    axis = axis_of(call["axis"], x.ndim)
    call.sums(x.shape[axis])
    return np.logaddexp.accumulate(x, axis)
