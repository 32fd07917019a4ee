"""From a backend's results to a verdict. Every command gets its verdicts from `judge`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from .._dialects import Evaluation, Precision, Value, dialect
from .._program import Program, dtypes
from .allowance import Allowances
from .outcome import Doubt, Outcome, Symptom, Verdict, undecided
from .values import IN_DOUBT, Opinions, judge_values
from .widths import wider_readings

Results = Mapping[str, np.ndarray]

_OK = Outcome(Verdict.OK)
_SMALL = 1 << 13  # elements, up to which comparing bytes is quicker than subtracting


def judge(
    program: Program,
    expected: Evaluation,
    actual: Results,
    precision: Precision | None = None,
    witness: Callable[[], Results | None] | None = None,
    damage: tuple[Symptom, str] | None = None,
    overlaps: Mapping[str, Collection[str]] | None = None,
) -> Outcome:
    """Compare `actual` with the reference. `witness` asks one more implementation, should they differ.

    `damage` names an input that the backend changed, or beside which it wrote. For `overlaps`, see
    `Dialect.wrong_alias`.
    """
    program, precision = expected.inlined or program, precision or Precision()
    actual = _in_the_reference_form(program, expected, actual)
    with np.errstate(all="ignore"):
        if all(_is_identical(actual[name], value) for name, value in expected.values.items()):
            outcome = _OK
        else:
            outcome, expected = _compared(program, expected, actual, precision, witness)
    if damage and outcome.verdict is not Verdict.WRONG:
        symptom, name = damage
        what = "the input" if symptom is Symptom.INPUT_CHANGED else "memory beside"
        outcome = Outcome(Verdict.WRONG, f"{what} {name} was written to", symptom, subject=name)
    judges_memory = overlaps and outcome.verdict is not Verdict.WRONG
    if judges_memory and (alias := dialect(program.dialect).wrong_alias(program, overlaps or {})):
        reason = alias.describe(str)
        outcome = Outcome(Verdict.WRONG, reason, Symptom.ALIASING, subject=alias.result, alias=alias)
    return outcome.changed(expected=expected, actual=actual, precision=precision)


def _is_identical(got: np.ndarray, value: Value) -> bool:
    """Whether a small result has the reference's very bits, as most do that only move or compare values."""
    data, dtype = value.data, value.dtype
    if (
        got.size > _SMALL
        or got.shape != data.shape
        or dtypes.name_of(got.dtype) != dtype
        or dtype == "string"
    ):
        return False
    wide = dtypes.widen(got)
    return wide.dtype == data.dtype and wide.tobytes() == data.tobytes()


def _compared(
    program: Program,
    expected: Evaluation,
    actual: Results,
    precision: Precision,
    witness: Callable[[], Results | None] | None,
) -> tuple[Outcome, Evaluation]:
    """The verdict on forms and values, with the reference's results that it rests on."""
    allowances = Allowances(program, expected, precision)
    opinions = [lambda: dialect(program.dialect).second_opinion(program), *([witness] if witness else [])]
    outcome = _forms(actual, allowances, opinions) or judge_values(actual, allowances, opinions)
    if outcome.verdict is not Verdict.OK and outcome.symptom in (None, Symptom.VALUES):
        for reading in wider_readings(program, expected, precision):
            wider = judge_values(actual, Allowances(*reading), [])
            if wider.verdict is Verdict.OK or wider.doubt is Doubt.OPEN:
                return replace(wider, computed_wider=True), reading[1]
    return outcome, expected


def _in_the_reference_form(program: Program, expected: Evaluation, actual: Results) -> Results:
    """An incidental result may be wider. If it has a shape of its own, it is not compared."""
    incidental = [name for node in program.nodes for name in dialect(program.dialect).incidental(node)]
    reformed = dict(actual)
    for name in expected.values.keys() & incidental:
        value, got = expected.values[name], actual[name]
        reformed[name] = dtypes.convert(got if got.shape == value.data.shape else value.data, value.dtype)
    return reformed


def _forms(actual: Results, allowances: Allowances, opinions: Opinions) -> Outcome | None:
    for name, value in allowances.expected.values.items():
        got = actual[name]
        if got.shape != value.data.shape:
            if (
                not allowances.exact
                and len(allowances.program.nodes) > 1
                and allowances.runs.changes_shape(name)
            ):
                return undecided(Doubt.ROUNDING, "rounding can change the result's shape")
            if any((other := ask()) and name in other and other[name].shape == got.shape for ask in opinions):
                return IN_DOUBT
            reason = f"{name} has shape {list(got.shape)}, where it should have {list(value.data.shape)}"
            return Outcome(Verdict.WRONG, reason, Symptom.SHAPE, subject=name)
        if dtypes.name_of(got.dtype) != value.dtype:
            reason = f"{name} is {dtypes.name_of(got.dtype)}, where it should be {value.dtype}"
            return Outcome(Verdict.WRONG, reason, Symptom.DTYPE, subject=name)
    return None
