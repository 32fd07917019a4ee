"""Patterns in which the right elements are computed in the wrong way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ..._dialects import Tag, has_tag
from ..._judge import Verdict
from ..._program import Program, dtypes, edits, roles
from . import variants
from .evidence import Evidence, Prediction, Sample, typical

_NARROW_FLOATS = {
    "bfloat16": "bfloat16",
    "float16": "float16 or TF32",
    "float32": "float32",
    "float64": "float64",
}

PAIRS_SATURATE = (
    "wrong only if two uint8 × int8 products can add up past 16 bits, where x86 without VNNI saturates; "
    "right with int8 values within ±64"
)


def _mapped(program: Program, change: Callable[[np.ndarray], np.ndarray]) -> Program:
    names = [name for name in variants.numeric_inputs(program) if program.inputs[name].dtype != "bool"]
    return variants.with_values(
        program, {name: change(dtypes.widen(program.inputs[name].values)) for name in names}
    )


def _holds(program: Program, test: Callable[[np.ndarray], np.ndarray]) -> bool:
    return any(
        test(dtypes.widen(program.inputs[name].values)).any() for name in variants.numeric_inputs(program)
    )


def negative_rows(evidence: Evidence) -> str | None:
    """NaN from a maximum that starts at 0. One positive element must save a row, and only its own."""
    given = evidence.given
    node = given.program.nodes[0]
    name, axis = next(iter(node.reads), ""), roles.axis_of(node)
    axis = -1 if axis is None else axis

    def rows(sample: Sample) -> np.ndarray:
        return np.moveaxis(dtypes.widen(sample.program.inputs[name].values).real, axis, -1)

    def nan_rows(values: np.ndarray, sample: Sample) -> np.ndarray | None:
        outcome = evidence.check(variants.with_values(sample.program, {name: np.moveaxis(values, -1, axis)}))
        result = outcome.actual.get(sample.name) if outcome else None
        return None if result is None else np.moveaxis(np.isnan(dtypes.widen(result)), axis, -1)

    operand = given.program.inputs.get(name)
    if not (
        operand and operand.shape == given.actual.shape and -len(operand.shape) <= axis < len(operand.shape)
    ):
        return None
    if not (np.isnan(given.actual[given.bad]).all() and (rows(given) < 0).all(-1).any()):
        return None
    longest = max(evidence.samples, key=lambda sample: rows(sample).shape[::-1])
    shape = rows(longest).shape
    lowest = rows(given).min()
    if shape[-1] < 2 or not np.isfinite(lowest):
        return None
    negative = lowest * np.random.default_rng(0).uniform(1, 1.25, shape)
    even = np.arange(np.prod(shape[:-1], dtype=int)).reshape(*shape[:-1], 1) % 2 == 0
    for saved in (even, ~even):
        found = nan_rows(np.where(saved & (np.arange(shape[-1]) == 1), 1, negative), longest)
        if found is None or (found == saved).any():
            return None
    mild = nan_rows(negative / -lowest, longest)
    return "NaN exactly where a row is all negative" + (
        "" if mild is None or mild.any() else ", far below zero"
    )


def saturated(evidence: Evidence) -> str | None:
    dtype = evidence.given.dtype
    if dtype == "bool" or dtype.startswith("complex"):
        return None

    def predict(low: float, high: float, sample: Sample) -> Prediction:
        wrapping = dtypes.is_integer(dtype) and not dtype.endswith("64")
        exact = sample.as_if(edits.retyped(sample.program, dtype, "int64")) if wrapping else sample.expected
        if exact is None:
            return None
        return np.where(exact < low, low, exact if high == np.inf else np.where(exact > high, high, exact))

    # Results that all lie beyond the bound cannot tell it from a constant.
    if not any((~sample.bad & (sample.actual != 0)).any() for sample in evidence.samples):
        return None
    for low, high, words in _bounds(dtype):
        if evidence.confirms(partial(predict, low, high)):
            return f"saturated: {words}"
    return None


def pairs_saturate(evidence: Evidence) -> str | None:
    """With the int8 values within ±64, no pair passes 255 · 64 · 2 < 2^15."""
    program = evidence.given.program
    signed, unsigned = (
        [name for name, tensor in program.inputs.items() if tensor.dtype == dtype and tensor.shape]
        for dtype in ("int8", "uint8")
    )
    if not (signed and unsigned and has_tag(program, Tag.MATRIX_PRODUCT | Tag.CONVOLUTION)):
        return None

    def is_cured(sample: Sample) -> bool:
        inputs = sample.program.inputs
        narrow = {name: np.clip(inputs[name].values, -64, 64) for name in signed}
        outcome = evidence.check(variants.with_values(sample.program, narrow))
        return outcome is not None and outcome.verdict is Verdict.OK

    if not all(map(is_cured, evidence.samples)):
        return None
    # Large int8 values must not be enough, as they would be for a kernel that misreads them.
    halved = {name: program.inputs[name].values // 2 for name in unsigned}
    outcome = evidence.check(variants.with_values(program, halved))
    return PAIRS_SATURATE if outcome is not None and outcome.verdict is Verdict.OK else None


def _bounds(dtype: str) -> Iterator[tuple[float, float, str]]:
    if dtypes.is_integer(dtype):
        low, high = dtypes.integer_range(dtype)
        yield low, high, f"results are clamped to {low}..{high} instead of wrapping"
        for narrow in ("int32", "int16", "int8"):
            least, most = dtypes.integer_range(narrow)
            if low < least:
                yield least, most, f"results are clamped to the range of {narrow}"
    else:
        yield -65504, 65504, "results are clamped to the range of float16"
    yield 0, np.inf, "negative results become 0"


def lower_precision(evidence: Evidence) -> str | None:
    dtype = evidence.given.dtype
    if dtype == "bool" or dtype.startswith("complex"):
        return None
    rights = np.concatenate([sample.expected[sample.bad] for sample in evidence.samples])
    for narrow, called in _NARROW_FLOATS.items():
        too_fine = (_rounded(narrow, rights) != rights).mean() > 0.5  # or any result would fit the type
        read, held = partial(_read_in, narrow), partial(_held_in, narrow)
        if dtypes.is_integer(dtype):
            if evidence.confirms(read) or (too_fine and evidence.confirms(held)):
                return f"integers pass through {narrow}, and lose their low digits"
        elif too_fine and evidence.confirms(held):
            return f"computed in {narrow}: the result has only its digits"
        elif evidence.confirms(read):
            return f"computed in a lower precision: the operands are rounded to {called}"
    return None


def cut_to_32_bits(evidence: Evidence) -> str | None:
    def cut(values: np.ndarray) -> np.ndarray:
        return values.astype(np.int32) if values.dtype.kind in "iu" else values

    if evidence.confirms(lambda sample: sample.as_if(_mapped(sample.program, cut))):
        return "the operands are cut to 32-bit integers"
    if evidence.confirms(lambda sample: cut(sample.expected)):
        return "the result is cut to a 32-bit integer"
    return None


def _rounded(narrow: str, values: np.ndarray) -> np.ndarray:
    """To the digits of a float type, whatever its range."""
    if values.dtype.kind in "bc":
        return values
    digits = dtypes.float_format(narrow).digits
    fraction, exponent = np.frexp(values.astype(np.float64))
    return np.asarray(np.ldexp(np.rint(np.ldexp(fraction, digits)), exponent - digits)).astype(values.dtype)


def _held_in(narrow: str, sample: Sample) -> Prediction:
    """The backend's own result, if it fits the narrow type and is as good as that type allows."""
    actual, expected = sample.actual, sample.expected
    size = abs(expected * 1.0)
    uncancelled = sample.as_if(_mapped(sample.program, abs))
    if uncancelled is not None:
        size = np.fmax(size, abs(np.ma.getdata(uncancelled) * 1.0))
    slack = 8 * dtypes.float_format(narrow).roundoff * (size + typical(size))
    fits = (_rounded(narrow, actual) == actual) & (abs(actual * 1.0 - expected * 1.0) <= slack)
    return np.where(fits, actual, expected)


