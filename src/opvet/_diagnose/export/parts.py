"""Judges a part of a deployed graph by the part of its source that it stands for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..._dialects import Precision, Trait, dialect, try_evaluate
from ..._errors import InvalidProgram, NoReference
from ..._judge import Doubt, Mismatch, Outcome, Symptom, Verdict, judge, undecided
from ..._program import Program, Symbol, dtypes, edits
from .dataflow import StandIn, traced

_FLOATS = ("bfloat16", "float16", "float32", "float64")  # by their digits
# Converters to float16 clamp constants, some to its limits and some to these narrower ones.
_CLAMPED_BELOW, _CLAMPED_ABOVE = 1.3e-7, 9.9e3
_TELLING = 16  # values that all fit a half type, so that this is no chance


def results_of(part: Program, stand_in: StandIn | None) -> dict[str, np.ndarray]:
    """A part's outputs in the reference. Raises InvalidProgram or NoReference."""
    try:
        values = dialect(part.dialect).evaluate(part).values
        return {name: dtypes.convert(values[name].data, values[name].dtype) for name in part.outputs}
    except NoReference:
        found = traced(part, stand_in)
        if not found.keys() >= set(part.outputs):
            raise
        return {name: found[name].values for name in part.outputs}


def compare_parts(
    part: Program, source: Program, stand_in: StandIn | None = None, precision: Precision | None = None
) -> Outcome:
    """Run two Programs of one output in the reference, and judge the first by the second."""
    try:
        (actual,) = results_of(part, stand_in).values()
    except InvalidProgram as error:
        return Outcome(Verdict.WRONG, str(error), Symptom.THREW, expected=try_evaluate(source))
    except NoReference as error:
        return undecided(Doubt.NO_REFERENCE, str(error))
    return judged(actual, source, precision)


def judged(actual: np.ndarray, source: Program, precision: Precision | None) -> Outcome:
    """Judge a value by the one output of `source`. Only the kind of its dtype must be the same."""
    (name,) = source.outputs
    try:
        expected = dialect(source.dialect).evaluate(source)
    except (InvalidProgram, NoReference) as error:
        return undecided(Doubt.NO_REFERENCE, f"in the source, {error}")
    value, dtype = expected.values[name], dtypes.name_of(actual.dtype)
    if value.dtype.startswith("complex") and actual.shape == (*value.data.shape, 2):  # as ONNX holds them
        actual = np.ascontiguousarray(dtypes.widen(actual)).view(np.complex128)[..., 0]
    if all(map(dtypes.is_float, (dtype, value.dtype))):
        actual = dtypes.convert(actual, value.dtype)
    elif all(map(dtypes.is_integer, (dtype, value.dtype))):
        same = np.array_equal(converted := dtypes.convert(actual, value.dtype), actual)
        actual = converted if same else actual
    return judge(source, replace(expected, values={name: value}), {name: actual}, precision)


def float_types(program: Program) -> list[str]:
    """The float types that a Program's inputs have or its nodes ask for, the narrowest first."""
    named = {arg.name for node in program.nodes for arg in node.args.values() if isinstance(arg, Symbol)}
    named.update(tensor.dtype for tensor in program.inputs.values())
    return [dtype for dtype in _FLOATS if dtype in named]


def narrowed_to(dtype: str) -> Precision:
    """The arithmetic of a graph that may hold any value in this type."""
    return Precision(dict.fromkeys(_FLOATS[max(_FLOATS.index(dtype) + 1, 2) :], dtype))


def is_quantised(part: Program, source: Program) -> bool:
    """Whether a part has quantisers, or weights in bytes where its source has none."""

    def has_bytes(program: Program) -> bool:
        weights = (each.dtype for each in program.inputs.values() if each.constant and each.size > 1)
        return any(dtypes.numpy_dtype(dtype).itemsize == 1 and dtype != "bool" for dtype in weights)

    traits = map(dialect(part.dialect).traits, part.nodes)
    return any(Trait.QUANTISER in each for each in traits) or has_bytes(part) > has_bytes(source)


def without_rounding(part: Program, source: Program, half: str | None) -> Iterator[tuple[Program, Precision]]:
    """The part with its precision's effects taken back, each time with the arithmetic to judge it by.

    `half` is the half type that the deployed graph declares, if any.
    """
    its = dialect(part.dialect)
    half = half or next((dtype for dtype in _FLOATS[:2] if _fits(part, dtype) > _fits(source, dtype)), None)
    if half:
        part = _unclamped(its.retyped(part, half, "float32"), source)
        yield part, narrowed_to(half)
    yield its.retyped(part, "float32", "float64"), narrowed_to(half or "float32")


def _fits(program: Program, dtype: str) -> int:
    """How many of its weights hold only values of this type."""
    weights = (each for each in program.inputs.values() if each.constant and dtypes.is_float(each.dtype))
    return sum(
        np.array_equal(dtypes.convert(each.values, dtype), each.values)
        and np.unique(each.values).size > _TELLING
        for each in weights
    )


def _unclamped(part: Program, source: Program) -> Program:
    """The part, with the source's value for each constant that a half type could not hold."""
    args = (arg for node in source.nodes for arg in node.args.values())
    given = [dtypes.widen(x.values) for x in source.inputs.values() if x.constant and x.dtype in _FLOATS]
    numbers = [float(arg) for arg in args if type(arg) in (int, float)] + [
        x.item() for x in given if x.size == 1
    ]
    changed = {}
    for name, tensor in part.inputs.items():
        if not tensor.constant or tensor.dtype not in _FLOATS:
            continue
        values = dtypes.widen(tensor.values)
        alike = (x for each in given for x in (each, each.T) if x.shape == values.shape and x.size > 1)
        own = [
            x
            for x in alike
            if (np.isclose(values, x, 0.01, _CLAMPED_BELOW) | (abs(x) > _CLAMPED_ABOVE)).all()
        ]
        for was in own[:1] or numbers:
            with np.errstate(invalid="ignore"):
                small = (abs(values - was) < _CLAMPED_BELOW) & (was != 0)
                large = (np.fmin(abs(values), abs(was)) > _CLAMPED_ABOVE) & (values * was > 0)
            values = np.where(small | (large & (np.isinf(values) | (abs(was) > abs(values)))), was, values)
        changed[name] = replace(tensor, data=dtypes.convert(np.asarray(values), tensor.dtype))
    return edits.with_inputs(part, changed)


def is_like_clamping(mismatch: Mismatch) -> bool:
    """Whether only results that are all but 0 are off, as when tiny weights are raised to float16's least.

    Once weights have been folded together, `without_rounding` cannot find their originals.
    """
    sizes = np.fmax(abs(mismatch.expected), abs(mismatch.actual))
    return bool(sizes[mismatch.bad].max() < 1e-4 * min(np.median(sizes), 1))
