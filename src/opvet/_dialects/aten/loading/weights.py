"""Moves a large model's weights from memory to disk, from where every process maps them."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ...._backends.worker.user_model import is_alone_in_storage
from ...._program import mapped
from ...._tuning import trim_heap
from ..arrays import from_numpy, is_representable, to_numpy

LARGE_BYTES = 1 << 28  # of all the weights
_FILE_BYTES = 1 << 30  # a system may refuse one mapping that is larger than its memory


def move_to_disk(weights: Iterable[torch.Tensor]) -> None:
    """Give each tensor mapped memory with the same values, if they are large together. Raises UsageError."""
    movable = list(filter(_can_move, weights))
    waiting = [tensor for tensor in movable if tensor.nbytes >= mapped.LEAST_BYTES]
    if sum(tensor.nbytes for tensor in waiting) < LARGE_BYTES:
        return
    for tensor in (each for each in movable if each.nbytes < mapped.LEAST_BYTES):
        tensor.data = tensor.data.clone()  # or it would keep all of a file that it was mapped from in memory
    while waiting:
        group, size = [], 0
        while waiting and size < _FILE_BYTES:
            group.append(waiting.pop())
            size += group[-1].nbytes
        for tensor, values in zip(group, mapped.copied_to_disk(map(to_numpy, group)), strict=True):
            tensor.data = from_numpy(values)
        trim_heap()


def _can_move(tensor: torch.Tensor) -> bool:
    """A model may write to a buffer or a frozen parameter through a view, which would be left behind."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_representable(tensor)
    if not plain or tensor.is_inference():
        return False
    if tensor.storage_offset() or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.requires_grad or is_alone_in_storage(tensor)
