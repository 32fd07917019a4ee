"""Making further calls of a user's model: with other sizes, other values, and its own cache fed back."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .._program import dtypes

if TYPE_CHECKING:
    from .contract import Model

_STRUCTURED = re.compile(r"(?i)mask|position|token_type|segment|len(gth)?s?$")
_SETTING = 4  # elements, up to which integers are more likely a shape or an index than data


class Caller:
    """Makes the later calls of one model, each as a Model. They must run in the order in which they are made.

    A call that the model does not accept raises InvalidProgram or UsageError, here or when it is evaluated.
    """

    axes: Mapping[str, int]  # the dynamic axes that the user left free, with their sizes in the first call
    declares_axes = True  # otherwise they are a guess, which is worth a try only on a compiler
    has_cache = False  # whether it is a decoder that takes its past keys and values as inputs

    def resized(self, extents: Mapping[str, int], seed: int) -> Model:
        """A call on other values, with these sizes for some of the `axes`."""
        raise NotImplementedError

    def again(self) -> Model | None:
        """A call on the first values. None if it is the first call once more."""
        return None

    def given(self, inputs: Any, dims: Mapping[str, int]) -> Model | None:
        """A call on other inputs of the user's. None if the model is to be loaded again for them."""
        return None

    def step(self, before: Model, results: Mapping[str, np.ndarray]) -> Model:
        """The next token of a model that `has_cache`, on the cache that the backend gave."""
        raise NotImplementedError

    def variants(self) -> Iterator[tuple[str, Callable[[], Model]]]:
        """Calls that a compiler must tell from the first although the shapes are the same, with labels."""
        return iter(())


def is_structured(name: str) -> bool:
    """Whether an input's name says that its values are not free: a mask, positions or lengths."""
    return bool(_STRUCTURED.search(name))


def other_values(
    inputs: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]], seed: int
) -> dict[str, np.ndarray]:
    """Inputs of these shapes that differ from the user's, but keep their range, signs and zeros."""
    random, made = np.random.default_rng([seed % 2**64, 1]), {}
    has_data = any(values.size > _SETTING for values in inputs.values())
    for name, values in inputs.items():
        dtype, tiled = dtypes.name_of(values.dtype), _tiled(values, shapes[name])
        setting = has_data and values.size <= _SETTING and values.ndim < 2 and values.shape == tiled.shape
        if is_structured(name) or not tiled.size or (setting and not dtypes.is_float(dtype)):
            made[name] = tiled
            continue
        if dtypes.is_float(dtype):
            other = dtypes.widen(tiled) * random.uniform(0.5, 1, tiled.shape)
        else:
            other = random.permutation(tiled.ravel()).reshape(tiled.shape)
        if values.ndim and values.shape[-1] > 2 and _is_sorted(values):  # as offsets and boundaries must be
            other = np.sort(other)
        made[name] = dtypes.convert(np.asarray(other), dtype)
    return made


def _tiled(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if not values.size:
        return np.zeros(shape, values.dtype)
    places = (np.arange(new) % old for new, old in zip(shape, values.shape, strict=True))
    return np.array(values[np.ix_(*places)], values.dtype)


def _is_sorted(values: np.ndarray) -> bool:
    return values.dtype.kind in "iuf" and bool((values[..., 1:] >= values[..., :-1]).all())
