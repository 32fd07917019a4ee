"""How much of the host's memory is free, and a limit on what one case takes of it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator


def _number_in(path: str, pattern: str) -> int | None:
    try:
        with open(path) as lines:
            found = re.search(pattern, lines.read())
    except OSError:
        return None
    return int(found[1]) if found else None


def free_bytes() -> int:
    """Raises NotImplementedError if the system does not tell."""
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
def within(room: int | None) -> Iterator[None]:
    """Have an allocation past `room` more bytes fail. Linux would grant it, and later kill some process."""
    used = _number_in("/proc/self/status", r"VmData:\s*(\d+)") if room else None
    if not (room and used):
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limits = [limit for limit in (soft, used * 1024 + room) if limit != resource.RLIM_INFINITY]
    resource.setrlimit(resource.RLIMIT_DATA, (min(limits), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
