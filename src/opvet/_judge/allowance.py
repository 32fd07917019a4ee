"""How far off correct arithmetic may be, for each element, from the operands that it depends on."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from operator import or_

import numpy as np

from .._dialects import Evaluation, Precision, Trait, dialect
from .._dialects.noise import APPROXIMATION_FLOOR, SATURATED
from .._dialects.precision import is_half
from .._program import Program, dtypes
from .distance import finite_size
from .runs import Runs
from .sums import Sums

DEVIATIONS = 4  # of the noise, which is itself larger than real rounding errors
_TINY = 2.0**-126  # below it, the steps of a function's kernel underflow
_SINGLE = 2.0**-24  # the unit roundoff of an accumulator
_SHADER_TRIGONOMETRY = 2.0**-11
_EXACT_DATA_SLACK = 0.25  # admits FFT and Winograd kernels, and no dropped term


class Allowances:
    """The errors that are `ok` in one case. They cost nothing at first, and `widen` adds what takes runs."""

    def __init__(self, program: Program, expected: Evaluation, precision: Precision) -> None:
        self.program, self.expected, self.precision = program, expected, precision
        self._traits = [dialect(program.dialect).traits(node) for node in program.nodes]
        self.inexact = [traits for traits in self._traits if Trait.EXACT not in traits]
        self.any = reduce(or_, self._traits, Trait.NONE)
        held = [tensor.dtype for tensor in program.inputs.values()] + [expected.narrowest]
        self._narrowed = any(precision.of(dtype, self.any) != dtype for dtype in held)
        self.exact = not self.inexact and not self._narrowed
        self._rounds_once = len(self._traits) == 1 and Trait.BASIC in self.any and len(set(held)) == 1
        self._rounds_once &= not self._narrowed and not held[0].startswith("complex")
        self.rounds_to_whole = len(self._traits) == 1 and Trait.WHOLE in self.any and not self._narrowed
        self.sums = Sums(program, expected, self._traits)
        self.runs = Runs(program, expected, precision)
        self._knows_magnitudes = False
        self._own: dict[str, np.ndarray] = {}
        self._current: dict[str, np.ndarray] = {}

    @property
    def settled(self) -> bool:
        """Whether the allowances follow from the values alone."""
        return self.exact or self._rounds_once or (self.sums.whole and not self._adds_in_half)

    @property
    def known(self) -> bool:
        """After `widen`: False if the reference refused every noisy run, so nothing bounds rounding."""
        return self.settled or bool(self.runs.usual)

    @property
    def _adds_in_half(self) -> bool:
        return Trait.SCATTERED in self.any and self.precision.adds_in_place and self.in_half

    @property
    def in_half(self) -> bool:
        """Whether some value is rounded to a half type."""
        return is_half(self.precision.of(self.expected.narrowest, self.any))

    @property
    def has_fused_quantiser(self) -> bool:
        """Whether something is computed between quantisers, which a backend may do in one kernel."""
        quantisers = sum(Trait.QUANTISER in traits for traits in self.inexact)
        return Trait.REQUANTISES in self.any or 0 < quantisers < len(self.inexact)

    def of(self, name: str) -> np.ndarray:
        if name not in self._current:
            is_float = dtypes.is_float(self.expected.values[name].dtype)
            self._current[name] = self._of_floats(name) if is_float else self._of_integers(name)
        return self._current[name]

    def widen(self, excess: Callable[[], float]) -> None:
        """Run the reference while that may cover `excess`: the worst error, in allowances."""
        runs = self.runs

        def after(step: Callable[[], object]) -> float:
            step()
            self._current.clear()
            return excess()

        if self.settled:
            return
        if self.sums.is_one and not self._narrowed and not self._knows_magnitudes:
            self._knows_magnitudes = True
            if after(lambda: self.sums.magnitudes) <= 1:
                return
        may_step = not self.sums.is_one or len(self._traits) > 1
        while runs.made < runs.most:
            worst = after(runs.one_more)
            # The fewer the runs, the smaller some element's changes may have been by chance.
            gross = runs.made >= (4 if self.in_half else 2) and worst > 32 + 4000 / runs.made**3
            # Finding edges takes four runs. For an element that is nearly covered, one more run is cheaper.
            due = gross or runs.made == runs.most or (runs.made >= runs.most // 2 and worst > 4)
            if worst > 1 and may_step and not runs.edges and due:
                worst = after(lambda: runs.find_edges(self._edge_gain))
                gross &= worst > 32 + 4000 / runs.made**3
            if worst <= 1 or gross:
                return

    @property
    def _edge_gain(self) -> float:
        return 3 if self.in_half else 8

    def deviations(self, name: str) -> np.ndarray | float:
        """What noise explains, for each element."""
        if (spread := self.runs.usual.get(name)) is None:
            return 0.0
        # The last run must also cover the least lucky of all the elements.
        luck = (
            math.log(max(spread.largest.size, 1)) / spread.runs / 2 if self.runs.made == self.runs.most else 0
        )
        return spread.deviation(pooled=True) * (DEVIATIONS * (1 + luck))

    def _of_integers(self, name: str) -> np.ndarray:
        """Nothing, but where a step before them may tip."""
        moved = [spreads[name].largest for spreads in (self.runs.usual, self.runs.edges) if spreads]
        room = reduce(np.fmax, moved, np.zeros(self.expected.values[name].data.shape))
        if self.runs.usual:
            room = np.where(self.runs.usual[name].many, np.fmax(room, self.deviations(name)), room)
        return np.asarray(room)

    def _of_floats(self, name: str) -> np.ndarray:
        total, value = self.own(name), self.expected.values[name]
        if self._knows_magnitudes and self.sums.magnitudes:
            # No more than noise would give, by the Cauchy–Schwarz inequality, and it takes one run.
            total = total + 4 * self._accumulator(value.dtype) * self.sums.magnitudes[name]
        if not self.runs.usual:
            return total
        size, noise = finite_size(value.data), self.deviations(name)
        total = np.fmax(total, self.own(name) / 3 + noise)
        if any(Trait.DIVIDES in traits for traits in self.inexact[1:]):
            # A divisor that is all rounding error may be as near 0 as it likes.
            total = np.where(self.runs.usual[name].largest > np.fmax(size, 1) / 4, math.inf, total)
        if edges := self.runs.edges.get(name):
            # A floor, a cast or a comparison turns an error into a change out of all proportion.
            total = np.where(edges.largest > self._edge_gain * total, 2 * edges.largest, total)
        return np.asarray(total)

    def _accumulator(self, dtype: str) -> float:
        return min(_SINGLE, dtypes.float_format(self.precision.of(dtype, Trait.NONE)).roundoff)

    def own(self, name: str) -> np.ndarray:
        """The part of a float's allowance that takes no run: its own rounding, and what is declared."""
        if name not in self._own:
            self._own[name] = np.asarray(self._rounding(name) + self.floor(name))
        return self._own[name]

    def _rounding(self, name: str) -> np.ndarray:
        value = self.expected.values[name]
        size, held = finite_size(value.data), self.precision.of(value.dtype, self.any)
        spacing = dtypes.ulp(size, held)
        if held != value.dtype:  # it may have fewer digits, and yet a wider range
            spacing = np.asarray(np.fmax(spacing, dtypes.ulp(size, value.dtype)))
        if self.exact or self.rounds_to_whole:
            # Rounding to nearest, once or by way of float32. A value that needs no rounding gets no room.
            rounds = dtypes.widen(dtypes.convert(value.data, held)) != value.data
            return np.where(rounds, spacing * (0.5 + 2.0**-12 if self.exact else 2), 0)
        if self.sums.whole:
            return self._of_whole_numbers(name, size, spacing, held)
        spacing *= 1.5 if is_half(held) else 4
        size *= 1.5 * math.sqrt(self.expected.terms) * self._accumulator(value.dtype)
        spacing += size
        return spacing

    def floor(self, name: str) -> np.ndarray | float:
        """The absolute error that the operator or the device is declared to have."""
        value, precision = self.expected.values[name], self.precision
        form = dtypes.float_format(precision.of(value.dtype, Trait.NONE))
        floor: np.ndarray | float = 0.0
        if precision.flushes_subnormals:
            floor = np.where(np.abs(value.data) < form.smallest_normal, form.smallest_normal, 0)
        if self.exact or self._rounds_once:
            return floor
        floor = floor + (_TINY if form.smallest_normal >= _TINY else form.smallest_normal)
        pairs = zip(self.program.nodes, self._traits, strict=True)
        last = next((traits for node, traits in pairs if name in node.outputs), Trait.EXACT)
        last = self.inexact[-1] if Trait.EXACT in last and len(self.inexact) == 1 else last
        if Trait.CIRCULAR in last and precision.coarse_trigonometry:
            return floor + _SHADER_TRIGONOMETRY
        if Trait.APPROXIMATED not in last:
            return floor
        approximation = APPROXIMATION_FLOOR * self._accumulator(value.dtype) / _SINGLE
        if Trait.STAGED in last and Trait.POINTWISE not in last and form.digits <= 16:
            return floor + 2 * form.roundoff  # of a stored sum near 1, whose logarithm is taken
        return floor + approximation * self.gate(name)

    def gate(self, name: str) -> np.ndarray | float:
        """x·Φ(x) multiplies the error of Φ, until Φ saturates."""
        operand = next(iter(self.program.inputs.values()), None)
        if len(self.inexact) > 1 or operand is None or operand.shape != self.expected.values[name].data.shape:
            return 1.0
        return np.clip(finite_size(dtypes.widen(operand.values)), 1, SATURATED)

    def _of_whole_numbers(self, name: str, size: np.ndarray, spacing: np.ndarray, held: str) -> np.ndarray:
        """Every partial sum is exact in any order, unless it is stored in a type too narrow for it."""
        assert self.sums.magnitudes
        magnitude, roundoff = self.sums.magnitudes[name], dtypes.float_format(held).roundoff
        if Trait.TRANSFORMED in self.any or held == "scaled int8":
            slack = 256 * roundoff * magnitude.max(initial=0)
        else:  # a mean may scale each term first
            drift = max(16, self.expected.terms / 4) * self._accumulator(self.expected.values[name].dtype)
            slack = drift * magnitude + 1.5 * spacing
        partial = np.fmax(
            1.25 * size, 3 * np.sqrt(magnitude * self.sums.largest_term)
        )  # a random walk's reach
        partial = np.fmin(partial, magnitude)
        stored = np.where(partial > 1 / roundoff, 4 * roundoff * partial, 0)
        return np.asarray(
            np.fmin(slack, _EXACT_DATA_SLACK) + stored + np.where(size > 1 / roundoff, spacing, 0)
        )

    def climb(self, name: str) -> np.ndarray | float:
        """√K·2⁻²⁴·Σ|a·b|/2: the drift if the partial sums climb as far as they can before they cancel."""
        if self.settled or self.sums.magnitudes is None:
            return 0.0
        drift = math.sqrt(self.expected.terms) * self._accumulator(self.expected.values[name].dtype)
        return drift * self.sums.magnitudes[name] / 2
