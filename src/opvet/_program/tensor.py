"""An input of a Program."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._errors import NoReference
from . import dtypes
from .layout import Layout
from .recipes import Recipe


class TooLarge(NoReference, LookupError):
    """Raised if a giant tensor's values are asked for. Only the device ever holds them."""


@dataclass(frozen=True)
class Repeat:
    """Says that a giant tensor's data is one tile, repeated along this axis."""

    axis: int
    period: int

    def shape(self, shape: tuple[int, ...], extent: int) -> tuple[int, ...]:
        return (*shape[: self.axis], extent, *shape[self.axis + 1 :])


class Storage(enum.Flag):
    """How an ONNX file holds a constant, if not as an initializer of raw bytes. Importers differ on these."""

    TYPED_FIELDS = enum.auto()  # in `int32_data`, `float_data` and the like
    CONSTANT_NODE = enum.auto()
    NUMBER_ATTRIBUTE = enum.auto()  # of a Constant node: `value_float`, `value_ints` and the like
    SPARSE = enum.auto()
    OVERRIDABLE = enum.auto()  # it is listed among the graph's inputs too


PLAINLY = Storage(0)


@dataclass(frozen=True, eq=False)
class Tensor:
    """An input or a constant. `data` holds its values, or a Recipe that makes them when they are needed."""

    shape: tuple[int, ...]
    dtype: str
    data: np.ndarray | Recipe = field(default=Recipe(), repr=False)
    layout: Layout = field(default=Layout())
    constant: bool = False  # known when the graph is compiled: an initializer, a parameter
    requires_grad: bool = False
    dynamic: tuple[int, ...] = ()  # axes whose extent the compiler is not told
    private: bool = False  # the values come from a user's model or inputs
    repeat: Repeat | None = None  # only in a giant Program
    storage: Storage = PLAINLY  # counts only if it is `constant`

    @staticmethod
    def of(values: Any, **fields: Any) -> Tensor:
        """A tensor with these literal values."""
        array = np.asarray(values)
        return Tensor(array.shape, dtypes.name_of(array.dtype), array, **fields)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def tile(self) -> Tensor:
        """One period of a giant tensor. An ordinary tensor is returned as it is."""
        if self.repeat is None:
            return self
        return replace(self, shape=self.repeat.shape(self.shape, self.repeat.period), repeat=None)

    def in_layout(self, layout: Layout) -> Tensor:
        """The same values, which are not built again. Neither layout may be a broadcast."""
        other = object.__new__(Tensor)
        vars(other).update(vars(self), layout=layout)
        return other

    def forget_values(self) -> None:
        """Free the values that a recipe has made. They are made again if they are asked for."""
        vars(self).pop("values", None)

    @cached_property
    def values(self) -> np.ndarray:
        """The elements, in `dtype`. The array is shared: never write to it."""
        if self.repeat:
            raise TooLarge("a giant tensor is never built on the host")
        values = self.data.build(self.shape, self.dtype) if isinstance(self.data, Recipe) else self.data
        if self.layout.broadcast:
            axes = range(len(self.shape))
            first = tuple(slice(0, 1) if axis in self.layout.broadcast else slice(None) for axis in axes)
            values = np.broadcast_to(values[first], self.shape).copy()
        return values
