"""The reference with the errors that correct kernels may make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._program import Node, Program, Symbol, dtypes
from ..._program.operators import Tag
from ..contract import Evaluation, Trait
from ..noise import Noise, is_power_of_two, unit
from ..precision import is_half, is_quantised
from ..vanishing import tested_for_zero, vanishes
from .interpreter import Run, Step, evaluation, rounded, step_of
from .kernels import OnnxCall, Typed, operator, traits
from .kernels.normalisation import row_axes

_WHOLE = 256  # every type that a backend computes in holds the whole numbers up to it
LARGE_WEIGHTS = 1 << 17  # elements
_MODEST = 2.0**32
_ADDEND = 2  # the place of a product's bias among its inputs


def evaluate(program: Program, noise: Noise | None = None) -> Evaluation:
    return evaluation(Run(program.opsets) if noise is None else _Noisy(program, noise), program)


class _Noisy(Run):
    noise: Noise

    def __init__(self, program: Program, noise: Noise) -> None:
        super().__init__(program.opsets)
        self.noise = noise
        self._exact: set[Node] = set()  # that scale by a power of two
        self._tested = tested_for_zero(program, _tests_for_zero, traits)
        inexact = sum(Trait.EXACT not in traits(node) for node in program.nodes)
        self._computes, self._is_graph = inexact > 0, inexact > 1

    def hold(self, result: Typed, node: Node) -> Typed:
        held = rounded(result)
        if not dtypes.is_float(result.dtype):
            return held
        step = step_of(node, self.opsets)
        own = Trait.EXACT if node in self._exact else step.traits
        error = self.noise.result_error(result.dtype, own, self.noise.terms_of(node))
        data = self._scaled(held.data, error, step, result.data)
        skips = self._computes and Tag.CAST in step.kernel.tags and not is_quantised(result.dtype)
        if skips and not error:  # a fused kernel need not round here
            moved = result.data * self.noise.factors(data.shape, unit(result.dtype))
            data = np.where(dtypes.widen(data) == result.data, result.data, moved)
        if error and (kept := self.noise.underflow(result.data, result.dtype)) is not None:
            data = data + kept
        offsets = self.noise.offsets(data, step.traits)
        return Typed(data if offsets is None else np.asarray(data + offsets), result.dtype)

    def compute(
        self, call: OnnxCall, step: Step, operands: Sequence[Typed | None], settled: Sequence[str | None]
    ) -> list[Typed]:
        kernel = step.kernel
        if kernel.moves:  # what is only moved takes its noise as a result
            return super().compute(call, step, operands, settled)
        self._exact.discard(call.node)
        if Tag.SCALES in kernel.tags and operands[1] and is_power_of_two(operands[1].data):
            self._exact.add(call.node)
            step = replace(step, traits=Trait.EXACT)
        axes = _transformed_axes(step, operands)
        arrays = self._of_large_product(call, step, operands) or [
            self._shaken(call, step, place, operand, axes)
            if operand and dtypes.is_float(operand.dtype) and place not in kernel.parameters
            else self.operand(operand, kernel)
            for place, operand in enumerate(operands)
        ]
        results = self.typed(kernel.function(call, *arrays), settled, step, call.node)
        if dtypes.is_float(results[0].dtype):
            wide = results[0]._replace(data=dtypes.widen(results[0].data))
            results[0] = wide._replace(data=self._summed(call, step, arrays, wide, axes))
        spoilt = any(dtypes.is_float(result.dtype) and np.isnan(result.data).any() for result in results)
        tested = not self._tested.isdisjoint(call.node.outputs)
        plain = super().compute(call, step, operands, settled) if spoilt or tested else []
        if spoilt:  # noise must not push an operand out of the operator's domain
            results = [_without_new_nans(*pair) for pair in zip(results, plain, strict=True)]
        if tested:
            results = [_vanished(*pair) for pair in zip(results, plain, strict=True)]
        return results

    def _of_large_product(self, call: OnnxCall, step: Step, operands: Sequence[Typed | None]) -> list[Any]:
        """The shaken operands of a MatMul by many weights in a graph. Empty for any other call.

        The weights of one row share an error. The input carries that, which saves a pass over them.
        """
        if call.node.op != "MatMul" or call.node.variant or not self._is_graph:
            return []
        noise, (given, weights) = self.noise, filter(None, operands)
        if weights.data.ndim != 2 or weights.data.size < max(LARGE_WEIGHTS, 4 * given.data.size):
            return []
        if (
            not dtypes.is_float(given.dtype)
            or (held := noise.precision.of(given.dtype, step.traits)) == "scaled int8"
        ):
            return []
        error = noise.operand_error(given.dtype, step.traits, noise.terms_of(call.node), staged=True)
        values = self._shaken(call, step, 0, given, 0) * noise.factors(given.data.shape[-1:], error)
        # Beside the errors of a half type, those of float32 are nothing, if it is far from overflowing.
        single = is_half(held) and weights.data.itemsize <= 4 and np.abs(values).max(initial=0) < _MODEST
        return [dtypes.convert(each, "float32" if single else "float64") for each in (values, weights.data)]

    def _shaken(self, call: OnnxCall, step: Step, place: int, operand: Typed, axes: int) -> np.ndarray:
        noise, dtype = self.noise, operand.dtype
        # A compiler may fold what follows a product into an operand, and a bias may be added to a stored one.
        multiplies = Trait.MATRIX in step.traits
        staged = Trait.STAGED in step.traits or (multiplies and (self._is_graph or place == _ADDEND))
        error = noise.operand_error(dtype, step.traits, noise.terms_of(call.node), staged)
        subtracts_maximum = Tag.SOFTMAX in step.kernel.tags and Trait.EXACT not in step.traits
        if subtracts_maximum and operand.data.size:  # and only then rounds
            stored = dtypes.widen(
                self._scaled(operand.data, noise.stored_error(dtype, Trait.EXACT), step, operand.data)
            )
            peak = np.nan_to_num(stored.max(row_axes(call, stored), keepdims=True), posinf=0, neginf=0)
            return np.asarray((stored - peak) * noise.factors(stored.shape, error))
        values = dtypes.widen(self._scaled(operand.data, error, step, operand.data))
        if axes and not place:
            values = values + noise.by_norm(values, axes, noise.transform_error(dtype, step.traits))
        steps = noise.quantised(values, dtype, step.traits)
        return values if steps is None else values + steps

    def _summed(self, call: OnnxCall, step: Step, arrays: Sequence[Any], result: Typed, axes: int) -> Any:
        """The first result, with the errors that follow from the way in which its sums are made."""
        noise, values = self.noise, result.data
        floats = [isinstance(array, np.ndarray) and array.dtype.kind == "f" for array in arrays]

        def add_up(power: int, plain: bool) -> np.ndarray:
            raised = [
                np.abs(a) ** power if is_float else a for a, is_float in zip(arrays, floats, strict=True)
            ]
            attributes = {**call.attributes, "reduction": "add"} if plain else call.attributes
            return np.asarray(step.kernel.function(replace(call, attributes=attributes, doubts=[]), *raised))

        if axes:
            values = values + noise.by_norm(values, axes, noise.transform_error(result.dtype, step.traits))
        if Trait.SCATTERED in step.traits:  # the specification itself adds each term into the result
            values = values + noise.in_place(values, add_up, result.dtype)
        if noise.loose:
            operands = [array for array, is_float in zip(arrays, floats, strict=True) if is_float]
            values = values * noise.chained(operands, result.dtype, noise.terms_of(call.node))
        return np.asarray(values)

    def _scaled(self, values: np.ndarray, error: float, step: Step, unrounded: np.ndarray) -> np.ndarray:
        if not error:
            return values
        factors = self.noise.factors(values.shape, error)
        keeps_whole = (step.kernel.keeps_whole or Trait.EXACT in step.traits) and values.dtype.kind != "c"
        if keeps_whole and _may_be_a_mask(unrounded):
            # An error in 1 − mask would be multiplied by the −10³⁸ that hides a token.
            factors = np.where(_is_small_and_whole(unrounded), 1.0, factors)
        # NumPy widens its own floats as it goes, which saves a pass over a model's weights.
        return np.asarray(
            (values if values.dtype.kind == "f" and values.ndim else dtypes.widen(values)) * factors
        )


def _transformed_axes(step: Step, operands: Sequence[Typed | None]) -> int:
    """Over how many axes a convolution may spread its errors."""
    return len(operands[1].data.shape[2:]) if Trait.TRANSFORMED in step.traits and operands[1] else 0


def _is_small_and_whole(values: np.ndarray) -> np.ndarray:
    values = dtypes.widen(values)
    return np.asarray((np.rint(values) == values) & (np.abs(values) <= _WHOLE))


def _may_be_a_mask(values: np.ndarray) -> bool:
    """A large tensor goes by a sample: ordinary data has no whole numbers but 0, which noise leaves alone."""
    sample = values.flat[:: values.size // 4096 | 1]
    whole = _is_small_and_whole(sample)
    return bool(whole.all() or sample[whole].any())


def _without_new_nans(noisy: Typed, plain: Typed) -> Typed:
    if not dtypes.is_float(noisy.dtype):
        return noisy
    return Typed(np.where(np.isnan(noisy.data), plain.data, noisy.data), noisy.dtype)


def _tests_for_zero(node: Node) -> bool:
    return Tag.TESTS_ZERO in operator(node).tags or node.args.get("to") == Symbol("dtype", "bool")


def _vanished(noisy: Typed, plain: Typed) -> Typed:
    if not dtypes.is_float(noisy.dtype):
        return noisy
    return Typed(np.where(vanishes(noisy.data, plain.data), 0, noisy.data), noisy.dtype)
