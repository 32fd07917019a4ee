"""The lines of a repro that compare the result with the reference's stored values."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..._dialects.literals import Attachments, numpy_source, readable
from ..._judge.distance import finite_size
from ..._judge.outcome import Bias, Mismatch
from ..._program import dtypes

_FLUSHED = 1e-36  # a tolerance below this only allows tiny values to be flushed to 0
_PRINTED_WHOLE = 64  # elements


@dataclass(frozen=True)
class Comparison:
    """Source lines that judge the variable `actual`."""

    expectation: list[str]  # sets `expected`
    test: list[str]  # sets `wrong`
    faulty: str  # an expression that is true while the fault is there
    printing: list[str]


def of_literal(expected: str) -> Comparison:
    """For a shape, a dtype or a count."""
    printing = ['print("expected:", expected)', 'print("got:     ", actual)']
    return Comparison([f"expected = {expected}"], ["wrong = actual != expected"], "wrong", printing)


def of_completion(expected: np.ndarray | None, attachments: Attachments) -> Comparison:
    """For a crash, which is gone once the call returns."""
    if expected is None:
        return Comparison([], [], "", ['print("The call returned:", actual)'])
    printing = ['print("expected:", expected)', 'print("got:     ", actual)', 'print("The call returned.")']
    return Comparison([f"expected = {numpy_source('expected', expected, attachments)}"], [], "", printing)


def of_unchanged(before: np.ndarray, attachments: Attachments) -> Comparison:
    """For memory that the call must leave alone."""
    expectation = [f"expected = {numpy_source('expected', readable(before), attachments)}"]
    return _of_elements(expectation, [f"wrong = {_differs(before.dtype, 0)}"], before.size)


def of_values(mismatch: Mismatch, attachments: Attachments) -> Comparison:
    """For wrong values. Raises ValueError if no tolerance tells the stored result from the right one."""
    if mismatch.bias:
        return _of_scale(mismatch, mismatch.bias, attachments)
    with np.errstate(all="ignore"):
        expected, tolerance = _criterion(mismatch)
    specified = np.isfinite(tolerance)
    expectation = [f"expected = {numpy_source('expected', expected, attachments)}"]
    widest = _rounded_up(float(tolerance[specified].max(initial=0)))
    if 0 < widest < _FLUSHED and not ((expected != 0) & (abs(expected) < _FLUSHED / 1e-8)).any():
        widest = 0
    if not widest or _beyond(mismatch.actual, expected, 2 * widest)[specified & mismatch.bad].any():
        test = [f"wrong = {_differs(expected.dtype, widest)}"]
    else:
        bounded = np.where(specified, tolerance, 0).astype(np.float64)
        expectation.append(f"tolerance = {numpy_source('tolerance', bounded, attachments)}")
        test = [
            f"wrong = {_differs(expected.dtype, 0)}",
            "wrong &= ~(abs(actual.astype(np.result_type(actual, float)) - expected) <= tolerance)",
        ]
    if not specified.all():
        mask = numpy_source("specified", specified, attachments)
        expectation.append(f"specified = {mask}  # the rest may rightly differ")
        test.append("wrong &= specified")
    return _of_elements(expectation, test, expected.size)


def _of_scale(mismatch: Mismatch, bias: Bias, attachments: Attachments) -> Comparison:
    """For a result that is off by a small factor, which shows only in all elements together."""
    exact, allowance = np.asarray(mismatch.expected), np.asarray(mismatch.allowance)
    with np.errstate(all="ignore"):
        sureness = np.where(mismatch.bad, np.abs(exact) / allowance, 0)
    weights = (sureness**2 / np.sum(sureness**2)).astype(np.float32)
    expectation = [
        f"expected = {numpy_source('expected', exact, attachments)}",
        f"weights = {numpy_source('weights', weights, attachments)}  # how sure each element is",
    ]
    test = [
        "counted = weights > 0",
        "scale = np.sum(weights[counted] * actual[counted].astype(expected.dtype) / expected[counted]).real",
        f"wrong = not abs(scale - 1) <= {(abs(bias.scale) + bias.explained) / 2:.3g}",
    ]
    return Comparison(expectation, test, "wrong", ['print(f"the result is {scale:.6g} times the right one")'])


def _criterion(mismatch: Mismatch) -> tuple[np.ndarray, np.ndarray]:
    """The values to expect, and by how much each may be missed: inf where anything goes."""
    exact, actual, bad = np.asarray(mismatch.expected), np.asarray(mismatch.actual), np.asarray(mismatch.bad)
    allowance = np.asarray(mismatch.allowance, np.float64)
    if not dtypes.is_float(mismatch.dtype):
        return readable(exact), allowance
    rounded = readable(dtypes.convert(exact, mismatch.dtype))  # as short to write as the backend's results
    moved = np.where(allowance > 0, finite_size(dtypes.widen(rounded) - exact), 0)
    for expected, tolerance in ((rounded, _with_room(mismatch) + moved), (exact, allowance)):
        beyond = _beyond(actual, expected, tolerance)
        if (beyond & bad).any():
            # What the judge excused is excused here: a loss of digits, an overflow at the range's edge.
            error = np.nan_to_num(abs(actual - dtypes.widen(expected)), nan=np.inf, posinf=np.inf)
            return expected, np.where(beyond & ~bad, 2 * error, tolerance)
    raise ValueError("no tolerance tells the wrong result from the right one")


def _with_room(mismatch: Mismatch) -> np.ndarray:
    """Room for a fixed kernel: halfway, by ratio, from what the judge allows to what the faulty one gave.

    It stops where the judge would call an error wrong, and well short of the values themselves.
    """
    most = 32 if dtypes.float_format(mismatch.dtype).digits > 16 else 4
    size = finite_size(np.asarray(mismatch.expected))
    widened = mismatch.allowance * min(math.sqrt(mismatch.excess), most)
    return np.asarray(
        np.fmax(mismatch.allowance, np.fmin(widened, np.fmax(2 * mismatch.allowance, size / 4)))
    )


def _beyond(actual: np.ndarray, expected: np.ndarray, tolerance: np.ndarray | float) -> np.ndarray:
    actual, expected = dtypes.widen(np.asarray(actual)), dtypes.widen(expected)
    differs = np.asarray((actual != expected) & ((actual == actual) | (expected == expected)))
    if expected.dtype.kind in "OUSb":
        return differs & np.isfinite(tolerance)
    with np.errstate(invalid="ignore", over="ignore"):
        distance = abs(actual.astype(np.result_type(expected, float)) - expected)
        near = (distance <= tolerance) & (np.asarray(tolerance) > 0)
    return np.asarray(differs & ~near & np.isfinite(tolerance))


def _differs(dtype: np.dtype, tolerance: float) -> str:
    name = dtypes.name_of(dtype)
    if not dtypes.is_float(name) and tolerance < 1:
        return "actual != expected"
    # NumPy would compare in the narrow type itself, where a small tolerance is 0 and a difference overflows.
    widened = "actual.astype(float)" if dtype.itemsize < 4 or not dtypes.is_float(name) else "actual"
    return f"~np.isclose({widened}, expected, rtol=0, atol={tolerance:g}, equal_nan=True)"


def _rounded_up(tolerance: float) -> float:
    """Round up to two significant digits."""
    if not 1e-300 < tolerance < 1e300:
        return tolerance
    unit = 10.0 ** (math.floor(math.log10(tolerance)) - 1)
    return math.ceil(tolerance / unit) * unit


def _of_elements(expectation: list[str], test: list[str], size: int) -> Comparison:
    count = 'print(f"{np.sum(wrong)} of {np.size(wrong)} elements are wrong"'
    if size <= _PRINTED_WHOLE:
        printing = ['print("expected:", expected, "got:", actual, sep="\\n")', f"{count})"]
    else:
        printing = [
            f'{count}, *np.argwhere(wrong)[:5].tolist(), sep="\\n  at ")',
            'print("expected:", expected[wrong][:5] if wrong.any() else expected)',
            'print("got:     ", actual[wrong][:5] if wrong.any() else actual)',
        ]
    return Comparison(expectation, test, "wrong.any()", printing)
