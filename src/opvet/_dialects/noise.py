"""Rounding errors of the size that correct arithmetic may make, for the reference to try."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .._program import Node, dtypes
from .contract import Trait
from .precision import Precision, is_half

APPROXIMATION_FLOOR = 16 * 2.0**-24
SATURATED = 8.0  # the operand from which a sigmoid or an error function is constant
_ROUNDINGS = 3  # that a kernel makes in its working type, in a polynomial or on the way to a quotient
_TRANSFORM = 16  # how much more Winograd's larger tiles make
_POOL = 131_071  # a prime, so that no row length lines up with it
_REPEATS = 8
_SHIFT = 11  # between the rows of a large matrix


@cache
def _pool() -> np.ndarray:
    random = np.random.default_rng(0)
    return np.tile(random.uniform(0.5, 1.0, _POOL) * random.choice([-1.0, 1.0], _POOL), _REPEATS)


@cache
def unit(dtype: str) -> float:
    """The relative error of one value: a half type is only rounded to, a wider one is also computed in."""
    return dtypes.float_format(dtype).roundoff * (1 if is_half(dtype) else _ROUNDINGS)


def finite_size(values: np.ndarray) -> np.ndarray:
    """Magnitudes in a new array, with 0 for what is not finite."""
    size = np.asarray(np.abs(values if values.dtype.kind in "fc" else values.astype(np.float64)))
    return size if size.max(initial=0) < math.inf else np.where(np.isfinite(size), size, 0)


def is_power_of_two(values: np.ndarray | float) -> bool:
    """Whether scaling by these is exact. A large tensor is data, and is not looked through."""
    values = np.asarray(values)
    if values.size > _POOL or values.dtype.kind == "c":
        return False
    return all(
        (np.abs(np.frexp(part.astype(np.float64))[0]) == 0.5).all() for part in (values.flat[:1], values)
    )


class Noise:
    """One run's errors, of `gain` times their usual size. The opposite gain gives the opposite errors.

    `terms` is the length of each node's sums. If the noise is `loose`, it is that of a kernel which
    loses more digits than it need: it rounds to a half type on the way, or adds in one long chain.
    If it is `stepping`, every quantiser gives a neighbouring number: at random, or if `loose` all one way.
    """

    def __init__(
        self,
        seed: int,
        gain: float,
        precision: Precision,
        terms: Mapping[str, int] | None = None,
        *,
        loose: bool = False,
        stepping: bool = False,
    ) -> None:
        self.precision, self.loose, self.stepping = precision, loose, stepping
        self.terms = terms or {}
        self.seed, self._position = seed, seed * 7919
        self.gain = gain
        self._sign = -1 if seed % 2 else 1

    def terms_of(self, node: Node) -> int:
        return self.terms.get(node.key, 1)

    def working_error(self, dtype: str) -> float:
        """The relative error of the type in which a kernel computes: float32, for the half types too."""
        return min(unit(self.precision.of(dtype, Trait.NONE)), unit("float32"))

    def stored_error(self, dtype: str, traits: Trait) -> float:
        """The relative error of a value that a node with these traits stores."""
        held = self.precision.of(dtype, Trait.NONE)
        return 0.0 if Trait.EXACT in traits and held == dtype else unit(held)

    def operand_error(self, dtype: str, traits: Trait, terms: int, staged: bool) -> float:
        """A kernel's own roundings, as a relative change of its operands.

        Those of a half type count only if it is `staged`: if it may store what it computes on the way.
        """
        held = self.precision.of(dtype, traits)
        error = 0.0 if held == dtype else unit(held)
        if Trait.EXACT in traits:
            return error
        error = max(error, self.working_error(dtype) * (1 + math.sqrt(terms) / _ROUNDINGS))
        if staged or self.loose or (Trait.MATRIX in traits and self.precision.rounds_partial_sums):
            roundings = 1.0
            if self.loose and Trait.SUMS in traits and held == dtype:
                # Each step of a running sum rounds all that came before, which grows with the count.
                running = self.precision.sums_in_half and is_half(held)
                roundings = max(2, math.sqrt(terms) / 2) if running else 2
            error = max(error, unit(held) * roundings)
        return error

    def result_error(self, dtype: str, traits: Trait, terms: int) -> float:
        """The relative error of a result that another node reads."""
        drift = self.working_error(dtype) * math.sqrt(terms) / 2 / _ROUNDINGS
        return max(self.stored_error(dtype, traits), 0.0 if Trait.EXACT in traits else drift)

    def transform_error(self, dtype: str, traits: Trait) -> float:
        """The error of an FFT or a Winograd transform, relative to its image's root mean square."""
        held = self.precision.of(dtype, traits)
        narrow = held != dtype or self.loose or self.precision.rounds_partial_sums
        return max(self.working_error(dtype) * _TRANSFORM, unit(held) if narrow else 0.0)

    def factors(self, shape: tuple[int, ...], error: float) -> np.ndarray:
        """What to scale values by, to give them this relative error."""
        return self._draw(shape, error, 1.0)

    def rounding(self, shape: tuple[int, ...], dtype: str, traits: Trait) -> np.ndarray | None:
        """What to scale a value by that is rounded to `dtype` on the way. None leaves it exact."""
        held = self.precision.of(dtype, traits)
        return None if Trait.EXACT in traits and held == dtype else self.factors(shape, unit(held))

    def by_norm(self, values: np.ndarray, axes: int, error: float) -> np.ndarray:
        """What to add, for an error relative to the root mean square over the last `axes` axes."""
        sizes, last = finite_size(values), tuple(range(max(values.ndim - axes, 0), values.ndim))
        if not values.size:
            return sizes
        norm = np.sqrt(np.mean(sizes * sizes, last, keepdims=True))
        if not norm.max() < math.inf:  # the squares overflow
            norm = np.fmin(norm, sizes.max(last, keepdims=True))
        return np.asarray(self._draw(values.shape, error, 0.0) * norm)

    def quantised(self, values: np.ndarray, dtype: str, traits: Trait) -> np.ndarray | None:
        """What to add to a product's operand that the backend scales to eight bits, by its row's largest."""
        if self.precision.of(dtype, traits) != "scaled int8" or not values.ndim or not values.size:
            return None
        return np.asarray(self._draw(values.shape, 2.0**-8, 0.0) * finite_size(values).max(-1, keepdims=True))

    def underflow(self, values: np.ndarray, dtype: str) -> np.ndarray | None:
        """What to add to subnormal results in a half type, whose digits a fused kernel does not lose."""
        form = dtypes.float_format(dtype)
        if dtype not in ("float16", "bfloat16"):
            return None
        if not (tiny := (np.abs(values) < form.smallest_normal) & (values != 0)).any():
            return None
        step = 2 * form.roundoff * form.smallest_normal
        return np.where(tiny, np.sign(values) * np.fmax(self._draw(values.shape, step, 0.0), 0), 0)

    def subnormal(self, factors: np.ndarray, dtype: str) -> np.ndarray:
        """What to scale by, for the digits that subnormal factors lose. A visible loss gets no room."""
        form, sizes = dtypes.float_format(dtype), finite_size(factors)
        lost = np.fmin(form.roundoff * form.smallest_normal / np.fmax(sizes, 1e-300) / 2, 1 / 192)
        return np.asarray(1 + self._sign * self.gain * np.where(sizes < form.smallest_normal, lost, 0))

    def offsets(self, values: np.ndarray, traits: Trait) -> np.ndarray | None:
        """What to add to a result that is approximated. Such errors lean one way, and do not average out."""
        if Trait.APPROXIMATED not in traits:
            return None
        sizes = self._draw(values.shape, APPROXIMATION_FLOOR / 8, APPROXIMATION_FLOOR / 4 * self.gain)
        return np.where(values.real < 0, -self._sign, self._sign) * sizes

    def chained(self, operands: Iterable[np.ndarray], dtype: str, terms: int) -> float:
        """What to scale a sum by that is added up in one chain. Terms that are alike all round one way."""
        reach = terms * self.working_error(dtype) / _ROUNDINGS
        if not self.loose or terms < 64:
            return 1.0
        alike = min((_alike(values, reach) for values in operands if values.size >= terms), default=0.0)
        return 1 + self._sign * self.gain * min(reach * alike**2 / 16, 1 / 8)

    def in_place(self, sums: np.ndarray, add_up: Callable[[int, bool], np.ndarray], dtype: str) -> np.ndarray:
        """What to add to sums that were rounded to their dtype after each term.

        `add_up(power, plain)` repeats the call on that power of the terms; as a `plain` sum if it is a mean.
        """
        counts = np.fmax(finite_size(add_up(0, True)), 1)
        squares = finite_size(add_up(2, False)) * finite_size(add_up(0, False)) / counts
        size, error = finite_size(sums), self.stored_error(dtype, Trait.NONE)
        walk = np.sqrt(np.fmax(counts - 2, 0) * (squares + size * size))
        change = self._draw(sums.shape, 0.6 * error, 0.0) * finite_size(walk)
        if self.loose:  # terms of one sign stop counting once they are below half a step of the sum
            stall = np.fmin(error * np.fmin(size * size / squares, counts) / 4, 1 / 4)
            change = change + self._sign * self.gain * np.where(size > 0, stall * sums, 0)
        return np.asarray(change)

    def steps(self, shape: tuple[int, ...]) -> np.ndarray | float:
        """What to add to a quantiser's quotients."""
        if not self.stepping:
            return 0.0
        return self._sign if self.loose else np.sign(self._draw(shape, 1.0, 0.0))

    def _draw(self, shape: tuple[int, ...], amplitude: float, centre: float) -> np.ndarray:
        size, pool = math.prod(shape), _pool()
        start = self._position % _POOL
        self._position += size + 4099
        # A large matrix of weights gets rows that overlap, and so takes no memory.
        overlaps = len(shape) == 2 and shape[0] * _SHIFT + shape[1] < _POOL * (_REPEATS - 1) < size
        count = shape[0] * _SHIFT + shape[1] if overlaps else size
        units = pool[start : start + count]
        units = (units if len(units) == count else np.resize(units[:_POOL], count)) * (self.gain * amplitude)
        if centre:
            units += centre
        if overlaps:
            return as_strided(units, shape, (_SHIFT * units.itemsize, units.itemsize))
        return units.reshape(shape)


def _alike(values: np.ndarray, within: float) -> float:
    """The largest share of a sample of the values, zeros apart, that lie so near one another."""
    sample = finite_size(values.flat[:: values.size // 4096 | 1])
    sample = np.sort(sample[sample > 0])
    reached = np.searchsorted(sample, sample * (1 + within), "right") - np.arange(len(sample))
    return float(reached.max(initial=0)) / max(len(sample), 1)
