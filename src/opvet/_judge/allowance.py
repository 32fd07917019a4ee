"""How far off correct arithmetic may be, for each element, derived from the case itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np

from .._dialects import Evaluation, Noise, Precision, Trait, dialect, try_evaluate
from .._dialects.noise import APPROXIMATION_FLOOR
from .._program import GRADIENT, Program, dtypes

TINY = 2.0**-126  # devices may flush what is smaller
_SINGLE = 2.0**-24  # the unit roundoff of an accumulator
_RUNS, _MOST_RUNS = 4, 12
_SATURATED = 8.0
_SHADER_TRIGONOMETRY = 2.0**-11
_GRAPH_SLACK = 4  # healthy whole models reach three allowances
_EXACT_DATA_SLACK = 0.25  # admits FFT and Winograd kernels, and no dropped term


def distance(left: np.ndarray, right: np.ndarray, dtype: str) -> np.ndarray:
    """|left − right|. Infinity is the number after the dtype's largest; NaN is far from all else."""
    if not dtypes.is_float(dtype):
        differ = np.asarray(left != right)
        if dtype == "string" or not differ.any():
            return differ.astype(np.float64)
        return np.where(differ, np.fmax(np.abs(left.astype(np.float64) - right.astype(np.float64)), 1), 0)
    if dtype.startswith("complex"):
        real = f"float{int(dtype[7:]) // 2}"
        largest = dtypes.float_format(real).largest
        # There is one complex infinity, whatever its parts.
        held = [np.maximum(np.abs(side.real), np.abs(side.imag)) <= largest for side in (left, right)]
        parts = [distance(part(left), part(right), real) for part in (np.real, np.imag)]
        return np.where(held[0] | held[1], np.hypot(*parts), 0)
    gap = np.asarray(left - right)
    np.abs(gap, out=gap)
    form = dtypes.float_format(dtype)
    if gap.size == 0 or (gap.max() < math.inf and max(left.max(), -left.min()) <= form.largest):
        return gap
    beyond = min(form.largest / (1 - form.roundoff), np.finfo(np.float64).max)
    gap = np.abs(np.clip(left, -beyond, beyond) - np.clip(right, -beyond, beyond))
    return np.where(np.isnan(gap), np.where(np.isnan(left) & np.isnan(right), 0, math.inf), gap)


def finite_size(values: np.ndarray) -> np.ndarray:
    """Magnitudes in a new array, with 0 for what is not finite."""
    size = np.asarray(np.abs(values if values.dtype.kind in "fc" else values.astype(np.float64)))
    return size if size.max(initial=0) < math.inf else np.where(np.isfinite(size), size, 0)


def row_rms(sizes: np.ndarray) -> np.ndarray:
    """The root mean square along the last axis that is longer than 1."""
    axes = [axis for axis, extent in enumerate(sizes.shape) if extent > 1]
    if not axes or not sizes.size:
        return sizes
    rows = sizes.reshape(-1, sizes.shape[axes[-1]])
    rms = np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])
    if not rms.max() < math.inf:  # the squares overflow
        rms = np.fmin(rms, rows.max(1))
    return rms.reshape(*sizes.shape[: axes[-1]], *[1] * (sizes.ndim - axes[-1]))


