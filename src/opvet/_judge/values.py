"""The verdict on results that have the right shapes and dtypes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .._dialects import Trait, Value, dialect
from .._dialects.conventions import broken_convention
from .._program import dtypes
from . import nearness, together
from .allowance import Allowances
from .distance import distance, finite_size, sample
from .outcome import Doubt, Mismatch, Outcome, Symptom, Verdict, undecided
from .widths import out_of_range

Masks = Mapping[str, np.ndarray]
Opinions = Sequence[Callable[[], Mapping[str, np.ndarray] | None]]

IN_DOUBT = undecided(
    Doubt.REFERENCE, "the reference is in doubt: a second implementation sides with the backend"
)
MOST_CONTROLLED = 16  # nodes of a case that a control may settle
_LARGEST = np.finfo(np.float64).max
_FEW = 1 / 64  # of a result's elements


@dataclass(eq=False)
class _Result:
    """One result that differs from the reference's. Where it is not compared, its error is 0."""

    name: str
    expected: Value
    actual: np.ndarray
    error: np.ndarray
    allowances: Allowances
    ignored: np.ndarray | bool = False

    @property
    def is_float(self) -> bool:
        return dtypes.is_float(self.expected.dtype)

    def ignore(self, mask: np.ndarray | bool) -> None:
        self.ignored = self.ignored | mask
        self.error = np.where(mask, 0, self.error)

    def allowance(self) -> np.ndarray:
        room = self.allowances.of(self.name)
        if self.is_float:
            room = np.fmin(room, nearness.beside_the_rest(self.allowances, self.name, self.error))
        elif self.allowances.runs.usual:
            # Where a step can tip only one way, nothing between its two values is right.
            spreads = [
                runs[self.name] for runs in (self.allowances.runs.usual, self.allowances.runs.edges) if runs
            ]
            reached = np.any([spread.many | (spread.other == self.actual) for spread in spreads], 0)
            room = np.where(reached, room, 0)
        return np.asarray(room if self.ignored is False else np.where(self.ignored, np.inf, room))

    def mismatch(self, room: np.ndarray, allowance: np.ndarray) -> Mismatch | None:
        """The elements that are beyond `room`, or else what the errors show together."""
        bad, bias = np.asarray(self.error > np.fmin(room, _LARGEST)), None  # no room covers a NaN
        if bad.any():
            excess = float(np.max(self.error[bad] / np.fmin(allowance[bad], _LARGEST)))
        elif not self.is_float or self.allowances.exact:
            return None
        elif (excess := together.typical(self.expected.data, self.error, room)) > 1:
            allowance = np.fmin(allowance, room / 2)
            bad = np.asarray(self.error > room / 2)
        elif bias := together.bias(self.allowances, self.name, self._compared(), room):
            bad = np.asarray(finite_size(self.expected.data) > 2 * self.allowances.own(self.name))
            bad &= (allowance > 0) & (allowance < np.inf)
            excess = abs(bias.scale) / bias.explained
        else:
            return None
        data, dtype = self.expected.data, self.expected.dtype
        return Mismatch(self.name, dtype, data, self.actual, allowance, bad, excess, bias)

    def _compared(self) -> np.ndarray:
        return self.actual if self.ignored is False else np.where(self.ignored, np.nan, self.actual)

    def beyond_allowance(self) -> Mismatch | None:
        allowance = self.allowance()
        return self.mismatch(allowance, allowance)

    def beyond_limit(self) -> Mismatch | None:
        allowance = self.allowance()
        if not self.is_float:
            return self.mismatch(allowance + nearness.one_step(self.allowances, self.name), allowance)
        limit = np.fmax(nearness.limit(self.allowances, self.name, self.error), allowance)
        telling = finite_size(self.expected.data) > allowance
        blank = telling & (self.actual == 0) & (self.error > 0)
        if blank.sum() > max(telling.sum() / 2, 1):  # no loss of digits gives zeros, however loose the sums
            limit = np.where(blank, allowance, limit)
        if self.allowances.has_fused_quantiser and not (self.error > limit).any():
            return None  # a table or a fixed-point scale may be a step off in every element
        return self.mismatch(limit, allowance)


