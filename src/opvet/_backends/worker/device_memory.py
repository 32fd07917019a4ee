"""How much memory a giant case may take, and poison for it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator

import torch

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
    return _free_on_host() * 2 // 3  # the system, and opvet itself, need the rest


def _number_in(path: str, pattern: str) -> int | None:
    try:
        with open(path) as lines:
            found = re.search(pattern, lines.read())
    except OSError:
        return None
    return int(found[1]) if found else None


def _free_on_host() -> int:
    available = _number_in("/proc/meminfo", r"MemAvailable: *(\d+)")
    if available is None:
        try:
            return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
        except (AttributeError, ValueError):
            raise NotImplementedError("this system does not say how much memory is free") from None
    free = available * 1024
    # A container is killed at its own limit, however much the machine has.
    for limit, usage in (
        ("memory.max", "memory.stat"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat"),
    ):
        if most := _number_in(f"/sys/fs/cgroup/{limit}", r"^(\d+)"):
            free = min(free, most - (_number_in(f"/sys/fs/cgroup/{usage}", r"\b(?:anon|rss) (\d+)") or 0))
    return free


@contextlib.contextmanager
def within(device: torch.device, free: int) -> Iterator[None]:
    """Have an allocation past `free` bytes fail. Linux would grant it, and later kill some process."""
    used = _number_in("/proc/self/status", r"VmData:\s*(\d+)") if device.type == "cpu" else None
    if used is None:
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limits = [limit for limit in (soft, used * 1024 + free) if limit != resource.RLIM_INFINITY]
    resource.setrlimit(resource.RLIMIT_DATA, (min(limits), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def poison(device: torch.device, size: int, byte: int) -> None:
    """Fill one large block with `byte` and free it, so that the device's allocator cuts results from it."""
    if device.type != "cpu":
        block = torch.empty(size, dtype=torch.uint8, device=device)
        for piece in block.split(1 << 30):
            piece.fill_(byte)
