"""`watch` for Python programs. It imports the library only once the block is entered."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ._api import _settings
from ._errors import UsageError
from ._report.record import Report

if TYPE_CHECKING:
    from ._run.session import Settings

_Path = str | os.PathLike[str]


def watch(
    *,
    backend: str = "torch",
    every: int | None = None,
    preload: _Path | Iterable[_Path] = (),
    options: Mapping[str, object] | None = None,
    strict: bool = False,
    out: _Path | None = None,
    time: float | None = None,
    seed: int = 0,
    known: _Path | None = None,
) -> Watch:
    """Check the PyTorch calls of a block, forward and backward, on their real inputs.

        with opvet.watch() as watched:
            train()
        assert watched.report.ok

    The keywords are the command's options. Entering the block raises UsageError for bad ones, and leaving
    it waits until faults are shrunk. Preloads that this process has not imported yet are imported for good.
    """
    return Watch(
        lambda: _settings(backend, None, preload, options, strict, out, time, seed, known=known), every
    )


class Watch:
    """What `watch` returns."""

    def __init__(self, settings: Callable[[], Settings], every: int | None) -> None:
        self._settings, self._every = settings, every
        self._reports: list[Report] = []
        self._block = contextlib.ExitStack()

    @property
    def report(self) -> Report:
        """What was checked and found, once the block has ended."""
        if not self._reports:
            raise UsageError("There is no report until the block has ended. Read it after the `with`.")
        return self._reports[-1]

    def __enter__(self) -> Watch:
        from ._run.watch.block import watching

        self._reports.clear()
        self._block.enter_context(watching(self._settings(), self._every, self._reports))
        return self

    def __exit__(self, *ending: Any) -> None:
        self._block.__exit__(*ending)