def judge_values(actual: Mapping[str, np.ndarray], allowances: Allowances, opinions: Opinions) -> Outcome:
    results = []
    for name, value in allowances.expected.values.items():
        wide = dtypes.widen(actual[name])
        if (error := distance(value.data, wide, value.dtype)).any():
            results.append(_Result(name, value, wide, error, allowances))
    if not results:
        return Outcome(Verdict.OK)
    failing = list(results)

    def excess() -> float:
        found = {result: mismatch for result in failing if (mismatch := result.beyond_allowance())}
        failing[:] = found
        return max((mismatch.excess for mismatch in found.values()), default=0.0)

    def fails() -> bool:
        if excess():
            allowances.widen(excess)
        return bool(failing)

    def fails_without(masks: Masks) -> bool:
        masked = [result for result in failing if np.any(masks.get(result.name, False))]
        for result in masked:
            result.ignore(masks[result.name])
        return not masked or fails()  # what is left may be near enough for more runs to matter

    if not fails() or not fails_without({result.name: _strays(result) for result in failing}):
        return _passed(results, allowances)
    if not allowances.known:
        return undecided(Doubt.ROUNDING, "rounding errors alone make the program invalid")
    program = allowances.program
    left_open = dialect(program.dialect).open_elements(program, actual, allowances.precision)
    if not fails_without(left_open.chosen):
        return _passed(results, allowances)
    if not fails_without(left_open.unknown):
        return undecided(Doubt.OPEN, "the specification leaves the differing elements open")
    off = _worst([result.beyond_allowance() for result in failing])
    if not fails_without({result.name: _lost(result) | _overflowed(result) for result in failing}):
        reason = "rounding on the way can give NaN or infinity here"
        return undecided(Doubt.ROUNDING, reason, mismatch=off, unsettled=True)
    moved = out_of_range(program, allowances.expected, allowances.precision, actual)
    if not fails_without({result.name: moved.get(result.name, 0) > result.allowance() for result in failing}):
        reason = "a value does not fit in float16, so the result depends on which values the backend stores"
        return undecided(Doubt.ROUNDING, reason, mismatch=off, unsettled=True)
    for ask in opinions:
        other = ask() or {}
        if not fails_without({result.name: _agreement(result, other.get(result.name)) for result in failing}):
            return IN_DOUBT
    return _accusation(failing, allowances)


def _accusation(failing: Sequence[_Result], allowances: Allowances) -> Outcome:
    wrong = _worst([result.beyond_limit() for result in failing])
    loosened = False
    if wrong and _may_be_loose(wrong, allowances):
        allowances.runs.loosen(lambda: any(map(_is_far_beyond_noise, failing)))
        wrong, loosened = _worst([result.beyond_limit() for result in failing]), True
    if wrong:
        outcome = _faulty(Verdict.WRONG, wrong)
        convention = broken_convention(
            allowances.program, wrong.name, wrong.expected, wrong.actual, wrong.bad
        )
        return replace(outcome, reason=f"{outcome.reason}. {convention}") if convention else outcome
    near = [mismatch for result in failing if (mismatch := result.beyond_allowance())]
    if visible := _worst([mismatch for mismatch in near if _is_visible(mismatch, allowances, loosened)]):
        if not loosened:
            return _faulty(Verdict.WRONG, visible)
        reason = "it is far off, but so is a kernel that rounds at every step"
        return undecided(Doubt.ROUNDING, reason, mismatch=visible, unsettled=True)
    if mismatch := _worst(near):
        return replace(_faulty(Verdict.IMPRECISE, mismatch), unsettled=True)
    return _passed(failing, allowances)  # only the bias of a long chain of additions was left


def _worst(found: Sequence[Mismatch | None]) -> Mismatch | None:
    return max(filter(None, found), key=lambda mismatch: mismatch.excess, default=None)


def _may_be_loose(mismatch: Mismatch, allowances: Allowances) -> bool:
    """Whether a kernel that rounds to half on the way, or adds in one chain, could be so far off."""
    has_nan = dtypes.is_float(mismatch.dtype) and np.isnan(mismatch.actual[mismatch.bad]).any()
    if allowances.settled or has_nan:
        return False
    return allowances.in_half or allowances.expected.terms > 1000


def _is_far_beyond_noise(result: _Result) -> bool:
    """Whether an error dwarfs the most that any run so far has moved any element of a large result."""
    runs = result.allowances.runs
    if not result.is_float or result.error.size < 64 or result.name not in runs.loose:
        return False
    moved = max(each[result.name].largest.max() for each in (runs.usual, runs.loose, runs.edges) if each)
    return bool((result.error > 64 * (moved + result.allowance())).any())


def _is_visible(mismatch: Mismatch, allowances: Allowances, anywhere: bool) -> bool:
    """Whether much of a result is off by a visible share, which is never merely imprecise."""
    if not dtypes.is_float(mismatch.dtype) or allowances.exact or allowances.has_fused_quantiser:
        return False
    size, error = finite_size(mismatch.expected), distance(mismatch.expected, mismatch.actual, mismatch.dtype)
    far = mismatch.bad & (error > np.fmax(nearness.VISIBLE * size, 2 * mismatch.allowance))
    if anywhere and (far & (error > size / 8) & (size >= np.median(size))).any():  # and not for being near 0
        return True
    return bool(far.sum() > np.count_nonzero(size) / 4)


def _faulty(verdict: Verdict, mismatch: Mismatch) -> Outcome:
    return Outcome(verdict, _describe(mismatch), Symptom.VALUES, mismatch, mismatch.name)


def as_wrong(outcome: Outcome, why: str) -> Outcome:
    """An `unsettled` outcome, once another case has shown a fault."""
    assert outcome.expected
    mismatch = outcome.mismatch
    for name, value in outcome.expected.values.items() if mismatch is None else ():
        actual = dtypes.widen(outcome.actual[name])
        with np.errstate(all="ignore"):
            error = distance(value.data, actual, value.dtype)
        if error.any():
            mismatch = Mismatch(name, value.dtype, value.data, actual, finite_size(error) / 2, error > 0, 2)
    assert mismatch
    found = _faulty(Verdict.WRONG, mismatch)
    context = outcome.expected, outcome.actual, outcome.precision, outcome.seconds
    return Outcome(found.verdict, f"{found.reason}; {why}", found.symptom, mismatch, found.subject, *context)


