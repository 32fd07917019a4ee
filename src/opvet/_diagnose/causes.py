"""Causes that show in many operators. Each is told by an experiment, and its findings are reported as one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from .._dialects import Tag, dialect, has_tag, try_evaluate
from .._errors import OutOfTime
from .._judge import Mismatch, Outcome, Symptom, Verdict
from .._program import Layout, Program, Recipe, Symbol, Tensor, dtypes, edits, roles
from .._program.facts import layout_kinds
from .._program.operators import operator_of
from .cached_checker import CachedChecker
from .patterns.strides import addresses

CUT_TO_32_BITS = "64-bit integers are cut to 32 bits"
THROUGH_FLOAT = "integers pass through {}, and lose their low digits"
SINGLE_DIGITS = "float64 results have only the digits of float32"
CAST_DROPPED = "a cast to a narrower float is dropped"
STRIDED_OUT = "an out= tensor that is not contiguous is written as if it were"
PERMUTED_OUT = "an out= tensor whose axes lie in another order is written as if it were contiguous"
UNWRITTEN_OUT = "an out= tensor that is not contiguous is left unchanged"
UPDATES_A_COPY = "an in-place call leaves a tensor that is not contiguous unchanged"
OF_OUT = (STRIDED_OUT, PERMUTED_OUT, UNWRITTEN_OUT)

_MARK = 101  # a value that every type holds, and that few results have
_MOST_ELEMENTS = 1 << 18
_NEAR = 0.01  # of a value; it only has to be told from the other results
_SPARE_DIGITS = 4  # that a few roundings in a row may cost


def shown_cause(program: Program, outcome: Outcome) -> str:
    """The cause that predicts the wrong values of this case, or "". Only the reference is run."""
    off = outcome.mismatch
    if off is None or not off.bad.any() or program.elements > _MOST_ELEMENTS or program.earlier:
        return ""
    if has_tag(program, Tag.USERS_KERNEL):  # it shares no code with other operators
        return ""
    try:
        with np.errstate(all="ignore"):
            if off.expected.dtype.kind in "iub":
                return _of_integers(program, off)
            return _of_floats(program, off) if off.expected.dtype.kind == "f" else ""
    except OutOfTime:
        return ""


def cured_cause(cached: CachedChecker, program: Program, outcome: Outcome) -> str:
    """The cause whose cure makes this case pass on the backend, or ""."""

    def passes(names: list[str], layout: Callable[[Tensor], Layout]) -> bool:
        inputs = {name: program.inputs[name] for name in names}
        laid = {name: replace(each, data=each.values, layout=layout(each)) for name, each in inputs.items()}
        found = cached.outcome(edits.with_inputs(program, laid))
        return found is not None and found.verdict is Verdict.OK

    if has_tag(program, Tag.USERS_KERNEL) or outcome.verdict is Verdict.CRASH:
        return ""
    outs = out_inputs(program)
    written = outs or _untouched_targets(program, outcome)
    strided = [name for name in written if set(layout_kinds(program.inputs[name])) - {"offset"}]
    if not (strided and passes(strided, lambda _: Layout())):
        return ""
    if not outs:
        return UPDATES_A_COPY
    marks = {name: edits.with_values(program.inputs[name], Recipe("full", high=_MARK)) for name in strided}
    marked = cached.outcome(edits.with_inputs(program, marks))
    if marked is None or not marked.verdict.faulty:
        return ""
    off = marked.mismatch
    targets = [each for each in marks.values() if off and each.shape == off.bad.shape]
    if marked.symptom is not Symptom.STRAY_WRITE:  # which is what a write as if contiguous does to the gaps
        if off and targets and (off.actual == _MARK).all():
            return UNWRITTEN_OUT
        if not (off and any(_is_written_row_major(each, off) for each in targets)):
            return ""
    # A kernel that is right with gaps does read the strides, so its fault is another.
    gapped = passes(strided, lambda each: Layout(gaps=(0,) * (len(each.shape) - 1) + (1,)))
    return PERMUTED_OUT if gapped else STRIDED_OUT


def _is_written_row_major(target: Tensor, off: Mismatch) -> bool:
    """Whether the right results lie one after the other in the target's memory, whatever its strides."""
    places = addresses(target)
    reached = places < off.expected.size
    predicted, room = (each.take(places[reached]) for each in (off.expected, off.allowance))
    actual, predicted = off.actual[reached] * 1.0, predicted * 1.0
    with np.errstate(all="ignore"):
        wrong = abs(actual - predicted) > room + _NEAR * abs(predicted)
    return not (wrong | (np.isnan(actual) != np.isnan(predicted))).any()


def _untouched_targets(program: Program, outcome: Outcome) -> list[str]:
    """The inputs that an in-place call should have changed, if the wrong result is their old values."""
    if (off := outcome.mismatch) is None:
        return []
    return [
        name
        for node in program.nodes
        for slot, name in roles.slots(node)
        if name in program.inputs and slot in dialect(program.dialect).written(node)
        if np.array_equal(dtypes.widen(program.inputs[name].values), off.actual, equal_nan=True)
    ]


