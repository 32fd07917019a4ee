"""Shrinking passes that simplify values, and remove the user's private data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ..._program import Program, Recipe, Tensor, dtypes, edits, roles
from ..._program.recipes import value_classes
from ..search import Likeness, Search
from ..simplicity import FEW_ELEMENTS

_ONES = Recipe("full", 0, 0, 1)
_EACH_ELEMENT = 16  # up to here every element is simplified by itself
_ANONYMOUS_DIGITS = 2  # a few numbers this short tell nothing of a model


def _numeric(program: Program) -> list[str]:
    fixed = roles.setting_inputs(program) | roles.matched_scalars(program)
    names = [name for name, tensor in program.inputs.items() if tensor.dtype != "string" and tensor.size]
    return [name for name in names if name not in fixed]


def _filled(program: Program, names: Sequence[str], data: Recipe | np.ndarray) -> Program:
    return edits.with_inputs(program, {name: edits.with_values(program.inputs[name], data) for name in names})


def _likeness(search: Search, name: str) -> Likeness:
    """A private input may be replaced even if less of the fault then shows. Any other may not."""
    return Likeness.KEPT if search.best.inputs[name].private else Likeness.WHOLE


def plain_values(search: Search) -> None:
    """Replace each whole input by ones, small integers, or random values of the same range."""
    names = _numeric(search.best)
    data = [name for name in names if name in roles.data_inputs(search.best)]
    if len(data) > 1:
        search.attempt(_filled(search.best, data, _ONES), Likeness.WHOLE)
    for seed, name in enumerate(names):
        for likeness in dict.fromkeys((Likeness.WHOLE, _likeness(search, name))):
            tensor = search.best.inputs[name]
            fills = _ordinary(tensor, seed, search.cached.slow) if name in data else _places(tensor)
            if search.attempt_any((_filled(search.best, [name], fill) for fill in fills), likeness):
                break


def _ordinary(tensor: Tensor, seed: int, few: bool) -> Iterator[Recipe | np.ndarray]:
    yield _ONES
    if tensor.size == 1:
        return
    if tensor.size <= FEW_ELEMENTS:
        yield np.arange(tensor.size) % 9 + 1
    yield Recipe("integers", seed, 1, 9)
    yield Recipe("full", 0, 0, -1)
    values = dtypes.widen(tensor.values).real.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (_short(bound, 2) for bound in (finite.min(), finite.max())) if finite.size else (0, 1)
    yield Recipe("full", 0, 0, _short(max(low, high, key=abs), 1))
    yield Recipe("integers", seed + 100, -9, 9)
    if not few:
        yield Recipe("integers", seed + 200, 1, 9)
        yield Recipe("normal", seed)
    if math.isfinite(high - low):
        yield Recipe("uniform", seed, low, high)
    if tensor.private and tensor.size > _EACH_ELEMENT:
        yield from value_classes(tensor.dtype).values()


def _places(tensor: Tensor) -> Iterator[Recipe | np.ndarray]:
    """Simple values for an index input: one index throughout, or each index in turn."""
    yield from (Recipe("full", 0, 0, place) for place in (0, 1, -1))
    yield np.arange(tensor.size) % (max(int(tensor.values.max()), 0) + 1)
    yield Recipe("integers", 0, int(tensor.values.min()), int(tensor.values.max()))


def _short(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")


def sparse_values(search: Search) -> None:
    """In a long input of literal values, set to 1 all the elements that the fault does not need."""
    for name in _numeric(search.best):
        tensor = search.best.inputs[name]
        if tensor.size <= _EACH_ELEMENT or isinstance(tensor.data, Recipe):
            continue
        odd = np.flatnonzero(dtypes.widen(tensor.values) != 1)
        while len(odd) > 1:
            halves = (odd[: len(odd) // 2], odd[len(odd) // 2 :])
            kept = (rest for gone, rest in (halves, halves[::-1]) if _attempt_ones(search, name, gone))
            odd = next(kept, odd[:0])


def _attempt_ones(search: Search, name: str, places: np.ndarray) -> bool:
    values = search.best.inputs[name].values.copy()
    values.flat[places] = 1
    return search.attempt(edits.with_fields(search.best, [name], data=values), Likeness.WHOLE)


def plain_elements(search: Search) -> None:
    """Replace each of the few remaining elements by the simplest number that keeps the fault."""
    for name in _numeric(search.best):
        tensor = search.best.inputs[name]
        if tensor.layout.broadcast or tensor.dtype.startswith("complex"):
            continue
        odd = np.flatnonzero(dtypes.widen(tensor.values) != 1)
        if len(odd) > FEW_ELEMENTS:
            continue
        if len(odd) > 1 or tensor.private:
            rounded = (_filled(search.best, [name], values) for values in _rounded(tensor))
            search.attempt_any(rounded, _likeness(search, name))
        if len(odd) <= (4 if search.cached.slow else _EACH_ELEMENT):
            for place in odd:
                _simplify(search, name, int(place))
        _disown(search, name)


def _rounded(tensor: Tensor) -> Iterator[np.ndarray]:
    if not dtypes.is_float(tensor.dtype):
        return
    values = dtypes.widen(tensor.values)
    for digits in range(1, _ANONYMOUS_DIGITS + 1):
        yield np.vectorize(_short)(values, digits)
    if (
        np.isfinite(values).all() and abs(values.mean()) > 8 * values.std()
    ):  # the spread would be rounded away
        yield _short(values.mean(), 1) + np.vectorize(_short)(values - values.mean(), 1)


def _simplify(search: Search, name: str, place: int) -> None:
    tensor = search.best.inputs[name]
    number = dtypes.widen(tensor.values).flat[place].item()
    whole = not dtypes.is_float(tensor.dtype)
    least, most = dtypes.integer_range(tensor.dtype) if whole else (-math.inf, math.inf)

    def becomes(plainer: float) -> bool:
        if not least <= plainer <= most or (whole and plainer != int(plainer)):
            return False
        values = search.best.inputs[name].values.copy()
        values.flat[place] = dtypes.convert(np.asarray(int(plainer) if whole else plainer), tensor.dtype)
        return search.attempt(edits.with_fields(search.best, [name], data=values), Likeness.WHOLE)

    if any(map(becomes, (1, 0, 2, -1, 0.5, -2, 3))) or not math.isfinite(number) or not number:
        return
    sign, decades = int(math.copysign(1, number)), math.log10(abs(number))
    step = 1 if decades > 0 else -1
    before = search.best
    # A larger integer could overflow, which is another fault.
    last = int(decades) + (0 if whole else step)
    search.bisect(range(step, last + step, step), lambda power: becomes(sign * 10**power))
    if search.best is before and whole:
        for extra in (0, 1):  # integers go wrong at powers of two
            powers = range(2, abs(number).bit_length())
            search.bisect(powers, lambda power, extra=extra: becomes(sign * (2**power + extra)))  # type: ignore[misc]
    if search.best is before:
        any(becomes(_short(number, digits)) for digits in (1, 2, 3, 5))


def _disown(search: Search, name: str) -> None:
    """Mark an input as not private once it holds only short numbers, or a single integer."""
    tensor = search.best.inputs[name]
    if tensor.private and tensor.size and not tensor.dtype.startswith("complex"):
        odd = [float(number) for number in dtypes.widen(tensor.values).flat if number != 1]
        rounded = dtypes.convert(
            np.array([_short(number, _ANONYMOUS_DIGITS) for number in odd]), tensor.dtype
        )
        short = np.array_equal(rounded.astype(np.float64), odd, equal_nan=True)
        if short or (len(odd) == 1 and not dtypes.is_float(tensor.dtype)):
            search.attempt(edits.with_fields(search.best, [name], private=False))


def disown_settings(search: Search) -> None:
    """Mark as not private the inputs that act as attributes: shapes, axes, a graph's constant scalars."""
    fixed = roles.setting_inputs(search.best) | roles.matched_scalars(search.best)
    names = [name for name in fixed if search.best.inputs[name].private]
    names += [name for name, tensor in search.best.inputs.items() if tensor.private and not tensor.size]
    search.attempt(edits.with_fields(search.best, names, private=False))
    for name in _numeric(search.best):
        if not search.best.inputs[name].shape:
            _disown(search, name)
