"""Sequences and optionals. They live only between nodes: a Program's inputs and outputs are tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ...._program import Blob
from .. import elements, reading
from .movement import join, mover, pieces
from .registry import OnnxCall, Typed, axis_of, claim, require, scalar, vector


def sequence(items: Iterable[np.ndarray], dtype: str) -> Typed:
    return Typed(tuple(items), f"seq({dtype})")


def _inside(dtype: str) -> str:
    return dtype[dtype.index("(") + 1 : -1]


def items_of(value: Typed) -> list[Typed]:
    return [Typed(item, _inside(value.dtype)) for item in value.data]


def _position(position: np.ndarray, length: int, places: int) -> int:
    index = int(scalar(position, "position"))
    require(-length <= index < places, f"position {index} is out of range for {length} tensors")
    return index + length if index < 0 else index


@mover("SequenceEmpty")
def empty(call: OnnxCall) -> Typed:
    return sequence((), call.named_type("dtype") or "float32")


@mover("SequenceConstruct")
def construct(call: OnnxCall, *items: np.ndarray) -> Typed:
    return sequence(items, call.dtype)


@mover("SequenceLength")
def length(call: OnnxCall, items: tuple[np.ndarray, ...]) -> int:
    return len(items)


@mover("SequenceAt")
def item_at(call: OnnxCall, items: tuple[np.ndarray, ...], position: np.ndarray) -> Typed:
    return Typed(items[_position(position, len(items), len(items))], _inside(call.dtype))


@mover("SequenceInsert")
def insert(call: OnnxCall, items: tuple[np.ndarray, ...], item: np.ndarray, position: Any) -> Typed:
    require(call.types[1] == _inside(call.dtype), "the tensor's type is not the sequence's")
    index = len(items) if position is None else _position(position, len(items), len(items) + 1)
    return Typed((*items[:index], item, *items[index:]), call.dtype)


@mover("SequenceErase")
def erase(call: OnnxCall, items: tuple[np.ndarray, ...], position: Any) -> Typed:
    index = _position(np.array(-1) if position is None else position, len(items), len(items))
    return Typed(items[:index] + items[index + 1 :], call.dtype)


@mover("SplitToSequence")
def split_to_sequence(call: OnnxCall, x: np.ndarray, split: Any) -> Typed:
    axis = axis_of(call["axis"], x.ndim)
    if split is None or split.ndim == 0:
        each = 1 if split is None else int(split)
        require(each > 0, "split must be positive")
        lengths = [min(each, x.shape[axis] - start) for start in range(0, x.shape[axis], each)]
    else:
        lengths = vector(split, "split")
    parts = pieces(x, lengths, axis)[: len(lengths)]
    squeezes = split is None and not call.flag("keepdims")
    return sequence((part.squeeze(axis) if squeezes else part for part in parts), call.dtype)


@mover("ConcatFromSequence")
def concat_from_sequence(call: OnnxCall, items: tuple[np.ndarray, ...]) -> Typed:
    require(items, "the sequence is empty")
    if call.flag("new_axis"):
        require(len({item.shape for item in items}) == 1, "the tensors differ in shape")
        items = tuple(np.expand_dims(item, axis_of(call["axis"], item.ndim + 1)) for item in items)
    return Typed(join(items, call["axis"]), _inside(call.dtype))


@mover("Optional")
def optional(call: OnnxCall, value: Any) -> Typed:
    if value is not None:
        return Typed(value, f"optional({call.dtype})")
    require(isinstance(call["type"], Blob), "give either an input or a type")
    declared = reading.parse_attribute(call["type"].data).tp
    if declared.HasField("sequence_type"):
        return Typed(
            None,
            f"optional(seq({elements.dtype_of(declared.sequence_type.elem_type.tensor_type.elem_type)}))",
        )
    return Typed(None, f"optional({elements.dtype_of(declared.tensor_type.elem_type)})")


@mover("OptionalHasElement")
def has_element(call: OnnxCall, value: Any) -> bool:
    return value is not None


@mover("OptionalGetElement")
def element(call: OnnxCall, value: Any) -> Typed:
    claim(value is not None, "the element of an empty optional")
    return Typed(value, _inside(call.dtype) if call.dtype.startswith("optional") else call.dtype)