class Allowances:
    """Bounds on one case's errors. Each step costs more runs of the reference, and can only widen them."""

    def __init__(self, program: Program, expected: Evaluation, precision: Precision) -> None:
        self._program, self._expected, self._precision = program, expected, precision
        self._dialect = dialect(program.dialect)
        self._traits = [self._dialect.traits(node) for node in program.nodes]
        self._inexact = [traits for traits in self._traits if Trait.EXACT not in traits]
        self._any = Trait.NONE
        for traits in self._traits:
            self._any |= traits
        held = [tensor.dtype for tensor in program.inputs.values()] + [expected.narrowest]
        self.exact = not self._inexact and not any(dtype in precision.everywhere for dtype in held)
        self._slack = _GRAPH_SLACK if len(self._inexact) > 1 else 1
        self._envelope: dict[str, np.ndarray] = {}
        self._jumps: dict[str, np.ndarray] = {}
        self._tipped: dict[str, np.ndarray] = {}
        self._unperturbed: dict[str, np.ndarray] = {}
        self._current: dict[str, np.ndarray] = {}

    @property
    def known(self) -> bool:
        """After `widen`: False if the reference refused every noisy run, so nothing bounds rounding."""
        return self.exact or self.whole_numbers or bool(self._envelope)

    @property
    def narrow_backward(self) -> bool:
        """Whether autograd's formulas run in a half type.

        They cancel and overflow on the way, on every device alike: where the stock kernels lose a
        value altogether, that is the formula's doing.
        """
        narrow = dtypes.float_format(self._expected.narrowest).digits <= 16
        return narrow and any(node.op == GRADIENT for node in self._program.nodes)

    def computed_in(self, dtype: str) -> str:
        """The coarsest type that a result of this dtype may have passed through."""
        kinds = [self._precision.of(dtype, self._any)] if dtypes.is_float(dtype) else []
        if len(self._traits) > 1 or not kinds:
            kinds.append(self._precision.of(self._expected.narrowest, self._any))
        return min(kinds, key=lambda kind: dtypes.float_format(kind).digits)

    def wrong_beyond(self, name: str) -> float:
        """How many allowances an error must exceed to be wrong, not imprecise."""
        dtype = self._expected.values[name].dtype
        if self.exact or self.whole_numbers or not dtypes.is_float(dtype):
            return 1
        return 32 if dtypes.float_format(self.computed_in(dtype)).digits > 16 else 4

    def of(self, name: str) -> np.ndarray:
        if name not in self._current:
            self._current[name] = self._derive(name)
        return self._current[name]

    def _derive(self, name: str) -> np.ndarray:
        value = self._expected.values[name]
        envelope, jumps = self._envelope.get(name), self._jumps.get(name)
        if not dtypes.is_float(value.dtype):
            moved = np.fmax(0.0 if envelope is None else envelope, 0.0 if jumps is None else jumps)
            return np.broadcast_to(moved, value.data.shape)
        if name not in self._unperturbed:
            self._unperturbed[name] = self._from_values(name)
        if envelope is None:
            return self._unperturbed[name]
        roundoff = dtypes.float_format(self.computed_in(value.dtype)).roundoff
        total = np.asarray(np.fmax(envelope, row_rms(finite_size(envelope))))
        if Trait.TRANSFORMED in self._any and total.ndim > 2:  # a whole row may lie in the padding
            images = finite_size(envelope).reshape(*total.shape[:2], math.prod(total.shape[2:]))
            spread = np.broadcast_to(row_rms(images), images.shape) if images.shape[2] > 1 else images
            total = np.fmax(total, spread.reshape(total.shape))
        total *= self._slack * (2 + self._drift(roundoff) / roundoff)
        total += self._unperturbed[name]
        if any(Trait.DIVIDES in traits for traits in self._inexact[1:]):
            # A divisor that is all rounding error may be as near 0 as it likes.
            total = np.where(envelope > np.fmax(finite_size(value.data), 1) / 4, math.inf, total)
        return total if jumps is None else np.fmax(total, jumps)

    def _drift(self, roundoff: float) -> float:
        """The relative error of a sum whose roundings do not conspire."""
        return math.sqrt(self._expected.terms) * min(_SINGLE, roundoff)

    def _from_values(self, name: str) -> np.ndarray:
        """The part of a float's allowance that takes no further run."""
        value = self._expected.values[name]
        size = finite_size(value.data)
        held = self._precision.of(value.dtype, Trait.NONE)
        spacing = dtypes.ulp(size, held)
        tiny = TINY if dtypes.float_format(held).smallest_normal >= TINY else 0
        if self.exact:
            # Rounding to nearest, once or by way of float32. A value that needs no rounding gets no room.
            rounds = dtypes.widen(dtypes.convert(value.data, value.dtype)) != value.data
            return np.where(rounds, spacing * (0.5 + 2.0**-12), 0) + np.where(size < tiny, tiny, 0)
        roundoff = dtypes.float_format(self.computed_in(value.dtype)).roundoff
        if self.whole_numbers:
            return self._of_whole_numbers(name, size, spacing, roundoff)
        spacing *= 2 * self._slack
        size *= self._drift(roundoff) * self._slack
        spacing += size
        spacing += (self._floor(name, size.shape, roundoff) + tiny) * self._slack
        return spacing

    def _floor(self, name: str, shape: tuple[int, ...], roundoff: float) -> np.ndarray | float:
        floor = APPROXIMATION_FLOOR * min(roundoff / _SINGLE, 1) if Trait.APPROXIMATED in self._any else 0.0
        if len(self._traits) == 1:
            operand = next(iter(self._program.inputs.values()), None)
            if not floor or operand is None or operand.shape != shape:
                return floor
            # x·Φ(x) multiplies the error of Φ, until Φ saturates.
            return floor * np.clip(finite_size(dtypes.widen(operand.values)), 1, _SATURATED)
        # Inside a graph the noise carries the floor. But derivatives are often computed from a rounded
        # result (1 − tanh²), with an error that scales with the incoming gradient and not with the answer.
        last = self._program.nodes[-1]
        if last.op != GRADIENT:
            pairs = zip(self._program.nodes, self._traits, strict=True)
            own = next((traits for node, traits in pairs if name in node.outputs), self._traits[-1])
            return floor if Trait.APPROXIMATED in own else 0.0
        if all(Trait.SUMS in traits for traits in self._inexact[:-1]):
            return 0.0
        seeds = [self._program.inputs.get(ref.name) for ref in last.args["grad_outputs"]]
        largest = max(
            (finite_size(dtypes.widen(seed.values)).max(initial=0) for seed in seeds if seed), default=0
        )
        return float(largest) * max(floor, roundoff / 2)

    def _of_whole_numbers(
        self, name: str, size: np.ndarray, spacing: np.ndarray, roundoff: float
    ) -> np.ndarray:
        """Every partial sum is exact in any order, unless it is stored in a type too narrow for it."""
        assert self.magnitudes
        magnitude = self.magnitudes[name]
        slack = min(_EXACT_DATA_SLACK, 256 * roundoff * float(magnitude.max(initial=0)))
        largest_whole = 1 / roundoff
        partial = np.fmax(1.25 * size, 3 * np.sqrt(magnitude * self._largest_term))  # a random walk's reach
        partial = np.fmin(np.fmax(partial, row_rms(size)), magnitude)
        stored = np.where(partial > largest_whole, 4 * roundoff * partial, 0)
        return np.asarray(slack + stored + np.where(size > largest_whole, spacing, 0))

    @cached_property
    def _largest_term(self) -> float:
        floats = [tensor for tensor in self._program.inputs.values() if dtypes.is_float(tensor.dtype)]
        return max(
            (float(np.abs(dtypes.widen(tensor.values)).max(initial=0)) for tensor in floats), default=1.0
        )

    @cached_property
    def whole_numbers(self) -> bool:
        """Whether this is one sum of products of small integers, in which rounding vanishes."""
        program = self._program
        if len(program.nodes) != 1 or Trait.SUMS not in self._any:
            return False
        if any(isinstance(arg, float) and not arg.is_integer() for arg in program.nodes[0].args.values()):
            return False
        arrays = [tensor.values for tensor in program.inputs.values() if dtypes.is_float(tensor.dtype)]
        arrays += [value.data for value in self._expected.values.values()]
        for part in (np.s_[:8], np.s_[:]):  # ordinary data shows in the first few
            if not all(_is_whole(dtypes.widen(array.flat[part])) for array in arrays):
                return False
        magnitudes = self.magnitudes
        if magnitudes is None or self._largest_term > 256:
            return False
        return all(_is_whole(sums) and sums.max(initial=0) <= 2**24 for sums in magnitudes.values())

    @cached_property
    def magnitudes(self) -> Mapping[str, np.ndarray] | None:
        """Σ|a·b| behind each element, if the Program only sums products."""
        if not all(Trait.SUMS in traits for traits in self._inexact) or not self._inexact:
            return None
        program = self._program
        inputs = {
            name: replace(tensor, data=np.asarray(np.abs(tensor.values)).astype(tensor.values.dtype))
            if dtypes.is_float(tensor.dtype)
            else tensor
            for name, tensor in program.inputs.items()
        }
        nodes = tuple(
            replace(
                node,
                args={key: abs(arg) if key in ("alpha", "beta") else arg for key, arg in node.args.items()},
            )
            for node in program.nodes
        )
        sums = try_evaluate(replace(program, inputs=inputs, nodes=nodes))
        return {name: finite_size(value.data) for name, value in sums.values.items()} if sums else None

    def worst_order(self, name: str) -> np.ndarray | float:
        """√K·2⁻²⁴·Σ|a·b|/2: the drift if the partial sums climb as far as they can before they cancel."""
        if self.magnitudes is None or self.whole_numbers:
            return 0.0
        roundoff = dtypes.float_format(self.computed_in(self._expected.values[name].dtype)).roundoff
        return self._drift(roundoff) * self.magnitudes[name] / 2

    def worst_case(self, name: str) -> np.ndarray | float:
        """K·2⁻²⁴·Σ|a·b|: what a naive sum can drift by, far past √K if the terms are alike.

        For a circular function, what Vulkan and WGSL allow it.
        """
        dtype = self._expected.values[name].dtype
        if self.magnitudes is None:
            coarse = dtype != "float64" and self._inexact == [Trait.CIRCULAR]
            return _SHADER_TRIGONOMETRY if coarse else 0.0
        roundoff = dtypes.float_format(self.computed_in(dtype)).roundoff
        drift = self._expected.terms * min(_SINGLE, roundoff) * self.magnitudes[name]
        # A mean of whole numbers may scale each term first, and then drifts like any other sum.
        return np.fmin(drift, _EXACT_DATA_SLACK) if self.whole_numbers else drift

    def widen(self, excess: Callable[[], float]) -> None:
        """Run the reference under noise while that may cover `excess`: the worst error, in allowances."""
        if self.exact or self.whole_numbers:
            return
        for seed in range(_MOST_RUNS):
            for name, change in self._changes(seed, 1).items():
                self._envelope[name] = (
                    np.fmax(change, self._envelope[name]) if name in self._envelope else change
                )
            self._current.clear()
            # The envelope is a sample, and among many elements some draw only small changes. The closer
            # the call, the more runs it gets.
            worst = excess()
            if worst <= 1:
                return
            close = worst * self._slack < 3
            if seed + 1 >= (_MOST_RUNS if close else _RUNS if worst < 1000 else _RUNS // 2):
                break
        if not all(Trait.SUMS in traits for traits in self._traits):
            self._find_jumps(excess)

    def _find_jumps(self, excess: Callable[[], float]) -> None:
        """A floor, a cast or a comparison turns an error too small to see into a whole step.

        Larger errors, each in both directions, find the elements that lie near such an edge: their
        change is out of all proportion.
        """
        gain = 32 if dtypes.float_format(self.computed_in("int64")).digits > 16 else 4
        smooth = {name: 4 * gain * self.of(name) / self._slack for name in self._expected.values}
        for seed in range(_MOST_RUNS, _MOST_RUNS + 2):
            for sign in (1, -1):
                for name, change in self._changes(seed, sign * gain).items():
                    integers = not dtypes.is_float(self._expected.values[name].dtype)
                    jump = change if integers else np.where(change > smooth[name], 2 * change, 0)
                    self._jumps[name] = np.fmax(jump, self._jumps.get(name, 0))
                    self._tipped[name] = np.fmax(2 * change, self._tipped.get(name, 0))
            self._current.clear()
            if excess() <= 1:
                return

    def tipped(self, name: str) -> np.ndarray | float:
        """How far the larger errors moved each element of a graph's result.

        Where many steps tip and later nodes mix them, none stands out as a jump. This clears an
        element that would be imprecise, and never one that is wrong.
        """
        return self._tipped.get(name, 0.0) if self._slack > 1 else 0.0

    def one_step(self, name: str) -> np.ndarray | float:
        """How far a result moves if the quantisers round a computation give the neighbouring numbers.

        Fused into one kernel, they scale in fixed point or look up a table.
        """
        quantisers = sum(Trait.QUANTISER in traits for traits in self._inexact)
        return self._stepped.get(name, 0.0) if 0 < quantisers < len(self._inexact) else 0.0

    @cached_property
    def _stepped(self) -> dict[str, np.ndarray]:
        moved: dict[str, np.ndarray] = {}
        for seed, sign in product(range(_RUNS // 2), (1, -1)):
            for name, change in self._changes(seed, sign, stepping=True).items():
                moved[name] = np.fmax(finite_size(change), moved.get(name, 0))
        return {name: np.fmax(change, row_rms(change)) for name, change in moved.items()}

    def _changes(self, seed: int, gain: float, stepping: bool = False) -> dict[str, np.ndarray]:
        """How far each element moves under one draw of noise; inf where it is lost altogether."""
        if (noisy := try_evaluate(self._program, Noise(seed, gain, self._precision, stepping))) is None:
            return {}
        changes = {}
        for name, base in self._expected.values.items():
            other = noisy.values[name].data
            same_shape = other.shape == base.data.shape
            changes[name] = (
                distance(base.data, other, base.dtype) if same_shape else np.full(base.data.shape, math.inf)
            )
        return changes

    def shape_is_settled(self, name: str) -> bool:
        """False if rounding can change a result's shape, as after `nonzero`."""
        if self.exact or len(self._traits) == 1:
            return True
        runs = (self._changes(seed, gain) for seed in range(2) for gain in (32, -32))
        return not any(name in run and np.isinf(run[name]).all() and run[name].size for run in runs)


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and bool(np.isfinite(values).all() and (values == np.rint(values)).all())
