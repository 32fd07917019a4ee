"""Testing whether a backend's results equal the reference's under other allowed choices."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from operator import or_

import numpy as np

from .._program import dtypes
from .choices import Picker, gap, same
from .contract import Evaluation, Trait, Value
from .openness import Arrays, Open
from .precision import Precision

_TURNS, _DRAWS = 16, 16  # runs that take each option in order, and runs that pick at random
_FEW_RUNS = 3  # of each kind, for a large Program
_LARGE = 1 << 20  # elements
_REACH = 8  # times what the choices that were tried did to a result, for those that were not


def _held(value: Value) -> np.ndarray:
    """Rounded to its dtype, in a type that NumPy computes on."""
    return dtypes.widen(dtypes.convert(np.asarray(value.data), value.dtype))


def _finite(sizes: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(sizes), sizes, 0)


class _ChoiceMatcher:
    """Compares one of the backend's results with that of each run of the reference."""

    def __init__(self, value: Value, actual: np.ndarray, roundoff: float, terms: int) -> None:
        """`roundoff` is 0 if the Program is exact."""
        self.reference, self.actual = _held(value), dtypes.widen(actual)
        self._dtype, self._roundoff, self._terms = value.dtype, roundoff, terms
        self.matched = np.zeros(actual.shape, bool)  # near what some run gave, unlike the reference
        self.moved = np.zeros(actual.shape, bool)  # by some run, so it surely depends on a choice
        self.nearest = gap(self.reference, self.actual)
        self.spread = 0.0  # the most that a choice moved any element
        self.lost = dtypes.is_float(value.dtype) and not np.isfinite(self.reference).all()
        self._seen = [self.reference]
        self._known = self.reference  # a finite value of each element, if any run gave one

    def rooms(self, other: np.ndarray) -> tuple[np.ndarray | float, np.ndarray | float]:
        """Two tolerances round `other`: the backend surely chose it, and it may have chosen it."""
        if not self._roundoff or self._dtype in ("bool", "string"):
            return 0.0, 0.0
        if not dtypes.is_float(self._dtype):
            return 0.0, 1.0
        size, change = _finite(np.abs(other)), _finite(gap(other, self.reference))
        own = 8 * self._roundoff * size + dtypes.ulp(size, self._dtype)
        usual = float(np.median(size[size > 0])) if size.any() else 0.0
        terms = 4 * self._roundoff * usual + 4 * min(self._roundoff, 2.0**-24) * self._terms**0.5 * usual
        # Terms that cancel leave their errors behind, and are as large as what the choice changed.
        cancelled = min(2.0**16 * self._roundoff, 1 / 16) * change.max(initial=0)
        gain = 32 if self._roundoff < 2.0**-16 else 2
        return own + np.fmin(terms, change / 16), gain * (own + terms) + cancelled

    def add(self, other: np.ndarray) -> bool:
        """Take in a run's result. True if an element has a value that no earlier run gave it."""
        error, moved = gap(other, self.actual), ~same(other, self.reference)
        self.matched |= moved & (error <= self.rooms(other)[1])
        self.moved |= moved
        self.nearest = np.fmin(self.nearest, error)
        change = gap(other, self._known)
        self.spread = max(self.spread, float(_finite(change).max(initial=0)))
        if dtypes.is_float(self._dtype):
            self.lost |= not np.isfinite(other).all()
            self._known = np.where(np.isfinite(self._known), self._known, other)
        new = not reduce(or_, (same(other, seen) for seen in self._seen)).all()
        if new and len(self._seen) <= _TURNS:
            self._seen.append(other)
        return new


def _pickers(first: Picker, large: bool) -> Iterator[tuple[Picker, bool]]:
    """Each run's picker, and whether it picks at random. `first` has run before the second is made."""
    yield first, False
    if first.options > 1:
        turns = 1 if math.isinf(first.options) else min(int(first.options), _FEW_RUNS if large else _TURNS)
        yield from ((Picker(turn, turn), False) for turn in range(1, turns))
        draws = _FEW_RUNS if large or not first.picks else _DRAWS
        yield from ((Picker(None, _TURNS + draw), True) for draw in range(draws))


def _roundoff(dtype: str, expected: Evaluation, traits: Sequence[Trait], precision: Precision) -> float:
    kinds = {expected.narrowest, *[dtype] * dtypes.is_float(dtype)}
    stated = {precision.of(kind, reduce(or_, traits, Trait.NONE)) for kind in kinds}
    if stated == kinds and all(Trait.EXACT in each for each in traits):
        return 0.0
    return max(dtypes.float_format(kind).roundoff for kind in stated)


def try_choices(
    expected: Evaluation,
    actual: Arrays,
    run: Callable[[Picker], Evaluation | None],
    dependents: Callable[[], Arrays],
    traits: Sequence[Trait],
    precision: Precision,
    elements: int,
) -> Open:
    """Compare `actual` with the reference's results under other choices.

    It has chosen only if one run explains all of it. `run` gives None if its choices make the Program
    invalid, and `dependents` the elements that depend on a pick. `traits` has those of each node.
    """
    results = {
        name: _ChoiceMatcher(
            value, actual[name], _roundoff(value.dtype, expected, traits, precision), expected.terms
        )
        for name, value in expected.values.items()
        if name in actual and actual[name].shape == value.data.shape
    }
    first, large = Picker(), elements > _LARGE
    complete, bounded = True, True
    with np.errstate(all="ignore"):
        for picker, at_random in _pickers(first, large):
            evaluation = run(picker)
            others = {name: _held(evaluation.values[name]) for name in results} if evaluation else {}
            if not others or any(others[name].shape != actual[name].shape for name in results):
                complete = bounded = False
                continue
            news = [result.add(others[name]) for name, result in results.items()]
            few = picker.options <= (1 if large else _TURNS) and not picker.leaned
            complete &= few and not (at_random and any(news))
            found = None if picker.tolerated else _explained(results, others, only=first.options == 1)
            if found:
                return found
        if first.options == 1 and bounded and not first.tolerated:
            return Open()
        unknown = {name: result.matched for name, result in results.items()}
        for name, mask in ({} if complete else dependents()).items():
            if (result := results.get(name)) is not None:
                within = (result.nearest <= _REACH * result.spread) | (result.lost & np.isinf(result.nearest))
                depends = mask | result.moved
                unknown[name] = np.asarray(unknown[name] | (depends & (within | (not bounded))))
    return Open(unknown=unknown)


def _explained(results: Mapping[str, _ChoiceMatcher], others: Arrays, only: bool) -> Open | None:
    """The masks if this run explains the backend. If it is the `only` run, it may explain just a part."""
    chosen, unknown = {}, {}
    missed = faulty = False
    for name, result in results.items():
        other = others[name]
        error, moved = gap(other, result.actual), ~same(other, result.reference)
        close, near = result.rooms(other)
        chosen[name], unknown[name] = moved & (error <= close), moved & (error > close) & (error <= near)
        off = gap(result.reference, result.actual) > result.rooms(result.reference)[1]
        missed |= bool((moved & (error > near)).any())
        faulty |= bool((off & (error > near)).any())
    # Where the backend mixed this run with the reference, masks would leave nothing to fail.
    if (only and faulty) or not (missed or faulty):
        return Open(chosen, unknown)
    return None