def out_inputs(program: Program) -> list[str]:
    """The inputs that a call writes to, other than the first operand of an in-place call."""
    return [
        name
        for node in program.nodes
        for slot, name in list(roles.slots(node))[1:]
        if name in program.inputs and slot in dialect(program.dialect).written(node)
    ]


def has_strided_out(program: Program) -> bool:
    """Whether a call writes to an out= tensor that is not laid out plainly."""
    return not all(program.inputs[name].layout.plain for name in out_inputs(program))


def _of_integers(program: Program, off: Mismatch) -> str:
    expected, actual = off.expected[off.bad], off.actual[off.bad]
    whole = [each.values for each in program.inputs.values() if dtypes.is_integer(each.dtype) and each.size]
    largest = max(float(abs(dtypes.widen(values) * 1.0).max()) for values in (expected, *whole))

    def read_as(change: Callable[[np.ndarray], np.ndarray]) -> bool:
        changed = {
            name: edits.with_values(tensor, change(tensor.values))
            for name, tensor in program.inputs.items()
            if tensor.dtype in ("int32", "int64", "uint32", "uint64")
        }
        predicted = _result(edits.with_inputs(program, changed), off)
        return predicted is not None and np.array_equal(predicted[off.bad], actual)

    is_wide = any(each.dtype.itemsize == 8 for each in (*whole, np.empty(0, off.dtype)))
    if largest >= 2**31 and is_wide and _is_held_in_32_bits(program, off):
        return CUT_TO_32_BITS
    for narrow in ("float64", "float32"):
        digits = dtypes.float_format(narrow).digits
        if largest >= 2**digits:
            near = abs(actual * 1.0 - expected * 1.0) <= abs(expected * 1.0) * 2.0 ** (_SPARE_DIGITS - digits)
            held = (near & (actual.astype(narrow).astype(actual.dtype) == actual)).all()
            if held or read_as(lambda values: values.astype(narrow).astype(values.dtype)):  # noqa: B023
                return THROUGH_FLOAT.format(narrow)
    return ""


def _is_held_in_32_bits(program: Program, off: Mismatch) -> bool:
    """Whether operands and results that wrap round, or saturate, at 32 bits give the wrong values."""

    def wrapped(values: np.ndarray) -> np.ndarray:
        return values.astype(np.int32).astype(values.dtype)

    def saturated(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.clip(values, max(-(2**31), np.iinfo(values.dtype).min), 2**31 - 1))

    def in_float32(values: np.ndarray) -> np.ndarray:  # as OpenVINO then computes many operators
        return saturated(values).astype(np.float32).astype(values.dtype)

    def predictions() -> Iterator[np.ndarray | None]:
        yield off.expected
        wide = {name: each for name, each in program.inputs.items() if each.dtype in ("int64", "uint64")}
        # A runtime converts constants when it loads a model, and not always as it does inputs.
        has_constants = any(each.constant for each in wide.values())
        for of_inputs, of_constants in itertools.product((wrapped, saturated, in_float32), repeat=2):
            if has_constants or of_inputs is of_constants:
                changed = {
                    name: edits.with_values(each, (of_constants if each.constant else of_inputs)(each.values))
                    for name, each in wide.items()
                }
                yield _result(edits.with_inputs(program, changed), off)

    actual = off.actual[off.bad]
    for predicted in (each[off.bad] for each in predictions() if each is not None):
        narrowed = (wrapped(predicted), saturated(predicted)) if off.dtype in ("int64", "uint64") else ()
        if any(np.array_equal(each, actual) for each in (predicted, *narrowed)):
            return True
    return False


def _of_floats(program: Program, off: Mismatch) -> str:
    expected, actual = off.expected[off.bad], off.actual[off.bad]
    errors = abs(actual - expected)
    for narrow in _narrowed_to(program):
        built = {name: replace(each, data=each.values) for name, each in program.inputs.items()}
        predicted = _result(edits.retyped(edits.with_inputs(program, built), narrow, "float32"), off)
        if predicted is not None:
            rounded = dtypes.widen(dtypes.convert(predicted[off.bad], off.dtype))
            if ((abs(actual - rounded) < errors / 4) | (actual == rounded)).all():
                return CAST_DROPPED
    worst = errors.max() / abs(off.expected[np.isfinite(off.expected)]).max(initial=0)
    return SINGLE_DIGITS if off.dtype == "float64" and 2**-32 < worst < 2.0 ** (_SPARE_DIGITS - 24) else ""


def _narrowed_to(program: Program) -> list[str]:
    """The float types below float32 that a cast inside a graph converts to."""
    casts = [node for node in program.nodes[:-1] if Tag.CAST in operator_of(node).tags]
    args = (arg for node in casts for arg in node.args.values())
    named = {arg.name for arg in args if isinstance(arg, Symbol) and arg.kind == "dtype"}
    return sorted(name for name in named if dtypes.is_float(name) and dtypes.float_format(name).digits < 24)


def _result(program: Program, off: Mismatch) -> np.ndarray | None:
    results = try_evaluate(program)
    value = results.values.get(off.name) if results else None
    return value.data if value is not None and value.data.shape == off.bad.shape else None
