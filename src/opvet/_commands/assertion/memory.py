"""The memory that a kernel gets: poisoned where it is free, and watched where it is not."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ..._backends.worker import memory, torch_devices
from ..._dialects import Evaluation
from ..._dialects.aten.arrays import is_representable, storage_of
from ..._program import dtypes
from .trees import tree_of


def on_poisoned_memory(call: Callable[[], Any], expected: Evaluation, given: Sequence[torch.Tensor]) -> Any:
    """Make a call with free memory poisoned. A reused block could otherwise hold the right answer."""
    sizes = [value.data.size * dtypes.numpy_dtype(value.dtype).itemsize for value in expected.values.values()]
    for device in {tensor.device for tensor in given}:
        torch_devices.poison_cache(device, sizes, memory.POISON)
    memory.poison(memory.POISON, sizes)
    try:
        return call()
    finally:
        memory.stop_poisoning()


def form_of(tensor: torch.Tensor) -> object:
    """Where and how a tensor lies in memory, to see later whether that has changed."""
    return storage_of(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def captured(function: Callable[..., Any]) -> list[torch.Tensor]:
    """The tensors that a function names and does not get as arguments. It may return a view of one."""
    found: list[Any] = []
    while isinstance(function, functools.partial):
        found += [function.args, function.keywords]
        function = function.func
    if inspect.isfunction(function):
        found += [function.__defaults__, function.__kwdefaults__]
        found += [function.__globals__.get(name) for name in function.__code__.co_names]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                found.append(cell.cell_contents)
    return list(filter(is_representable, tree_of(found).tensors()))


class Storages:
    """A snapshot of every byte in the storages of some tensors."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._storages = {storage_of(tensor): tensor.untyped_storage() for tensor in tensors}
        self._before = {key: _bytes_of(storage) for key, storage in self._storages.items()}

    def changes(self, writable: Sequence[torch.Tensor]) -> dict[int, np.ndarray]:
        """By storage, the bytes that have changed and belong to none of these tensors."""
        found = {}
        for key, before in self._before.items():
            now = _bytes_of(self._storages[key])
            changed = np.zeros(max(before.size, now.size), bool)  # it may have grown
            both = min(before.size, now.size)
            np.not_equal(before[:both], now[:both], out=changed[:both])
            for tensor in writable:
                if storage_of(tensor) == key:
                    bytes_in(tensor, changed)[...] = False
            found[key] = changed
        return found


def bytes_in(tensor: torch.Tensor, marks: np.ndarray) -> np.ndarray:
    """`marks` has an entry for each byte of a tensor's storage. Gives a view of those of its elements."""
    if not tensor.numel():
        return marks[:0]
    size = tensor.element_size()
    strides = (*(stride * size for stride in tensor.stride()), 1)
    return np.ndarray((*tensor.shape, size), bool, marks, int(tensor.storage_offset()) * size, strides)


def _bytes_of(storage: torch.UntypedStorage) -> np.ndarray:
    """A copy, since a storage that NumPy has seen can no longer grow."""
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.to("cpu", copy=True).numpy()
