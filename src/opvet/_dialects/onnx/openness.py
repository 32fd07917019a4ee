"""The results that the specification leaves open, and all that depend on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..._errors import InvalidProgram, NoReference
from ..._program import Blob, Node, Program, dtypes
from ..._program.graph import refs_in
from ..._program.operators import Tag
from ..choices import Picker, one_of, same
from ..contract import Evaluation, Trait, Value
from ..openness import Arrays, Open
from ..precision import Precision
from ..trials import try_choices
from .interpreter import Run, is_tensor, rounded
from .kernels import OpenResult, Typed, operator, traits
from .kernels.choices import Choice, Limited, Seen, as_result, not_finite

_NEARNESS = 1 / 16  # of the gap between two results: how near to one counts as having gone with it


def _numbers(values: Any) -> np.ndarray:
    return dtypes.widen(np.asarray(values))


def _goes_with(actual: np.ndarray, choice: Any, expected: Typed) -> np.ndarray:
    """Mask the elements in which `choice` differs from the reference, and `actual` is near to `choice`."""
    reference = _numbers(rounded(expected).data)
    other = _numbers(dtypes.convert(np.asarray(choice), expected.dtype))
    actual = _numbers(actual)
    near = same(actual, other)
    if dtypes.is_float(expected.dtype):
        gap = np.where(np.isfinite(reference), np.abs(other - reference), np.abs(other))
        slack = _NEARNESS * gap + 2 * dtypes.ulp(np.abs(other), expected.dtype)
        near |= np.isfinite(other) & (np.abs(actual - other) <= slack)
    return np.asarray(near & ~same(other, reference))


def _substitutes(value: Typed) -> Iterator[Any]:
    """Values to try in place of an element. If a result depends on it, one of them will change that."""
    random = np.random.default_rng(0)
    shape = value.data.shape
    if dtypes.is_float(value.dtype):
        yield from (np.nan, np.inf, -np.inf, 0.0, random.normal(0, 1e3, shape))
    elif value.dtype == "string":
        yield from ("", "?")
    else:
        low, high = dtypes.integer_range(value.dtype)
        yield from dict.fromkeys((0, 1, low, high))
        yield random.integers(max(low, -100), min(high, 100), shape, endpoint=True)


class _Watching(Run):
    """A run that knows what the backend gave for the Program's outputs."""

    def __init__(self, program: Program, actual: Arrays) -> None:
        super().__init__(program.opsets)
        self._actual = actual
        self._depth = 0

    def subgraph(self, body: Blob, inputs: Sequence[Typed], scope: Mapping[str, Typed]) -> list[Typed]:
        self._depth += 1
        try:
            return super().subgraph(body, inputs, scope)
        finally:
            self._depth -= 1

    def seen(self, node: Node, results: Sequence[Typed]) -> Seen:
        found: list[np.ndarray | None] = [None] * max(len(results), 2)
        for place, (name, result) in enumerate(zip(node.outputs, results, strict=False)):
            values = None if self._depth or not is_tensor(result) else self._actual.get(name)
            if values is not None and values.shape == result.data.shape:
                found[place] = _numbers(values)
        return found

    def evaluation(self, program: Program) -> Evaluation:
        values = {name: Value(_numbers(data), dtype) for name, (data, dtype) in self.program(program).items()}
        return Evaluation(values, self.terms, self.narrowest)


class _Choosing(_Watching):
    """Makes an allowed choice wherever there is one, and notes in `picked` what each pick changed."""

    def __init__(self, program: Program, actual: Arrays, picker: Picker, picked: dict[str, Any]) -> None:
        super().__init__(program, actual)
        self._picker, self._picked = picker, picked
        self._read = {name for node in program.nodes for name in node.reads}

    def node(self, node: Node, scope: Mapping[str, Typed]) -> list[Typed]:
        doubts: list[OpenResult] = []
        before = self._picker.picks
        results = self.apply(node, scope, doubts)
        inside = self._picker.picks > before  # a subgraph picked
        seen = self.seen(node, results)
        for doubt in doubts:
            before = self._picker.picks
            for place, other in self._make(doubt, node, results, seen).items():
                if place < len(results):
                    data, dtype = results[place]
                    other = as_result(other, dtype)
                    changed = ~same(other, as_result(data, dtype))
                    results[place] = Typed(np.where(changed, other, _numbers(data)), dtype)
                    if self._picker.picks > before:
                        self._note(node.outputs[place], changed)
        for name, result in zip(node.outputs, results, strict=False):
            self._note(name, inside or (name in self._read and _overflows(result)))
        return results

    def _make(self, doubt: OpenResult, node: Node, results: Sequence[Typed], seen: Seen) -> Mapping[int, Any]:
        if isinstance(doubt, Choice) and doubt.make:
            return doubt.make(self._picker, seen)
        if not doubt.choices or doubt.output >= len(results) or not node.outputs[doubt.output]:
            return {}
        data, dtype = results[doubt.output]
        others = [as_result(other, dtype) for other in doubt.choices() if np.shape(other) == data.shape]
        if not others:
            return {}
        return {doubt.output: one_of(self._picker, as_result(data, dtype), others, seen[doubt.output])}

    def _note(self, name: str, changed: Any) -> None:
        if not self._depth and np.any(changed):
            known = self._picked.get(name, False)
            fits = np.ndim(known) == 0 or np.shape(known) == np.shape(changed)
            self._picked[name] = known | changed if fits else True

    def hold(self, result: Typed, node: Node) -> Typed:
        """A fused kernel may hold a value in a wider type, where it does not overflow."""
        held, overflows = rounded(result), _overflows(result)
        if not np.any(overflows):
            return held
        wider = overflows & (self._picker.among(overflows + 1) == 1)
        self._picker.tolerated |= Tag.CAST in operator(node).tags and bool(wider.any())
        return Typed(np.where(wider, result.data, _numbers(held.data)), result.dtype)


