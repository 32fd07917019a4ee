"""Finds, among a source's constants, what a deployed model's were before they were clamped or quantised."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from ..._dialects import Trait, dialect
from ..._dialects.roundings import Roundings
from ..._judge.distance import sample
from ..._program import Tensor, dtypes
from ..._program.cut import Trace

_TINY, _LARGE = 1e-4, 1e3  # a converter clamps only beyond these, unless its user says otherwise
_MASK = 1e9
_FEW = 16  # elements say too little to be matched by their values


def is_quantised_weight(tensor: Tensor) -> bool:
    small = (
        tensor.dtype != "bool" and tensor.dtype != "string" and dtypes.numpy_dtype(tensor.dtype).itemsize == 1
    )
    return tensor.constant and small and tensor.size >= _FEW


def without_infinities(roundings: Roundings) -> dict[str, np.ndarray]:
    """Each half-precision constant that holds an infinity, with a usual mask's value in its place."""
    return {
        name: np.clip(values, -_MASK, _MASK)
        for name, tensor in roundings.program.inputs.items()
        if tensor.constant and name in roundings.trace.readers and roundings.is_narrow(tensor.dtype)
        if tensor.dtype == roundings.held(tensor.dtype)
        and np.isinf(values := dtypes.widen(tensor.values)).any()
    }


def originals(roundings: Roundings, source: Trace) -> dict[str, np.ndarray]:
    """See `Roundings.originals`. A constant that only lost its last digits is left out."""
    by_size: dict[int, dict[str, np.ndarray]] = {}
    for name, values in _constants(source):
        by_size.setdefault(values.size, {})[name] = values
    trace, found = roundings.trace, {}
    for name, tensor in roundings.program.inputs.items():
        if not (tensor.constant and tensor.size and name in trace.readers):
            continue
        node, like = roundings.node_of(name), by_size.get(tensor.size, {})
        # Tools that convert or quantise a constant keep its name, or add to it.
        named = max((other for other in like if name.startswith(other)), key=len, default=None)
        like = like if named is None else {named: like[named]}
        dequantises = Trait.QUANTISER in dialect(trace.program.dialect).traits(node) and node.reads[0] == name
        if dequantises and node.outputs[0] not in roundings.grids and (named or tensor.size >= _FEW):
            name, scale = node.outputs[0], trace.operands[trace.readers[name][0]].get(node.reads[1])
            step = float(scale.values.max()) if scale else 0.0
            original = (
                _before_quantising(roundings.stored(name), step, like) if name in trace.readers else None
            )
        elif is_quantised_weight(tensor):
            original = _in_steps(tensor.values.astype(np.float64), like)
        elif roundings.is_narrow(tensor.dtype) and tensor.dtype == roundings.held(tensor.dtype):
            original = _before_clamping(tensor.values, like, named == name)
        else:
            continue
        if original is not None:
            found[name] = original
    return found


def _constants(source: Trace) -> Iterator[tuple[str, np.ndarray]]:
    for index, (node, operands) in enumerate(zip(source.program.nodes, source.operands, strict=True)):
        yield from ((n, x.values) for n, x in operands.items() if x.constant and dtypes.is_float(x.dtype))
        numbers = ((key, arg) for key, arg in node.args.items() if type(arg) in (int, float))
        yield from ((f"{index} {key}", np.asarray(float(number))) for key, number in numbers)


def _arranged(like: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Each constant in this shape. Exporters transpose the weights of a linear layer."""
    for values in like.values():
        yield values.reshape(shape)
        if values.ndim == 2 and values.shape[::-1] == shape:
            yield values.T


def _before_clamping(held: np.ndarray, like: Mapping[str, np.ndarray], named: bool) -> np.ndarray | None:
    def compared(given: np.ndarray, original: np.ndarray) -> tuple[bool, bool]:
        """Whether `given` is the original rounded, and whether it may be the original clamped."""
        given, original = given.astype(np.float64), original.astype(np.float64)
        same, size = np.isclose(given, original, rtol=2**-7, atol=0, equal_nan=True), np.abs(given)
        at_the_end = (size == size.max()) & (named | (size >= _LARGE)) & (np.abs(original) > size)
        large = (at_the_end | (np.isinf(given) & (np.abs(original) > _LARGE))) & (given * original > 0)
        return bool(same.all()), bool((same | large | (np.fmax(size, np.abs(original)) < _TINY)).all())

    with np.errstate(all="ignore"):
        near = (each for each in _arranged(like, held.shape) if compared(sample(held), sample(each))[1])
        fits = [(each, *compared(held, each)) for each in near]
    if any(same for _, same, _ in fits):
        return None
    return next((each.astype(np.float64) for each, _, clamped in fits if clamped), None)


def _before_quantising(held: np.ndarray, step: float, like: Mapping[str, np.ndarray]) -> np.ndarray | None:
    low, high, given = held.min(), held.max(), sample(held)

    def errors(original: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(np.clip(sample(original).astype(np.float64), low, high) - given))

    fits = (each for each in _arranged(like, held.shape) if errors(each).max() <= step)
    return min(fits, key=lambda each: float(np.abs(sample(each) - given).sum()), default=None)


def _in_steps(held: np.ndarray, like: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """A weight that its node reads as integers: the source's, in the units that fit those best."""
    given = sample(held) - sample(held).mean()

    def likeness(original: np.ndarray) -> float:
        values = sample(original).astype(np.float64)
        return float(values @ given / (np.linalg.norm(values) or 1))

    original = max(_arranged(like, held.shape), key=likeness, default=None)
    if original is None:
        return None
    everywhere = tuple(range(held.ndim))
    for axes in (everywhere, everywhere[1:], everywhere[:-1]):  # one scale, or one for each channel
        x, mean = original - original.mean(axes, np.float64, keepdims=True), held.mean(axes, keepdims=True)
        slope = np.sum(x * held, axes, keepdims=True) / np.fmax(np.sum(x * x, axes, keepdims=True), 1e-300)
        if axes and np.abs((fitted := slope * x + mean) - held).max() < 1:
            return np.asarray(fitted)
    return None
