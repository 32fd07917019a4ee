"""A MIGraphX program as data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...._errors import InvalidProgram
from ...._program import dtypes
from .. import elements
from ..files import MOST_AXES

TYPES = {
    "bool_type": "bool",
    "half_type": "float16",
    "float_type": "float32",
    "double_type": "float64",
    "uint8_type": "uint8",
    "int8_type": "int8",
    "uint16_type": "uint16",
    "int16_type": "int16",
    "int32_type": "int32",
    "int64_type": "int64",
    "uint32_type": "uint32",
    "uint64_type": "uint64",
    "fp8e4m3fnuz_type": "float8_e4m3fnuz",
    "fp8e4m3fn_type": "float8_e4m3fn",
    "fp8e5m2_type": "float8_e5m2",
    "bf16_type": "bfloat16",
    "fp8e5m2fnuz_type": "float8_e5m2fnuz",
}
"""Our name for each element type, in the order of MIGraphX's enumeration."""
SPELLINGS = {dtype: spelling for spelling, dtype in TYPES.items()}


class Unmapped(Exception):
    """MIGraphX may be able to run this, but opvet knows no ONNX nodes that mean the same."""


def dtype_of(given: Any) -> str:
    """An element type given by its number, its name (`half_type`) or its C++ name (`half`, `int8_t`)."""
    if isinstance(given, int) and 0 <= given < len(TYPES):
        return list(TYPES.values())[given]
    name = str(given).rpartition("::")[2].removesuffix("_type").removesuffix("_t") + "_type"
    if name not in TYPES:
        raise Unmapped(f"the element type {given}")
    return TYPES[name]


def dense_strides(lens: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a contiguous tensor, in elements."""
    return tuple(int(np.prod(lens[axis + 1 :], dtype=object)) for axis in range(len(lens)))


@dataclass(frozen=True)
class Shape:
    """An element type, extents and strides. MIGraphX has no rank 0: a scalar has one element and stride 0."""

    dtype: str
    lens: tuple[int, ...]
    strides: tuple[int, ...]
    ranges: tuple[tuple[int, int], ...] = ()  # of a dynamic shape, whose `lens` lie within them

    def __post_init__(self) -> None:
        numbers = (*self.lens, *self.strides)
        if not 0 < len(self.lens) == len(self.strides) <= MOST_AXES or not all(
            isinstance(number, int) and number >= 0 for number in numbers
        ):
            raise InvalidProgram(f"lens {list(self.lens)} and strides {list(self.strides)} are no shape")
        if max(self.space, np.prod(self.lens, dtype=object), *numbers) > elements.MOST_ELEMENTS:
            raise InvalidProgram(
                f"the shape {list(self.lens)} is past the limit of {elements.MOST_ELEMENTS:,} elements"
            )

    @staticmethod
    def dense(dtype: str, lens: tuple[int, ...]) -> Shape:
        return Shape(dtype, lens, dense_strides(lens))

    @staticmethod
    def dynamic(dtype: str, ranges: tuple[tuple[int, int], ...]) -> Shape:
        """Choose extents within the ranges: 2 for the batch and 16 for others, because 1 hides faults."""
        lens = tuple(min(max(least, 16 if axis else 2), most) for axis, (least, most) in enumerate(ranges))
        return Shape(dtype, lens, dense_strides(lens), ranges)

    @property
    def space(self) -> int:
        """The number of elements that its memory holds."""
        spans = (stride * (extent - 1) for extent, stride in zip(self.lens, self.strides, strict=True))
        return 1 + sum(spans) if all(self.lens) else 0

    @property
    def compact(self) -> tuple[int, ...]:
        """The extents, with 1 along each axis that is broadcast."""
        return tuple(n if stride else min(n, 1) for n, stride in zip(self.lens, self.strides, strict=True))

    def view(self, memory: np.ndarray) -> np.ndarray:
        """The tensor that lies in this flat memory."""
        if memory.size != self.space:
            raise InvalidProgram(f"{memory.size} values do not fill the shape {list(self.lens)}")
        bits = memory.view(f"u{memory.itemsize}")  # as_strided knows only NumPy's own types
        strided = as_strided(bits, self.lens, [stride * memory.itemsize for stride in self.strides])
        return strided.view(dtypes.numpy_dtype(self.dtype))


@dataclass(frozen=True, eq=False)
class Instruction:
    """One step of a program. `op` is an operator's name, or "@param", "@literal" or "@return"."""

    op: str
    label: str  # a parameter's name, or where the instruction stands in the user's file
    attributes: Mapping[str, Any] = field(default_factory=dict)
    inputs: tuple[Instruction, ...] = field(default=(), repr=False)
    modules: tuple[Module, ...] = field(default=(), repr=False)
    shape: Shape | None = None  # of a parameter or literal
    memory: np.ndarray | None = field(default=None, repr=False)  # of a literal


@dataclass(frozen=True, eq=False)
class Module:
    """A list of instructions: the main program, or the body of a fused operator."""

    name: str
    instructions: list[Instruction] = field(default_factory=list)

    @property
    def parameters(self) -> list[Instruction]:
        return [instruction for instruction in self.instructions if instruction.op == "@param"]

    @property
    def results(self) -> tuple[Instruction, ...]:
        """What the module returns; without a return, the result of the last operator."""
        computing = [item for item in self.instructions if item.op not in ("@param", "@literal")]
        if not self.instructions:
            raise InvalidProgram(f"its module {self.name!r} is empty")
        last = computing[-1] if computing else self.instructions[0]
        return last.inputs if last.op == "@return" else (last,)


def ancestors(results: tuple[Instruction, ...], known: Any = ()) -> list[Instruction]:
    """These instructions and all that they depend on, in topological order, without the `known` ones."""
    ordered: dict[Instruction, None] = {}
    stack = list(reversed(results))
    while stack:
        waiting = [item for item in stack[-1].inputs if item not in ordered and item not in known]
        if waiting:
            stack += reversed(waiting)
        elif (ready := stack.pop()) not in known:
            ordered[ready] = None
    return list(ordered)
