"""The results that the specification leaves open, and all that depend on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..._errors import InvalidProgram, Unclaimed
from ..._program import Blob, Node, Program, dtypes
from ..._program.graph import refs_in
from ..contract import Trait
from ..noise import Precision
from ..openness import Open
from .interpreter import Run, is_tensor, rounded, step_of, traits
from .kernels import Doubt, Typed

_FLUSHED = ("float32", "bfloat16", "float64")  # devices keep half's subnormals
_NEARNESS = 1 / 16  # of the gap between two lawful results: how near to one counts as having chosen it


def _numbers(values: Any) -> np.ndarray:
    return dtypes.widen(np.asarray(values))


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray((first != second) & ((first == first) | (second == second)))


def _chosen(actual: np.ndarray, choice: Any, expected: Typed) -> np.ndarray:
    """Where `choice` differs from the reference, and `actual` goes with it."""
    reference = _numbers(rounded(expected).data)
    other = _numbers(dtypes.convert(np.asarray(choice), expected.dtype))
    actual = _numbers(actual)
    near = ~_differ(actual, other)
    if dtypes.is_float(expected.dtype):
        gap = np.where(np.isfinite(reference), np.abs(other - reference), np.abs(other))
        slack = _NEARNESS * gap + 2 * dtypes.ulp(np.abs(other), expected.dtype)
        near |= np.isfinite(other) & (np.abs(actual - other) <= slack)
    return np.asarray(near & _differ(other, reference))


def _substitutes(value: Typed) -> Iterator[Any]:
    """Values unlike enough that one of them changes any result that depends on the element."""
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


class _Doubting(Run):
    """Carries a mask of the open elements beside each value."""

    def __init__(self, program: Program) -> None:
        super().__init__(program.opsets)
        self._plain = Run(program.opsets)
        self._depth = 0
        self._inner_doubt = False
        self.met_subnormals = False
        self.masks: dict[str, np.ndarray] = {}  # as later nodes must take them
        self.free: dict[str, np.ndarray] = {}  # without the elements that have only a few choices
        self.choices: dict[str, list[np.ndarray]] = {}

    def subgraph(self, body: Blob, inputs: Sequence[Typed], scope: Mapping[str, Typed]) -> list[Typed]:
        self._depth += 1
        try:
            return super().subgraph(body, inputs, scope)
        finally:
            self._depth -= 1

    def node(self, node: Node, scope: Mapping[str, Typed]) -> list[Typed]:
        doubts: list[Doubt] = []
        results = self.apply(node, scope, doubts)
        self.met_subnormals = self.met_subnormals or any(
            map(_has_subnormals, (*(scope[name] for name in node.reads), *results))
        )
        free = [np.zeros(result.data.shape if is_tensor(result) else (), bool) for result in results]
        choices: list[list[np.ndarray]] = [[] for _ in results]
        for doubt in doubts:
            if doubt.output < len(results):
                if doubt.mask:
                    free[doubt.output] |= doubt.mask()
                choices[doubt.output] += doubt.choices() if doubt.choices else ()
        if Trait.SUMS in traits(node) and dtypes.is_float(results[0].dtype):
            free[0] |= self._may_overflow(node, scope, results[0])
        masks = [
            mask | _unsettled(result, options)
            for mask, result, options in zip(free, results, choices, strict=True)
        ]
        if self._depth:
            self._inner_doubt |= any(mask.any() for mask in masks)
            return results
        inherited = [True] * len(results) if self._inner_doubt else self._inherited(node, scope, results)
        self._inner_doubt = False
        for name, own, mask, options, more in zip(
            node.outputs, free, masks, choices, inherited, strict=False
        ):
            self.free[name], self.choices[name] = np.asarray(own | more), options
            if np.any(mask | more):
                self.masks[name] = np.asarray(mask | more)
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
        if node.op.endswith(("Mean", "AveragePool")) and result.dtype != "float16":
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
        if step_of(node, self.opsets).kernel.elementwise:
            union = np.zeros(results[0].data.shape, bool)
            for name in doubtful:
                union |= self.masks[name]
            return [union]
        changed = [np.zeros(result.data.shape, bool) for result in results]
        for varied in self._scrambled(node, scope, doubtful):
            try:
                others = self._plain.node(node, varied)
            except (InvalidProgram, Unclaimed):
                return everything
            for mask, result, other in zip(changed, results, others, strict=True):
                if other.data.shape != mask.shape:
                    return everything
                mask |= _differ(_numbers(result.data), _numbers(other.data))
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
    """Far above any partial sum, even of squares. It is quick to compute, and nearly always low enough."""
    factors = [abs(arg) for arg in node.args.values() if isinstance(arg, float)]
    for ref in refs_in(tuple(node.args.values())):
        data = scope[ref.name].data
        if data.dtype.kind != "f":
            data = np.abs(_numbers(data).astype(np.complex128))
        largest = max(float(data.max(initial=1)), -float(data.min(initial=0)))  # NaN gives no bound
        factors.append(largest * largest * (data.size + 1))
    return math.prod(max(factor, 1) for factor in factors)


def _unsettled(result: Typed, choices: Sequence[np.ndarray]) -> Any:
    """What a later node cannot rely on: elements with a choice, and those that only rounding overflows."""
    if not is_tensor(result):
        return False
    held = _numbers(rounded(result).data)
    mask: Any = dtypes.is_float(result.dtype) and np.isfinite(_numbers(result.data)) & ~np.isfinite(held)
    for choice in choices:
        mask = mask | _differ(held, _numbers(dtypes.convert(np.asarray(choice), result.dtype)))
    return mask


class _Habit(Run):
    """A lawful backend that holds the results of its nodes in another way."""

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

    def node(self, node: Node, scope: Mapping[str, Typed]) -> list[Typed]:
        flushed = {name: scope[name] for name in node.reads}
        for name, (data, dtype) in flushed.items():
            if dtype in _FLUSHED:
                tiny = np.abs(data) < dtypes.float_format(dtype).smallest_normal
                flushed[name] = Typed(np.where(tiny, data * data.dtype.type(0), data), dtype)
        return super().node(node, flushed)


def _has_subnormals(value: Typed) -> bool:
    if not is_tensor(value) or not dtypes.is_float(value.dtype):
        return False
    size = np.abs(value.data)
    return bool(((size < dtypes.float_format(value.dtype).smallest_normal) & (size > 0)).any())


def _lawful_runs(program: Program, met_subnormals: bool) -> Iterator[Run]:
    if met_subnormals:
        yield _Flushing(program.opsets)
    if len(program.nodes) > 1:
        if met_subnormals:
            yield _Habit(program, _late_underflow)
        if {"Div", "Reciprocal", "Pow", "BitCast"} & set(program.ops):
            yield _Habit(program, _other_zero)


def open_elements(program: Program, actual: Mapping[str, np.ndarray], precision: Precision) -> Open:
    run = _Doubting(program)
    expected = run.program(program)
    choices = {name: list(run.choices.get(name, ())) for name in expected}
    for other in _lawful_runs(program, run.met_subnormals):
        with suppress(InvalidProgram, Unclaimed):
            for name, value in other.program(program).items():
                choices[name].append(value.data)
    masks = {}
    with np.errstate(all="ignore"):
        for name, value in expected.items():
            mask = np.zeros(value.data.shape, bool) | run.free.get(name, False)
            for choice in choices[name]:
                if name in actual and np.shape(choice) == actual[name].shape == mask.shape:
                    mask = mask | _chosen(actual[name], choice, value)
            if mask.any():
                masks[name] = np.asarray(mask)
    return Open(unknown=masks)
