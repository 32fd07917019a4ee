"""Puts the inputs of an ATen case on a device, and finds what a run has damaged.

The device only copies and makes views. All comparing is done here, on the host.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from . import memory, shared_weights, user_model, wire
from .cases import AtenInput
from .messages import OtherWeights

_BAND = 64  # elements of poison after a tensor that is strided or written to
_PART = 1 << 14  # elements
_BITS = {1: np.uint8, 2: np.int16}


def to_torch(values: np.ndarray) -> torch.Tensor:
    """A tensor that shares the memory of an array from `wire`."""
    if values.dtype.names is None:
        return torch.from_numpy(values)
    return torch.from_numpy(values.view(_BITS[values.itemsize])).view(getattr(torch, values.dtype.names[0]))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A tensor's values on the host, in a dtype that `wire` can send."""
    dtype = wire.carrier(str(tensor.dtype)[len("torch.") :])
    if dtype.names is None:
        return tensor.numpy(force=True)
    bits = tensor.detach().cpu().view(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    return bits.numpy(force=True).view(dtype)


def restore(tensors: Mapping[str, torch.Tensor], state: dict[str, Any]) -> None:
    """Give a user's model the weights that opvet recorded. Each is an array or a checksum."""
    with torch.no_grad():
        for name, tensor in tensors.items():
            given = state.pop(name)
            if isinstance(given, int):
                if wire.checksum(to_numpy(tensor)) != given:
                    raise OtherWeights("the file gives other weights each time")
            elif not (shared_weights.is_mapped(given) and _is_like(tensor, to_torch(given))):
                tensor.copy_(to_torch(given))
            elif user_model.is_alone_in_storage(tensor):
                tensor.data = to_torch(given)  # which frees the model's own copy
            elif not torch.equal(tensor, to_torch(given)):  # its memory may be a checkpoint's mapping
                tensor.copy_(to_torch(given))
    memory.trim()


def _is_like(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    forms = [(each.device, each.dtype, each.shape, each.stride()) for each in (tensor, other)]
    return forms[0] == forms[1]


def overlaps(
    inputs: Mapping[str, torch.Tensor], results: Sequence[torch.Tensor]
) -> list[tuple[int | str, list[int]]]:
    """See `Adapter.overlaps`. Empty on a device whose tensors have no addresses."""
    named: list[tuple[Any, torch.Tensor]] = [*inputs.items(), *enumerate(results)]
    try:
        blocks = {key: tensor.untyped_storage().data_ptr() for key, tensor in named}
    except RuntimeError:
        return []
    sharers: dict[int, list[int]] = {}
    for place in range(len(results)):
        sharers.setdefault(blocks[place], []).append(place)
    return [
        (key, [at for at in sharers.get(blocks[key], ()) if at != key and _overlap(tensor, results[at])])
        for key, tensor in named
        if blocks[key]
    ]


def _overlap(*tensors: torch.Tensor) -> bool:
    """NumPy answers from the addresses alone, so they may be a device's."""
    forms = [
        {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * tensor.element_size() for stride in tensor.stride()),
            "typestr": f"|V{tensor.element_size()}",
        }
        for tensor in tensors
        if tensor.numel()
    ]
    arrays = [np.asarray(SimpleNamespace(__array_interface__=form)) for form in forms]
    return len(arrays) == 2 and np.shares_memory(arrays[0], arrays[1])


def _same_bytes(left: np.ndarray, right: np.ndarray) -> bool:
    """Compares in parts, so that a model's weights are not copied twice more."""
    if left.size <= _PART or left.size != right.size:
        return left.tobytes() == right.tobytes()
    left, right = left.reshape(-1), right.reshape(-1)
    return all(
        _same_bytes(left[at : at + _PART], right[at : at + _PART]) for at in range(0, left.size, _PART)
    )


def place(entries: Sequence[AtenInput], device: torch.device, poison: int) -> list[Placed]:
    """A case's inputs on the device."""
    inputs = [Placed(entry, device, poison) for entry in entries]
    for number in {entry.get("block", 0) for entry in entries} - {0}:
        group = [placed for placed, entry in zip(inputs, entries) if entry.get("block") == number]
        block = torch.zeros_like(max((placed._block for placed in group), key=len))
        for placed in group:
            placed.move_into(block)
    return inputs


class Placed:
    """One input on the device, inside a block whose every other byte is poison."""

    def __init__(self, entry: AtenInput, device: torch.device, poison: int) -> None:
        self.name = entry["name"]
        self._written = entry.get("written", False)
        values = entry["values"]
        self._shape, self._offset = values.shape, entry.get("offset", 0)
        self._strides = entry.get("strides")
        if self._strides is None and (not self._written or not values.size):
            self._image = values
            own = shared_weights.lazy_copy(values)
            self._block = to_torch(values).to(device, copy=True) if own is None else to_torch(own).to(device)
            self.tensor = self._block
        else:
            if self._strides is None:
                self._strides = [math.prod(values.shape[axis + 1 :]) for axis in range(values.ndim)]
            span = 1 + sum(max(extent - 1, 0) * stride for extent, stride in zip(values.shape, self._strides))
            filler = poison & 1 if values.dtype == np.bool_ else poison
            size = (self._offset + span + _BAND) * values.itemsize
            self._image = np.full(size, filler, np.uint8).view(values.dtype)
            self._window(self._image)[...] = values
            self._block = to_torch(self._image).to(device, copy=True)
            self.tensor = self._block.as_strided(values.shape, self._strides, self._offset).detach()
        if device.type != "cpu" and not _same_bytes(self._read(), self._image):
            raise NotImplementedError(f"a {self.tensor.dtype} input does not arrive on the device intact")
        if entry.get("requires_grad"):
            self.tensor.requires_grad_()

    def move_into(self, block: torch.Tensor) -> None:
        """Lie in memory that other inputs share. Whether that was damaged is then not known."""
        own = self.tensor
        self.tensor = block.as_strided(own.shape, own.stride(), own.storage_offset()).copy_(own.detach())
        if own.requires_grad:
            self.tensor = self.tensor.detach().requires_grad_()

    def damage(self) -> list[str] | None:
        """What the run changed that it must not, in the form of `Adapter.damage`."""
        if self._written and self._strides is None:
            return None
        now = self._read()
        if _same_bytes(now, self._image):
            return None
        if self._strides is not None:
            outside = now.copy()
            self._window(outside)[...] = self._window(self._image)
            if not _same_bytes(outside, self._image):
                return ["stray write", self.name]
        return None if self._written else ["input changed", self.name]

    def _read(self) -> np.ndarray:
        return to_numpy(self._block)

    def _window(self, block: np.ndarray) -> np.ndarray:
        strides = [stride * block.itemsize for stride in self._strides or ()]
        return np.ndarray(
            self._shape, block.dtype, block.view(np.uint8), self._offset * block.itemsize, strides
        )
