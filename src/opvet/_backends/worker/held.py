"""A loaded model that the worker keeps for later calls, and the results that it has handed out."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

_MOST_BYTES = 1 << 26  # of the older results that are still watched
_IDENTITY = ("model", "mxr", "file", "source")  # the keys of a case that say which model it runs

Results = Callable[[], Sequence[np.ndarray]]


class Held:
    """Calls one loaded model again and again."""

    def __init__(self, case: Mapping[str, Any], loaded: Any) -> None:
        self.loaded = loaded
        self._identity = [case.get(key) for key in _IDENTITY]
        self._handed: list[tuple[Results, int]] = []  # how to read each call's results now, and their size
        self._before: list[list[bytes]] = []

    def takes(self, adapter: Any, case: Mapping[str, Any]) -> bool:
        """Give the model the inputs of this case. False if the case has to be loaded anew."""
        if not hasattr(adapter, "feed") or self._identity != [case.get(key) for key in _IDENTITY]:
            return False
        with contextlib.suppress(NotImplementedError):
            self.loaded = adapter.feed(self.loaded, case)
            self._before = self._contents()
            return True
        return False

    def overwrote(self) -> bool:
        """Whether the call that has just run changed the results of an earlier one."""
        return any(now and now != was for now, was in zip(self._contents(), self._before))

    def hand_out(self, adapter: Any, results: Sequence[np.ndarray]) -> None:
        """Watch these results from now on. They are the runtime's own memory, if the adapter made no copy."""
        loaded = self.loaded
        read = (lambda: adapter.reread(loaded)) if hasattr(adapter, "reread") else (lambda: results)
        while sum(size for _, size in self._handed) > _MOST_BYTES:
            del self._handed[0]
        self._handed.append((read, sum(result.nbytes for result in results)))

    def _contents(self) -> list[list[bytes]]:
        return [[result.tobytes() for result in read()] for read, _ in self._handed]
