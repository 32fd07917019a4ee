"""How much memory a giant case may take, and poison for it."""

from __future__ import annotations

import torch

from . import host_memory
from .torch_devices import empty_cache


def free_bytes(device: torch.device) -> int:
    """How much memory a case may take. Raises NotImplementedError if the device does not tell."""
    module = getattr(torch, device.type, None)
    empty_cache(device)
    if hasattr(module, "recommended_max_memory"):  # MPS
        return int(torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())
    if hasattr(module, "mem_get_info"):
        return int(module.mem_get_info(device)[0])  # type: ignore[union-attr]
    if device.type != "cpu":
        raise NotImplementedError(f"{device} does not say how much memory is free")
    return host_memory.free_bytes() * 2 // 3  # the system, and opvet itself, need the rest


def poison(device: torch.device, size: int, byte: int) -> None:
    """Fill one large block with `byte` and free it, so that the device's allocator cuts results from it."""
    if device.type != "cpu":
        block = torch.empty(size, dtype=torch.uint8, device=device)
        for piece in block.split(1 << 30):
            piece.fill_(byte)
