"""Copies a tensor's values to the host, using as few of the kernels under test as possible."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import torch

from .. import wire
from .sampling import PLAIN

_TYPES = (
    "bool",
    "int",
    "uint",
    "float8",
    "float16",
    "float32",
    "float64",
    "bfloat16",
    "complex64",
    "complex128",
)
_MOST_SLACK = 4  # a view that spans more than this many times its size is gathered on the device


class Unchecked(Exception):
    """A call cannot be checked. The message says why."""


def require_plain(tensor: torch.Tensor) -> None:
    """Raises Unchecked unless this is an ordinary dense tensor with memory of its own."""
    if type(tensor) not in PLAIN or torch._is_functional_tensor(tensor):
        raise Unchecked(f"it has a tensor of the class {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested or not torch._C._has_storage(tensor):
        raise Unchecked("it has a tensor that is not dense")
    if not str(tensor.dtype).removeprefix("torch.").startswith(_TYPES):
        raise Unchecked(f"it has a tensor of {tensor.dtype}")
    if tensor._is_zerotensor() or (tensor.is_cpu and tensor.numel() and not tensor.data_ptr()):
        raise Unchecked("it has a tensor without memory")


def span(tensor: torch.Tensor) -> int:
    """How many elements of memory lie between its first and its last, both included."""
    steps = ((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride()))
    return 1 + sum(steps) if tensor.numel() else 0


def values_of(tensor: torch.Tensor) -> np.ndarray:
    """A copy of the values. Call it inside `tap.unseen`."""
    require_plain(tensor)
    dtype: Any = wire.carrier(str(tensor.dtype).removeprefix("torch."))
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    host = tensor.resolve_conj().resolve_neg()
    if not host.is_cpu:
        if host.is_contiguous() or span(host) > _MOST_SLACK * host.numel():
            host = host.cpu()
        else:  # a plain transfer of the memory, since a strided copy is a kernel that may be faulty too
            host = host.as_strided((span(host),), (1,)).cpu().as_strided(host.shape, host.stride())
    # Not by `numpy()`, after which PyTorch would refuse to resize the program's tensor.
    memory = (ctypes.c_char * (span(host) * dtype.itemsize)).from_address(host.data_ptr())
    strides = [stride * dtype.itemsize for stride in host.stride()]
    return np.ndarray(host.shape, dtype, memory, 0, strides).copy()  # type: ignore[arg-type]
