"""From a backend's results to a verdict."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from .._dialects import Evaluation, Precision, Trait, Value, dialect
from .._program import Program, dtypes
from .allowance import Allowances, distance, finite_size, row_rms
from .outcome import Mismatch, Outcome, Symptom, Verdict
from .scattering import scattering_loss

Results = Mapping[str, np.ndarray]
_FEW = 1 / 64  # of a result's elements


@dataclass(frozen=True, eq=False)
class _Result:
    """One result that is beyond its allowance somewhere."""

    name: str
    expected: Value
    actual: np.ndarray
    error: np.ndarray
    allowance: np.ndarray
    bad: np.ndarray


def judge(
    program: Program,
    expected: Evaluation,
    actual: Results,
    precision: Precision | None = None,
    witness: Callable[[], Results | None] | None = None,
) -> Outcome:
    """Compare `actual` with the reference. `witness` asks one more implementation, should they differ."""
    precision = precision or Precision()
    actual = _in_the_reference_form(program, expected, actual)
    allowances = Allowances(program, expected, precision)
    with np.errstate(all="ignore"):
        opinions = [lambda: dialect(program.dialect).second_opinion(program), *([witness] if witness else [])]
        outcome = _forms(expected, actual, allowances, opinions)
        outcome = outcome or _values(program, expected, actual, precision, allowances, opinions)
    return replace(outcome, expected=expected, actual=actual, precision=precision)


def _in_the_reference_form(program: Program, expected: Evaluation, actual: Results) -> Results:
    """What is saved for backward may be wider. If it has a shape of its own, it is not compared."""
    traits = dialect(program.dialect).traits
    saved = [name for node in program.nodes if Trait.SAVES in traits(node) for name in node.outputs[1:]]
    reformed = dict(actual)
    for name in expected.values.keys() & saved:
        value, got = expected.values[name], actual[name]
        reformed[name] = dtypes.convert(got if got.shape == value.data.shape else value.data, value.dtype)
    return reformed


_IN_DOUBT = Outcome(
    Verdict.UNDECIDED, "the reference is in doubt: a second implementation sides with the backend"
)


def _forms(
    expected: Evaluation,
    actual: Results,
    allowances: Allowances,
    opinions: list[Callable[[], Results | None]],
) -> Outcome | None:
    for name, value in expected.values.items():
        got = actual[name]
        if got.shape != value.data.shape:
            if not allowances.shape_is_settled(name):
                return Outcome(Verdict.UNDECIDED, "rounding can change the result's shape")
            if any((other := ask()) and name in other and other[name].shape == got.shape for ask in opinions):
                return _IN_DOUBT
            reason = f"{name} has shape {list(got.shape)}, where it should have {list(value.data.shape)}"
            return Outcome(Verdict.WRONG, reason, Symptom.SHAPE, subject=name)
        if dtypes.name_of(got.dtype) != value.dtype:
            reason = f"{name} is {dtypes.name_of(got.dtype)}, where it should be {value.dtype}"
            return Outcome(Verdict.WRONG, reason, Symptom.DTYPE, subject=name)
    return None


def _values(
    program: Program,
    expected: Evaluation,
    actual: Results,
    precision: Precision,
    allowances: Allowances,
    opinions: list[Callable[[], Results | None]],
) -> Outcome:
    wide = {name: dtypes.widen(actual[name]) for name in expected.values}
    errors = {name: distance(value.data, wide[name], value.dtype) for name, value in expected.values.items()}
    differing = [name for name, error in errors.items() if error.any()]
    if not differing:
        return Outcome(Verdict.OK)

    failing: list[_Result] = []

    def excess() -> float:
        failing.clear()
        for name in differing:
            allowance = allowances.of(name)
            bad = np.asarray(errors[name] > allowance)
            if bad.any():
                failing.append(_Result(name, expected.values[name], wide[name], errors[name], allowance, bad))
        return max(map(_excess, failing), default=0.0)

    if excess():
        allowances.widen(excess)
    failing = [result for result in failing if not _strays(result, allowances)]
    if not failing:
        return _passed(expected, allowances)

    if not allowances.known:
        return Outcome(Verdict.UNDECIDED, "rounding errors alone make the program invalid")
    left_open = dialect(program.dialect).open_elements(program, actual, precision)
    failing = _without(failing, left_open.chosen)
    if not failing:
        return _passed(expected, allowances)
    failing = _without(failing, left_open.unknown)
    if not failing:
        return Outcome(Verdict.UNDECIDED, "the specification leaves the differing elements open")
    for ask in opinions:
        failing = _without(failing, _agreement(failing, ask()))
        if not failing:
            return _IN_DOUBT

    wrong = [
        replace(r, bad=r.bad & (r.error > allowances.wrong_beyond(r.name) * r.allowance)) for r in failing
    ]
    if any(result.bad.any() for result in wrong):
        stock = dialect(program.dialect).stock(program) or {}
        wrong = [replace(r, bad=r.bad & ~_excused(r, stock.get(r.name), expected, allowances)) for r in wrong]
        wrong = [replace(r, bad=r.bad & ~_lost_in_scattering(program, r)) for r in wrong]
        wrong = [replace(r, bad=r.bad & _beyond_a_step(r, allowances)) for r in wrong]
    wrong = [result for result in wrong if result.bad.any()]
    if not wrong:
        failing = [replace(r, bad=r.bad & (r.error > allowances.tipped(r.name))) for r in failing]
        failing = [result for result in failing if result.bad.any()]
        if not failing:
            return _passed(expected, allowances)
    mismatch = max(map(_mismatch, wrong or failing), key=lambda found: found.excess)
    verdict = Verdict.WRONG if wrong else Verdict.IMPRECISE
    return Outcome(verdict, _describe(mismatch), Symptom.VALUES, mismatch, mismatch.name)


def _passed(expected: Evaluation, allowances: Allowances) -> Outcome:
    if _proves_something(expected, allowances):
        return Outcome(Verdict.OK)
    return Outcome(Verdict.UNDECIDED, "rounding errors are as large as the values: all zeros would pass")


def _proves_something(expected: Evaluation, allowances: Allowances) -> bool:
    """False if all zeros would pass where zero is not the answer."""
    nonzero = False
    for name, value in expected.values.items():
        if value.dtype == "string":
            return True
        for part in (np.s_[:64], np.s_[:]):  # the first few nearly always settle it
            data = value.data.flat[part]
            if (distance(data, np.zeros_like(data), value.dtype) > allowances.of(name).flat[part]).any():
                return True
        nonzero |= bool(dtypes.convert(value.data, value.dtype).any())
    return not nonzero


def _without(failing: list[_Result], masks: Results) -> list[_Result]:
    """The results that still fail if anything goes at the masked elements."""
    narrowed = [
        replace(r, bad=r.bad & ~masks[r.name], allowance=np.where(masks[r.name], np.inf, r.allowance))
        if r.name in masks
        else r
        for r in failing
    ]
    return [result for result in narrowed if result.bad.any()]


def _agreement(failing: list[_Result], other: Results | None) -> Results:
    """Where another implementation gives what the backend gave, and not what the reference did."""
    masks = {}
    for result in failing:
        values = (other or {}).get(result.name)
        if values is not None and values.shape == result.actual.shape:
            values, dtype = dtypes.widen(values), result.expected.dtype
            near = distance(values, result.actual, dtype) <= result.allowance
            masks[result.name] = near & (distance(result.expected.data, values, dtype) > result.allowance)
    return masks


def _excused(
    result: _Result, stock: np.ndarray | None, expected: Evaluation, allowances: Allowances
) -> np.ndarray:
    """The errors that are only a loss of digits, however many allowances they span."""
    dtype, error = result.expected.dtype, result.error
    if not dtypes.is_float(dtype):
        return np.zeros(error.shape, bool)
    size = finite_size(result.expected.data)
    form = dtypes.float_format(dtype)
    flushed = (np.abs(result.expected.data) < form.smallest_normal) & (result.actual == 0)
    if allowances.exact:
        # A cast that truncates, or one that was skipped because the next undoes it.
        through_narrower = dtypes.float_format(expected.narrowest).digits < form.digits
        step = dtypes.ulp(size, expected.narrowest if through_narrower else dtype)
        return np.asarray(flushed | ((through_narrower | (result.allowance > 0)) & (error <= step)))
    bound = allowances.worst_case(result.name)
    if stock is not None and stock.shape == error.shape:
        own = distance(result.expected.data, dtypes.widen(stock), dtype)
        if allowances.narrow_backward:
            flushed = flushed | (error <= 2 * own)
        own = np.where(np.isfinite(own), own, 0)
        bound = np.fmax(bound, 2 * np.fmax(own, row_rms(own)))
    # No excuse covers a NaN for a number, or an error as large as the values round it.
    return np.asarray(flushed | ((error <= bound) & (error < np.fmax(size, row_rms(size)) / 2)))


def _strays(result: _Result, allowances: Allowances) -> bool:
    """Whether just a few sums are off, as those are whose terms come in long runs of one sign.

    Or just a few elements, as those behind a quantiser are where it met a tie. A kernel that keeps too few
    digits loses them in many.
    """
    if result.bad.mean() > _FEW:
        return False
    if not (result.bad & _beyond_a_step(result, allowances)).any():
        return True
    if not dtypes.is_float(result.expected.dtype):
        return False
    near = allowances.wrong_beyond(result.name) * result.allowance
    return not (result.bad & (result.error > np.fmin(allowances.worst_order(result.name), near))).any()


def _beyond_a_step(result: _Result, allowances: Allowances) -> np.ndarray:
    return np.asarray(result.error > result.allowance + allowances.one_step(result.name))


def _lost_in_scattering(program: Program, result: _Result) -> np.ndarray:
    dtype = result.expected.dtype
    return np.asarray(dtypes.is_float(dtype) and result.error <= scattering_loss(program, result.name, dtype))


def _excess(result: _Result) -> float:
    return float(
        np.max(result.error[result.bad] / np.broadcast_to(result.allowance, result.bad.shape)[result.bad])
    )


def _mismatch(result: _Result) -> Mismatch:
    excess = _excess(result)
    allowance = np.broadcast_to(result.allowance, result.error.shape)
    expected = result.expected
    return Mismatch(
        result.name, expected.dtype, expected.data, result.actual, allowance, np.asarray(result.bad), excess
    )


def _describe(mismatch: Mismatch) -> str:
    index = tuple(int(place) for place in np.unravel_index(int(np.argmax(mismatch.bad)), mismatch.bad.shape))
    digits = 17 if mismatch.dtype in ("float64", "complex128") else 8
    got, wanted = (
        format(values[index], f".{digits}g" if dtypes.is_float(mismatch.dtype) else "")
        for values in (mismatch.actual, mismatch.expected)
    )
    count = f"{int(mismatch.bad.sum()):,} of {mismatch.bad.size:,} elements off"
    return f"{mismatch.name}{list(index) if index else ''} is {got}, where it should be {wanted} ({count})"
