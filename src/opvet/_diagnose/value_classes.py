"""Finding which values a fault depends on: signs, zeros, fractions, magnitudes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import starmap, zip_longest

import numpy as np

from .._program import Program, Recipe, Tensor, dtypes, edits, roles
from .._program.resize import resize, variables
from .._program.trigger import Condition
from .extents import crowded, roomy
from .observation import Observation
from .survey import Survey, filled, free_inputs

_SEEDS = 6
_STEPS = 9
_MARGIN = 1.25  # more than the bisection of a bound leaves open

_WITHOUT: Mapping[str, Callable[[np.ndarray], np.ndarray]] = {
    "negative": np.abs,
    "positive": lambda values: -abs(values),
    "zero": lambda values: np.where(values == 0, 1, values),
    "fraction": np.trunc,
}
"""For each kind of value that is common, the least change that takes it away."""

_ORDINARY: Sequence[tuple[Recipe, float]] = (
    (Recipe("integers", 0, 1, 3), 1),
    (Recipe("integers", 0, -3, -1), 1),
    (Recipe("integers", 0, 1, 7), 0.25),
    (Recipe("integers", 0, -7, -1), 0.25),
)
"""Whole numbers and quarters of either sign. They are few, so that equal values meet too."""

_SPANS = ((-4.0, 4.0), (-4.0, -0.01), (0.01, 4.0), (-90.0, 90.0))
_FACTORS = (2.0, 1 / 30, 30.0, 3000.0, 1 / 3000)
_DECADES = ((1e-3, 1e3), (1e-4, 1.0), (1.0, 1e4))


def _changed(program: Program, name: str, change: Callable[[np.ndarray], np.ndarray]) -> Program:
    tensor = program.inputs[name]
    with np.errstate(all="ignore"):
        return edits.with_inputs(
            program, {name: edits.with_values(tensor, change(dtypes.widen(tensor.values)))}
        )


def _numbers(program: Program) -> list[str]:
    return [name for name in free_inputs(program) if program.inputs[name].dtype not in ("string", "bool")]


def _ordinary(program: Program, recipe: Recipe, step: float, seed: int) -> Program:
    program = filled(program, Recipe(recipe.kind, seed, recipe.low, recipe.high))
    for name in _numbers(program):
        if step != 1 and dtypes.is_float(program.inputs[name].dtype):
            program = _changed(program, name, lambda values: values * step)
    return program


def _record(survey: Survey, program: Program) -> bool | None:
    """Run a case that differs only in its values, and add it to the samples. Gives whether it failed."""
    failed = survey.fails(program)
    if failed is None or (not failed and survey.is_masked(program)):
        return None
    survey.samples.append(Observation(program, failed, of_values=True))
    return failed


def _try_class(survey: Survey, bases: Sequence[Program], recipe: Recipe, step: float) -> bool | None:
    """Whether any draw of these values fails."""
    seeds = range(2 if survey.few else _SEEDS)
    cases = [_ordinary(base, recipe, step, seed) for seed in seeds for base in bases]
    if failing := next(filter(survey.fails, cases), None):
        return _record(survey, failing)
    return next((False for case in cases if _record(survey, case) is False), None)


def vary_values(survey: Survey) -> None:
    """Try ordinary values. If some of them pass, change the case's own values one property at a time."""
    program = survey.program
    # Tiled indices repeat, which is a matter of its own to an operator that writes to them.
    larger = program if roles.index_inputs(program) else roomy(survey, program)
    bases = [larger, program] if larger is not program and survey.fails(larger) else [program]
    bases = bases[: 1 if survey.few else None]
    signed = not all(program.inputs[name].dtype.startswith("uint") for name in _numbers(program))
    spared = False
    for recipe, step in _ORDINARY[: 2 if survey.few else None]:
        if signed or recipe.low > 0:
            failed = _try_class(survey, bases, recipe, step)
            if failed is None and step == 1:  # every draw had the same right result; zeros may vary it
                failed = _try_class(
                    survey, bases, Recipe("integers", 0, min(recipe.low, 0), max(recipe.high, 0)), 1
                )
            spared |= failed is False
    for name in roles.index_inputs(program):
        if (program.inputs[name].values < 0).any():
            _record(survey, _changed(program, name, lambda places: np.where(places < 0, -1 - places, places)))
        _part_indices(survey, name)
        _avoid_named_indices(survey, name)
    if spared:
        for changed in _mirrored(program):
            if survey.fails(changed):
                _record(survey, changed)
        for name in _numbers(program):
            if (dtypes.widen(program.inputs[name].values) != 1).any():
                for changed in _taken_apart(survey, program, name):
                    _record(survey, changed)