def _overflows(result: Typed) -> Any:
    """The elements that overflow only when they are rounded."""
    if not is_tensor(result) or not dtypes.is_float(result.dtype):
        return False
    return np.asarray(np.isfinite(_numbers(result.data)) & ~np.isfinite(_numbers(rounded(result).data)))


class _Doubting(_Watching):
    """Carries beside each value a mask of what cannot be checked, or depends on the `picked` elements."""

    def __init__(self, program: Program, actual: Arrays, picked: Mapping[str, Any] | None = None) -> None:
        super().__init__(program, actual)
        self._plain = Run(program.opsets)
        self._picked = picked or {}
        self._inner_doubt = False
        self.met_subnormals = False
        self.masks: dict[str, np.ndarray] = {}

    def node(self, node: Node, scope: Mapping[str, Typed]) -> list[Typed]:
        doubts: list[OpenResult] = []
        results = self.apply(node, scope, doubts)
        self.met_subnormals = self.met_subnormals or any(
            map(_has_subnormals, (*(scope[name] for name in node.reads), *results))
        )
        if Trait.SUMS in traits(node) and dtypes.is_float(results[0].dtype):
            doubts.append(Limited(0, lambda: self._may_overflow(node, scope, results[0]), admits=not_finite))
        masks = [np.zeros(result.data.shape if is_tensor(result) else (), bool) for result in results]
        seen = self.seen(node, results)
        for doubt in doubts:
            if doubt.mask and doubt.output < len(results):
                mask, values = doubt.mask(), seen[doubt.output]
                if isinstance(doubt, Limited) and doubt.admits and values is not None and np.any(mask):
                    mask = mask & doubt.admits(values)
                masks[doubt.output] |= mask
        if self._depth:
            self._inner_doubt |= any(mask.any() for mask in masks)
            return results
        inherited = [True] * len(results) if self._inner_doubt else self._inherited(node, scope, results)
        self._inner_doubt = False
        for name, mask, more in zip(node.outputs, masks, inherited, strict=False):
            picked = self._picked.get(name, False)
            mask = mask | more | (picked if np.shape(picked) in ((), mask.shape) else True)
            if mask.any():
                self.masks[name] = np.asarray(mask)
        return results

    def _may_overflow(self, node: Node, scope: Mapping[str, Typed], result: Typed) -> np.ndarray:
        """Where a partial sum, in some order, is beyond the type's range."""
        if _sum_bound(node, scope) < dtypes.float_format(result.dtype).largest:
            return np.zeros((), bool)
        sizes = {
            name: Typed(np.asarray(np.abs(np.nan_to_num(_numbers(data), posinf=0, neginf=0))), dtype)
            if dtypes.is_float(dtype)
            else scope[name]
            for name in node.reads
            for data, dtype in [scope[name]]
        }
        counter = Run(self.opsets)
        total = np.abs(counter.node(node, sizes)[0].data)
        if operator(node).averages and result.dtype != "float16":
            total = total * counter.terms  # the sum comes before the division
        return np.asarray(total > dtypes.float_format(result.dtype).largest)

    def _inherited(self, node: Node, scope: Mapping[str, Typed], results: Sequence[Typed]) -> list[Any]:
        """The elements of each result that depend on an open element of an operand."""
        doubtful = [name for name in node.reads if name in self.masks]
        if not doubtful:
            return [False] * len(results)
        everything = [True] * len(results)
        if not all(map(is_tensor, (*results, *(scope[name] for name in doubtful)))):
            return everything
        if operator(node).elementwise:
            union = np.zeros(results[0].data.shape, bool)
            for name in doubtful:
                union |= self.masks[name]
            return [union]
        changed = [np.zeros(result.data.shape, bool) for result in results]
        for varied in self._scrambled(node, scope, doubtful):
            try:
                others = self._plain.node(node, varied)
            except (InvalidProgram, NoReference):
                return everything
            for mask, result, other in zip(changed, results, others, strict=True):
                if other.data.shape != mask.shape:
                    return everything
                mask |= ~same(_numbers(result.data), _numbers(other.data))
            if all(mask.all() for mask in changed):
                break
        return changed

    def _scrambled(
        self, node: Node, scope: Mapping[str, Typed], doubtful: Sequence[str]
    ) -> Iterator[dict[str, Typed]]:
        """The operands with other values in the open elements: of each alone, and on top of the last."""
        base = {name: scope[name] for name in node.reads}
        together = dict(base)
        for name in doubtful:
            data, dtype = scope[name]
            for substitute in _substitutes(scope[name]):
                other = Typed(
                    np.where(self.masks[name], np.asarray(substitute).astype(data.dtype), data), dtype
                )
                yield {**base, name: other}
                together[name] = other
                if name != doubtful[0]:
                    yield dict(together)