def _read_in(narrow: str, sample: Sample) -> Prediction:
    return sample.as_if(_mapped(sample.program, partial(_rounded, narrow)))


def nan_skipped(evidence: Evidence) -> str | None:
    if not _holds(evidence.given.program, np.isnan) or not dtypes.is_float(evidence.given.dtype):
        return None
    largest = dtypes.float_format(evidence.given.dtype).largest

    def predict(stand_in: float, sample: Sample) -> Prediction:
        result = sample.as_if(
            _mapped(sample.program, lambda values: np.where(values != values, stand_in, values))
        )
        if result is None:
            return None
        # Where all is NaN there is nothing to fall back on; and a NaN may survive in some places.
        return np.ma.masked_array(result, ~sample.bad | ((result == stand_in) & bool(stand_in)))

    skipped = "a NaN is skipped, not passed on"
    ways = {-largest: skipped, largest: skipped, 0.0: "a NaN is treated as 0"}
    return next((words for value, words in ways.items() if evidence.confirms(partial(predict, value))), None)


def infinity_spreads(evidence: Evidence) -> str | None:
    """As when a selection multiplies by a mask, and 0 · inf is NaN."""

    def predict(sample: Sample) -> Prediction:
        finite = sample.as_if(_mapped(sample.program, lambda values: np.where(np.isinf(values), 7, values)))
        if finite is None or not _holds(sample.program, np.isinf):
            return sample.expected
        return np.ma.masked_array(np.where(finite == sample.expected, np.nan, sample.expected), ~sample.bad)

    spreads = _holds(evidence.given.program, np.isinf) and evidence.confirms(predict)
    return "an infinity turns results that do not depend on it into NaN" if spreads else None