def _part_indices(survey: Survey, name: str) -> None:
    """If indices repeat, try the same case with distinct indices."""
    places = survey.program.inputs[name].values
    if len(np.unique(places)) < places.size and survey.fails(larger := roomy(survey, survey.program)):
        apart = _changed(larger, name, lambda values: np.arange(values.size))
        if not survey.fails(filled(apart, Recipe("integers", 1, 1, 9))):
            _record(survey, apart)


def _avoid_named_indices(survey: Survey, name: str) -> None:
    """Try indices on either side of the one that an attribute such as `padding_idx` names, but not that."""
    for index in (each for node in survey.program.nodes for each in roles.named_indices(node).values()):
        larger = filled(crowded(survey, ()), Recipe("normal", 1))
        for other in range(abs(index - 1), index + 2, 2) if index >= 0 else [0]:
            _record(survey, _changed(larger, name, lambda at: np.where(at == index, other, at)))  # noqa: B023


def _mirrored(program: Program) -> Iterator[Program]:
    """The case with its two operands swapped, and with both negated."""
    names = _numbers(program)
    if len(names) != 2:
        return
    first, second = (program.inputs[name] for name in names)
    if (first.shape, first.dtype) == (second.shape, second.dtype):
        swapped = edits.with_values(first, second.values), edits.with_values(second, first.values)
        yield edits.with_inputs(program, dict(zip(names, swapped, strict=True)))
    if not any(tensor.dtype.startswith("uint") for tensor in (first, second)):
        yield _changed(_changed(program, names[0], np.negative), names[1], np.negative)


def _taken_apart(survey: Survey, program: Program, name: str) -> Iterator[Program]:
    """The case with one input changed in one way: ones, negated, scaled, centred, or padded with ones."""
    tensor = program.inputs[name]
    yield _changed(program, name, np.ones_like)
    if not tensor.dtype.startswith("uint"):
        yield _changed(program, name, np.negative)
    if tensor.dtype.startswith("complex"):
        return
    if not survey.few:
        yield _changed(program, name, lambda values: values * 4)
        yield _changed(program, name, lambda values: values - values.mean() + 1)
    # With ones beside them: is it one element that matters, or the whole row?
    for variable in variables(program, survey.valid)[-2:]:
        if any(name == other for other, _ in variable.axes):
            grown = resize(program, variable, 2 * variable.extent)
            if survey.fails(grown):
                ends = [edits.with_inputs(grown, {name: end}) for end in _at_ends(tensor, grown.inputs[name])]
                yield next(filter(survey.fails, ends), ends[0])


def _at_ends(small: Tensor, large: Tensor) -> Iterator[Tensor]:
    for corner in (
        [slice(extent) for extent in small.shape],
        [slice(-extent, None) for extent in small.shape],
    ):
        values = np.ones(large.shape, small.values.dtype)
        values[tuple(corner)] = small.values
        yield edits.with_values(large, values)


