"""Keeps the results of a sweep's faulty cases out of memory, since they may wait until the sweep ends."""

from __future__ import annotations

import mmap
import threading
import weakref
from dataclasses import replace
from functools import partial

import numpy as np

from ..._judge import Outcome
from ..._program import mapped

_LEAST_BYTES = 1 << 14  # of an array that is worth moving
_FILE_BYTES = 1 << 26  # arrays share files, since each mapping holds a file descriptor


class Spool:
    """Moves arrays to temporary files. Each file goes with the last array in it. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._last: _File | None = None

    def moved(self, outcome: Outcome) -> Outcome:
        """An equal outcome whose larger arrays are on disk, if that has room."""
        move = partial(self._moved, {})
        off, expected = outcome.mismatch, outcome.expected
        try:
            if off:
                off = replace(off, expected=move(off.expected), actual=move(off.actual))
                off = replace(off, allowance=move(off.allowance), bad=move(off.bad))
            if expected:
                values = {name: replace(each, data=move(each.data)) for name, each in expected.values.items()}
                expected = replace(expected, values=values)
            actual = {name: move(array) for name, array in outcome.actual.items()}
        except OSError:
            return outcome
        return outcome.changed(mismatch=off, expected=expected, actual=actual)

    def page_out(self) -> None:
        """Give up the pages that were read, as for a report."""
        with self._lock:
            mapped.page_out(self._mappings)

    def _moved(self, done: dict[int, tuple[np.ndarray, np.ndarray]], array: np.ndarray) -> np.ndarray:
        if array.nbytes < _LEAST_BYTES or array.dtype.hasobject:
            return array
        if id(array) not in done:
            with self._lock:
                if self._last is None or not self._last.has_room(array):
                    self._last = _File(max(_FILE_BYTES, array.nbytes))
                    self._mappings.add(self._last.mapping)
                done[id(array)] = array, self._last.appended(array)
        return done[id(array)][1]


class _File:
    def __init__(self, size: int) -> None:
        self._file = mapped.scratch_file("results")
        weakref.finalize(self, self._file.close)
        self._file.truncate(size)
        self.mapping = mmap.mmap(self._file.fileno(), size)

    def has_room(self, array: np.ndarray) -> bool:
        return self._file.tell() + mapped.ALIGNMENT + array.nbytes <= len(self.mapping)

    def appended(self, array: np.ndarray) -> np.ndarray:
        return np.ndarray(array.shape, array.dtype, self.mapping, mapped.append(self._file, array))
