"""The child process that fills the cache. Its arguments: collector, folder, number of parts, wanted parts."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path

import filelock

from . import cache

_LONGEST_WAIT = 120  # seconds


def _leave_with_parent() -> None:
    os.read(0, 1)  # the parent never writes, so this returns when it is gone
    os._exit(1)


def _left_to_us(folder: Path, parts: Iterable[int]) -> Iterator[int]:
    """The parts that are still missing once we hold the lock. Another run may have collected the rest."""

    def version(part: int) -> int | None:
        path = cache.part_file(folder, part)
        return path.stat().st_ino if path.exists() else None

    before = {part: version(part) for part in parts}  # one that is there already is damaged
    turn = filelock.FileLock(folder / "collecting.lock")
    with contextlib.suppress(OSError, NotImplementedError):  # it took too long, or there are no locks here
        turn.acquire(_LONGEST_WAIT)
    yield from (part for part in before if version(part) == before[part])


def main() -> None:
    collector, folder, count, *parts = sys.argv[1:]
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    warnings.simplefilter("ignore")
    try:
        for part in _left_to_us(Path(folder), map(int, parts)):
            cache.write_part(Path(folder), part, import_module(collector).collect(part, int(count)))
    except Exception:
        traceback.print_exc()
        os._exit(cache.CANNOT_COLLECT)
    os._exit(0)