def tighten_values(survey: Survey, condition: Condition) -> None:
    """Find the bound of a condition on values, by bisecting the order of magnitude.

    For a condition such as "holds a zero", remove those values from a failing case and see if it still fails.
    """
    fact, edge = condition.fact, survey.nearest_failure(condition)
    own, names = edge.value(fact), dict(roles.slots(edge.program.nodes[fact.node]))
    slot = fact.arg or next((slot for slot in names if edge.value(replace(fact, arg=slot)) == own), "")
    name = names.get(slot, "")
    if name not in _numbers(edge.program) or not own:
        return
    if condition.test not in (">=", "<="):
        if fact.kind in _WITHOUT and not edge.program.inputs[name].dtype.startswith("complex"):
            _record(survey, _changed(edge.program, name, _WITHOUT[fact.kind]))
        if fact.kind == "fraction":  # any fraction, or a half?
            for change in (lambda values: values + 0.125, lambda values: values - 0.125):
                _record(survey, _changed(edge.program, name, change))
        return
    whole = not dtypes.is_float(edge.program.inputs[name].dtype)

    def scaled(values: np.ndarray, power: float) -> np.ndarray:
        factor = 2.0**power / abs(own)
        if fact.kind == "large mean":
            return values + values.mean() * (factor - 1)
        if whole:  # just past a power of two, where a float's digits run out
            return np.where(abs(values) == abs(values).max(), np.sign(values) * (2 ** int(power) + 1), values)
        return values * factor

    failing, passing = math.log2(abs(own)), 0.0
    for _ in range(_STEPS // 2 if survey.few else _STEPS):
        middle = (failing + passing) / 2
        failed = _record(survey, _changed(edge.program, name, lambda values: scaled(values, middle)))  # noqa: B023
        failing, passing = (middle, passing) if failed else (failing, middle)
    if whole and fact.kind != "large mean":  # and the power of two itself, where a sign bit begins
        edge = survey.nearest_failure(condition)
        _record(survey, _changed(edge.program, name, _one_less))


def against(
    condition: Condition, others: Sequence[Condition], smallest: Program, larger: Program
) -> Iterator[Program]:
    """Values on which a fault may show although they miss a condition. `others` are on values too.

    Often only the size of a product or a quotient matters, so the other operands make up for the one that
    is held back. And on a few whole numbers many faults do not show, so most draws are for the larger case.
    """
    kind, named = condition.fact.kind, _named(smallest, [condition])
    drawn = [filled(larger, Recipe("uniform", seed, *span)) for seed, span in enumerate(_SPANS)]
    is_bound = condition.test in (">=", "<=") and kind != "large mean"
    if is_bound:  # a loss of digits shows on some values only, so the bisection may have stopped too soon
        yield _just_outside(condition, larger)
    if kind not in _WITHOUT and (condition.test == "==" or len(_real(smallest)) < 2):
        yield from drawn
        return
    if edge := {"negative": np.min, "positive": np.max}.get(kind):  # a shift keeps the order of the values
        yield reduce(lambda case, name: _changed(case, name, lambda x: x - edge(x)), named, smallest)
    # An operand that no condition names may be a label, which other values would spoil.
    varied = _named(smallest, [condition, *others]) if others else _real(smallest)

    making_up = [2.0 * abs(condition.value), 0.5 / abs(condition.value)] if is_bound else []
    scaled = (_scaled(smallest, varied, factor) for factor in (*making_up, *_FACTORS))

    def spread(seed: int, span: tuple[float, float]) -> Program:
        new = filled(larger, Recipe("spread", seed, *span)).inputs
        return edits.with_inputs(larger, {name: new[name] for name in varied if name in new})

    for group in zip_longest(scaled, starmap(spread, enumerate(_DECADES)), drawn):
        for program in filter(None, group):
            for name in filter(named.__contains__, _real(program)):
                if kind in _WITHOUT:
                    program = _changed(program, name, _WITHOUT[kind])
                else:
                    ordinary = edits.with_values(program.inputs[name], Recipe("spread", 7, 1.0, 3.0))
                    program = edits.with_inputs(program, {name: ordinary})
            yield program


def _just_outside(condition: Condition, program: Program) -> Program:
    bound = abs(condition.value)
    near, far = (bound * _MARGIN**power for power in ((1, 10) if bound < 1 else (-1, -10)))
    recipe = Recipe("spread", 5, min(near, far), max(near, far))
    names = _named(program, [condition])
    return edits.with_inputs(
        program, {name: edits.with_values(program.inputs[name], recipe) for name in names}
    )


def with_broken_rows(condition: Condition, cases: Sequence[Program]) -> Iterator[Program]:
    """Failing cases with a 1 at the end of each row. A fault in a window needs no whole negative row."""

    def broken(values: np.ndarray, axis: int) -> np.ndarray:
        values = values.copy()
        np.moveaxis(values, axis % values.ndim, 0)[-1:] = 1
        return values

    for program in cases if condition.fact.kind in ("negative row", "row maximum") else ():
        axis = roles.axis_of(program.nodes[condition.fact.node])
        for name in _named(program, [condition]):
            if long := [at for at, extent in enumerate(program.inputs[name].shape) if extent > 1]:
                yield _changed(program, name, partial(broken, axis=long[-1] if axis is None else axis))


def beyond(program: Program, conditions: Sequence[Condition]) -> Iterator[Program]:
    """The case with far larger values in the operands that these conditions need to be large."""
    large = [each for each in conditions if each.fact.kind in ("magnitude", "largest", "least")]
    names = [
        name
        for name in _named(program, large)
        if dtypes.is_float(program.inputs[name].dtype) and (abs(program.inputs[name].values) > 1).any()
    ]
    return (_scaled(program, names, factor) for factor in (4.0, 100.0) if names)


def _scaled(program: Program, names: Sequence[str], factor: float) -> Program:
    for name in names:
        program = _changed(program, name, lambda values: values * factor)
    return program


def _named(program: Program, conditions: Sequence[Condition]) -> list[str]:
    """The inputs of real numbers that these conditions speak of."""
    names = {
        name
        for each in conditions
        for slot, name in roles.slots(program.nodes[each.fact.node])
        if each.fact.arg in (slot, "")
    }
    return [name for name in _real(program) if name in names]


def _real(program: Program) -> list[str]:
    return [name for name in _numbers(program) if not program.inputs[name].dtype.startswith("complex")]


def _one_less(values: np.ndarray) -> np.ndarray:
    return np.where(abs(values) == abs(values).max(), values - np.sign(values), values)