def fixed_factor(evidence: Evidence) -> str | None:
    """A wrong scale or divisor: on other values, each element is off by the same factor as before."""
    rich = evidence.richest
    if not dtypes.is_float(rich.dtype) or not rich.varied:
        return None
    factors = np.where(rich.bad, rich.actual / rich.expected, 1)
    if not (np.isfinite(factors) & (abs(factors) > 1e-6)).all() or abs(factors - 1).max() < 1e-2:
        return None
    factor = np.median(factors[rich.bad].real)
    if evidence.confirms(lambda sample: np.where(sample.bad, sample.expected * factor, sample.expected)):
        return f"every wrong element is {factor:.4g} times the right one"
    other = evidence.failing(variants.refilled(rich.program, variants.fresh, 9), varied=True)
    if other is None or other.actual.shape != factors.shape or (other.expected == rich.expected).all():
        return None
    if evidence.confirms(lambda sample: sample.expected * factors, [other]):
        return "the wrong elements are off by factors that depend on their place, not on the values"
    return None


def fixed_difference(evidence: Evidence) -> str | None:
    """Whole steps too high or too low, as from another rounding."""
    rich = evidence.richest
    if rich.dtype == "bool" or rich.dtype.startswith("complex"):
        return None
    step = np.median(abs(rich.actual * 1.0 - rich.expected * 1.0)[rich.bad])
    ways: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray | int]] = {
        "too low": lambda right, wrong: -1,
        "too high": lambda right, wrong: 1,
        "too near zero": lambda right, wrong: -np.sign(right),
        "too far from zero": lambda right, wrong: np.sign(wrong),
    }

    def predict(words: str, sample: Sample) -> Prediction:
        right = sample.expected * 1.0
        return np.where(sample.bad, right + step * ways[words](right, sample.actual * 1.0), right)

    for words in ways if 0 < step < np.inf and rich.varied else ():
        if evidence.confirms(partial(predict, words)):
            return f"every wrong element is {step:.6g} {words}"
    return None