def _passed(results: Sequence[_Result], allowances: Allowances) -> Outcome:
    """Unless the room was so wide that it says nothing."""
    if len(allowances.program.nodes) <= MOST_CONTROLLED and any(map(_is_mostly_off, results)):
        return undecided(Doubt.ROUNDING, "it is far off, but rounding errors are as large", unsettled=True)
    nonzero = False
    for name, value in allowances.expected.values.items():
        if value.dtype == "string":
            return Outcome(Verdict.OK)
        for part in (np.s_[:64], np.s_[:]):  # the first few nearly always settle it
            data = value.data.flat[part]
            if (distance(data, np.zeros_like(data), value.dtype) > allowances.of(name).flat[part]).any():
                return Outcome(Verdict.OK)
        zeros = np.zeros_like(value.data)
        if dtypes.is_float(value.dtype) and together.bias(allowances, name, zeros, allowances.of(name)):
            return Outcome(Verdict.OK)
        nonzero |= bool(dtypes.convert(value.data, value.dtype).any())
    reason = "rounding errors are as large as the values: all zeros would pass"
    return undecided(Doubt.ROUNDING, reason, unsettled=True) if nonzero else Outcome(Verdict.OK)


def _is_mostly_off(result: _Result) -> bool:
    """Whether a quarter of a result is off by an eighth, in a way that only noise explains."""
    if not result.is_float or not result.allowances.runs.usual:
        return False
    size, error = finite_size(sample(result.expected.data)), sample(result.error)
    far = error > np.fmax(size / 8, sample(result.allowances.own(result.name)))
    # What is all but 0, as the gradient of a bias before a softmax is, has no digits to lose.
    far &= size > sample(result.allowance()) / 16
    return bool(far.sum() > np.count_nonzero(size) / 4)


def _strays(result: _Result) -> np.ndarray:
    """A few sums whose terms come in long runs of one sign, or a few elements behind a quantiser's tie.

    A kernel that keeps too few digits loses them in many.
    """
    allowances, allowance = result.allowances, result.allowance()
    bad = np.asarray(result.error > allowance)
    if not 0 < bad.mean() <= _FEW:
        return np.zeros_like(bad)
    reach = allowance + nearness.one_step(allowances, result.name)
    if result.is_float:
        reach = np.fmax(reach, np.fmin(allowances.climb(result.name), 32 * allowance))
    return np.asarray(bad & (result.error <= reach))


def _lost(result: _Result) -> np.ndarray:
    """Where the backend has no number, and noise left the reference without one too. Or the reverse."""
    spread = result.allowances.runs.usual.get(result.name)
    if spread is None or not result.is_float:
        return np.zeros((), bool)
    lost = (spread.lost | np.isinf(result.allowance())) & ~np.isfinite(result.actual)
    steps = result.allowances.inexact
    composite = any(Trait.STAGED in traits and Trait.POINTWISE not in traits for traits in steps)
    if composite or len(steps) > 1:  # a value on the way may be rounded into a function's domain
        lost |= np.isnan(result.expected.data) & np.isinf(spread.largest)
    return np.asarray(lost)


def _overflowed(result: _Result) -> np.ndarray:
    """NaN for a sum that is too large for its dtype. Its stored parts may overflow with both signs."""
    in_parts = any(Trait.STAGED | Trait.SUMS in traits for traits in result.allowances.inexact)
    if not in_parts or not result.is_float:
        return np.zeros((), bool)
    largest = dtypes.float_format(result.expected.dtype).largest
    return np.asarray((finite_size(result.expected.data) > largest) & np.isnan(result.actual))


def _agreement(result: _Result, other: np.ndarray | None) -> np.ndarray:
    """Where another implementation gives what the backend gave, and not what the reference did."""
    if other is None or other.shape != result.actual.shape:
        return np.zeros((), bool)
    other, dtype, allowance = dtypes.widen(other), result.expected.dtype, result.allowance()
    near = distance(other, result.actual, dtype) <= allowance
    return np.asarray(near & (distance(result.expected.data, other, dtype) > allowance))


def _describe(mismatch: Mismatch) -> str:
    if mismatch.bias:
        return f"{mismatch.name} is {1 + mismatch.bias.scale:.5g} times what it should be, on average"
    index = tuple(int(place) for place in np.unravel_index(int(np.argmax(mismatch.bad)), mismatch.bad.shape))
    digits = 17 if mismatch.dtype in ("float64", "complex128") else 8
    got, wanted = (
        format(values[index], f".{digits}g" if dtypes.is_float(mismatch.dtype) else "")
        for values in (mismatch.actual, mismatch.expected)
    )
    count = f"{int(mismatch.bad.sum()):,} of {mismatch.bad.size:,} elements off"
    return f"{mismatch.name}{list(index) if index else ''} is {got}, where it should be {wanted} ({count})"
