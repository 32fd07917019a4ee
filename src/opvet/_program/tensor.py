"""An input of a Program."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from . import dtypes
from .layout import Layout
from .recipes import Recipe


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: tuple[int, ...]
    dtype: str
    data: np.ndarray | Recipe = field(default=Recipe(), repr=False)
    layout: Layout = field(default=Layout())
    constant: bool = False  # known when the graph is compiled: an initializer, a parameter
    requires_grad: bool = False
    dynamic: tuple[int, ...] = ()  # axes whose extent the compiler is not told
    private: bool = False  # the values come from a user's model or inputs

    @staticmethod
    def of(values: Any, **fields: Any) -> Tensor:
        """A tensor with these literal values."""
        array = np.asarray(values)
        return Tensor(array.shape, dtypes.name_of(array.dtype), array, **fields)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def values(self) -> np.ndarray:
        """The elements, in `dtype`. The array is shared: never write to it."""
        values = self.data.build(self.shape, self.dtype) if isinstance(self.data, Recipe) else self.data
        if self.layout.broadcast:
            axes = range(len(self.shape))
            first = tuple(slice(0, 1) if axis in self.layout.broadcast else slice(None) for axis in axes)
            values = np.broadcast_to(values[first], self.shape).copy()
        return values
