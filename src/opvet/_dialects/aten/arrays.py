"""Between NumPy arrays and CPU tensors, sharing memory."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from ..._program import Layout, Symbol, Tensor, dtypes
from .schema import from_symbol

_BITS = {1: torch.uint8, 2: torch.int16}


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = from_symbol(Symbol("dtype", name))
    return dtype


def is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def is_representable(tensor: torch.Tensor) -> bool:
    """Whether a Program can hold it: dense, and of a type that NumPy or ml_dtypes has."""
    try:
        dtypes.numpy_dtype(dtype_name(tensor.dtype))
    except TypeError:
        return False
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return dense and tensor.dtype != torch.complex32


def from_numpy(values: np.ndarray) -> torch.Tensor:
    if not values.flags.carray:  # contiguous, aligned and writable
        values = np.array(values, order="C")
    if values.dtype.isbuiltin != 2:  # 2: bfloat16 and the like
        return torch.from_numpy(values)
    bits = torch.from_numpy(values.view(np.uint8 if values.itemsize == 1 else np.int16))
    return bits.view(torch_dtype(dtypes.name_of(values.dtype)))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    dtype = dtypes.numpy_dtype(dtype_name(tensor.dtype))
    if dtype.isbuiltin == 1:
        return tensor.numpy(force=True)
    return tensor.detach().view(_BITS[dtype.itemsize]).numpy(force=True).view(dtype)


def lay_out(tensor: Tensor) -> torch.Tensor:
    """A Program's input with its strides. A contiguous one shares the input's memory."""
    values = from_numpy(tensor.values)
    layout = tensor.layout
    if layout.plain:
        return values
    if not layout.fits(len(tensor.shape)):
        raise ValueError(f"{layout} does not fit the shape {tensor.shape}")
    strides = layout.strides(tensor.shape)
    span = 1 + sum(max(extent - 1, 0) * stride for extent, stride in zip(tensor.shape, strides, strict=True))
    # Room for a stock kernel that ignores the strides, so that it reads nothing of opvet's own.
    storage = torch.zeros(layout.offset + max(span, tensor.size), dtype=values.dtype)
    view = storage.as_strided(tensor.shape, strides, layout.offset)
    if layout.broadcast:
        first = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)
        view[first] = values[first]
    else:
        view.copy_(values)
    return view.detach()


def overlay(values: dict[str, torch.Tensor], inputs: Mapping[str, Tensor]) -> None:
    """Move the `values` of the inputs that have the same `Layout.block` into one piece of memory."""
    for number in {tensor.layout.block for tensor in inputs.values()} - {0}:
        group = {name: tensor for name, tensor in inputs.items() if tensor.layout.block == number}
        size = max(tensor.layout.span(tensor.shape) for tensor in group.values())
        block = torch.zeros(size, dtype=values[next(iter(group))].dtype)
        for name, own in ((name, values[name]) for name in group):
            view = block.as_strided(own.shape, own.stride(), own.storage_offset()).copy_(own.detach())
            values[name] = view.detach().requires_grad_(own.requires_grad)


def blocks_of(tensors: Sequence[torch.Tensor], written: Collection[int]) -> list[int]:
    """The `Layout.block` of each argument of a call. Only a storage that is `written` to counts."""
    keys = [(storage_of(tensor), tensor.dtype) for tensor in tensors]
    return [keys.index(key) + 1 if key[0] in written and keys.count(key) > 1 else 0 for key in keys]


def snapshot(tensor: torch.Tensor, **fields: Any) -> Tensor:
    """A tensor as a Program's input. It shares the tensor's memory."""
    shape = tuple(tensor.shape)
    layout = Layout.of(shape, tensor.stride(), int(tensor.storage_offset()))
    return Tensor(shape, dtype_name(tensor.dtype), to_numpy(tensor), layout, **fields)


def storage_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that are views of the same memory."""
    return tensor.untyped_storage()._cdata


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


def flatten(result: Any) -> list[Any]:
    """An operator's results, one for each of its Node's outputs."""
    if isinstance(result, (list, tuple)):
        return [item for part in result for item in (flatten(part) if part is not None else [None])]
    return [] if result is None else [result]
