"""Larger and refilled variants of a shrunk case. On a single element of value 1, nearly any guess fits."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

import numpy as np

from ..._dialects import try_evaluate
from ..._program import Program, Tensor, dtypes, edits, roles
from ..._program.resize import FreeExtent, resize, variables

LARGEST = 1 << 21  # the elements of a case that is still worth running again
_ROOM = 1 << 13  # what any case may grow to; judging a wrong one takes many runs of the reference

Filling = Callable[[Tensor, np.random.Generator], np.ndarray]


def reference(program: Program) -> Mapping[str, np.ndarray] | None:
    """The right results, in order; None if there are none."""
    results = try_evaluate(program) if program.elements <= LARGEST else None
    return {name: value.data for name, value in results.values.items()} if results else None


def numeric_inputs(program: Program) -> list[str]:
    return [name for name in roles.data_inputs(program) if program.inputs[name].dtype != "string"]


def with_values(program: Program, values: Mapping[str, np.ndarray]) -> Program:
    changed = {name: edits.with_values(program.inputs[name], data) for name, data in values.items()}
    return edits.with_inputs(program, changed)


def refilled(program: Program, filling: Filling, seed: int) -> Program:
    """With other data. Scalars beside tensors stay: they are scales, bounds and exponents."""
    names = numeric_inputs(program)
    names = [name for name in names if program.inputs[name].shape] or names
    random = np.random.default_rng(seed)
    return with_values(program, {name: filling(program.inputs[name], random) for name in names})


def fresh(tensor: Tensor, random: np.random.Generator) -> np.ndarray:
    """Ordinary values of both signs, none zero and few alike."""
    values = fresh_positive(tensor, random)
    if tensor.dtype == "bool" or tensor.dtype.startswith("uint"):
        return values
    return values * random.choice([-1, 1], tensor.shape)


def fresh_positive(tensor: Tensor, random: np.random.Generator) -> np.ndarray:
    if dtypes.is_float(tensor.dtype):
        return random.uniform(0.25, 3, tensor.shape)
    highest = min(dtypes.integer_range(tensor.dtype)[1], 100)
    return random.integers(int(highest > 1), highest, tensor.shape, endpoint=True)


def nearby(tensor: Tensor, random: np.random.Generator) -> np.ndarray:
    """Each value a little farther from zero, so that it stays of its kind: negative, huge, NaN."""
    values = tensor.values
    if tensor.dtype == "bool":
        return values
    if dtypes.is_float(tensor.dtype):
        moved = dtypes.convert(dtypes.widen(values) * random.uniform(1, 1.5, tensor.shape), tensor.dtype)
        return np.where(np.isfinite(dtypes.widen(moved)), moved, values)
    steps = dtypes.convert(values.astype(np.float64) * random.uniform(0, 0.5, tensor.shape), tensor.dtype)
    return np.where(np.sign(values + steps) * np.sign(values) > 0, values + steps, values)


def multiples(tensor: Tensor, random: np.random.Generator) -> np.ndarray:
    """Each value times a small odd number, which keeps halves halves and low bits clear."""
    if tensor.dtype == "bool":
        return tensor.values
    return tensor.values * dtypes.convert(
        np.asarray(2 * random.integers(0, 8, tensor.shape) + 1), tensor.dtype
    )


def half_fresh(tensor: Tensor, random: np.random.Generator) -> np.ndarray:
    """A random mixture of the failing values and ordinary ones."""
    ordinary = dtypes.convert(np.asarray(fresh(tensor, random)), tensor.dtype)
    return np.where(random.random(tensor.shape) < 0.5, tensor.values, ordinary)


def opposite(tensor: Tensor, random: np.random.Generator) -> np.ndarray:
    """The values that fail with the other sign, so that "too high" is not said for "too far from zero"."""
    values = multiples(tensor, random)
    return values if tensor.dtype.startswith(("bool", "uint")) else -values


def growable(program: Program, until: float) -> list[FreeExtent]:
    """The extents that can grow, the longest first: it is the likeliest to matter to the fault."""
    found = variables(program, lambda larger: time.monotonic() < until and reference(larger) is not None)
    return sorted(found, key=lambda variable: -variable.extent)


def extents(extent: int, step: int) -> list[int]:
    """The larger extents to try at step 1 or 2: with other remainders, with the same, and just above."""
    further = (step - 1) * (extent - 1) * 3 // 2 if 16 < extent <= 4096 else 0
    choices = (extent + 5 * step + further, extent + (extent - 1) * step, extent + step)
    return [choice for choice in dict.fromkeys(choices) if choice > extent]


def grown(program: Program, variable: FreeExtent, extent: int, room: int) -> Program | None:
    """None if the result is invalid, or has a tensor of more than `room` elements."""
    larger = resize(program, variable, extent)
    room = max(room, _ROOM)
    results = reference(larger) if larger.elements <= room else None
    return larger if results and all(result.size <= room for result in results.values()) else None