def _sum_bound(node: Node, scope: Mapping[str, Typed]) -> float:
    """A cheap and generous bound on every partial sum, even of squares. It mostly rules out an overflow."""
    factors = [abs(arg) for arg in node.args.values() if isinstance(arg, float)]
    for ref in refs_in(tuple(node.args.values())):
        data = scope[ref.name].data
        if data.dtype.kind != "f":
            data = np.abs(_numbers(data).astype(np.complex128))
        largest = max(float(data.max(initial=1)), -float(data.min(initial=0)))  # NaN gives no bound
        factors.append(largest * largest * (data.size + 1))
    return math.prod(max(factor, 1) for factor in factors)


class _Habit(Run):
    """A backend that holds the results of its nodes in another way."""

    def __init__(self, program: Program, change: Callable[[Typed, Node], np.ndarray]) -> None:
        super().__init__(program.opsets)
        self._change = change

    def hold(self, result: Typed, node: Node) -> Typed:
        if not dtypes.is_float(result.dtype):
            return result
        return Typed(np.asarray(self._change(result, node)), result.dtype)


def _other_zero(result: Typed, node: Node) -> np.ndarray:
    """The sign of a computed zero is open, and shows when something is divided by it."""
    held = rounded(result).data
    return np.where(held == 0, -held, held)


def _late_underflow(result: Typed, node: Node) -> np.ndarray:
    """A fused kernel may hold a tiny value in a wider type, and so keep its digits."""
    exact = _numbers(result.data)
    tiny = np.abs(exact) < dtypes.float_format(result.dtype).smallest_normal
    return np.where(tiny, exact, _numbers(rounded(result).data))


class _Flushing(Run):
    """A device that reads subnormal numbers as zero."""

    def __init__(self, program: Program, least: Mapping[str, float], exact_too: bool) -> None:
        super().__init__(program.opsets)
        self._least, self._exact_too = least, exact_too

    def node(self, node: Node, scope: Mapping[str, Typed]) -> list[Typed]:
        flushed = {name: scope[name] for name in node.reads}
        for name, (data, dtype) in (
            flushed.items() if self._exact_too or Trait.EXACT not in traits(node) else ()
        ):
            if dtype in self._least:
                tiny = np.abs(data) < self._least[dtype]
                flushed[name] = Typed(np.where(tiny, data * data.dtype.type(0), data), dtype)
        return super().node(node, flushed)


def evaluate_flushing(program: Program, least: Mapping[str, float], exact_too: bool) -> Evaluation:
    """See `Dialect.evaluate_flushing`."""
    outputs = _Flushing(program, least, exact_too).program(program)
    return Evaluation({name: Value(_numbers(data), dtype) for name, (data, dtype) in outputs.items()})


def _has_subnormals(value: Typed) -> bool:
    if not is_tensor(value) or not dtypes.is_float(value.dtype):
        return False
    size = np.abs(value.data)
    return bool(((size < dtypes.float_format(value.dtype).smallest_normal) & (size > 0)).any())


def _habits(program: Program, met_subnormals: bool) -> Iterator[Run]:
    if len(program.nodes) > 1:
        if met_subnormals:
            yield _Habit(program, _late_underflow)
        if any(operator(node).signed_zero for node in program.nodes):
            yield _Habit(program, _other_zero)


def open_elements(program: Program, actual: Arrays, precision: Precision) -> Open:
    """See `Dialect.open_elements`."""
    plain = _Doubting(program, actual)
    expected = plain.evaluation(program)
    picked: dict[str, Any] = {}

    def run(picker: Picker) -> Evaluation | None:
        try:
            return _Choosing(program, actual, picker, picked).evaluation(program)
        except (InvalidProgram, NoReference):
            return None

    def dependents() -> Arrays:
        doubting = _Doubting(program, actual, picked)
        doubting.program(program)
        return doubting.masks

    kinds = [traits(node) for node in program.nodes]
    found = try_choices(expected, actual, run, dependents, kinds, precision, program.elements)
    found = found.with_unknown({name: plain.masks[name] for name in expected.values.keys() & plain.masks})
    for habit in _habits(program, plain.met_subnormals):
        with suppress(InvalidProgram, NoReference), np.errstate(all="ignore"):
            for name, other in habit.program(program).items():
                value = expected.values[name]
                if name in actual and other.data.shape == actual[name].shape == value.data.shape:
                    mask = _goes_with(actual[name], other.data, Typed(value.data, value.dtype))
                    found = found.with_unknown({name: mask})
    return found
