"""A checker whose worker opens a kernel's file before the first case, and again after each restart."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from ... import _custom
from ..._backends import Died, Hung, Reply, Worker
from ..._backends.check import Checker, Lost
from ..._backends.worker.cases import KernelFacts
from ..._errors import UsageError
from ..._program import Program

OPENING_SECONDS = 600.0  # a file may compile an extension
_FIRST_CALL_SECONDS = 120.0  # and so may a kernel, when it is first called


class KernelChecker(Checker):
    def __init__(self, worker: Worker, deadline: float) -> None:
        super().__init__(worker, deadline)
        self.first_call = 0.0  # seconds that the kernel took when it was new to a process
        self._opened: set[str] = set()
        self._called: set[str] = set()

    def facts(self, file: str, source: str, seconds: float = OPENING_SECONDS) -> KernelFacts:
        """Open a kernel unless it is open, and ask about it. Raises UsageError or OutOfTime."""
        left, call = self._time_left(), {"file": file, "source": source, "matrix": {}}
        try:
            reply = self.worker.ask({"do": "run", "case": {"inputs": [], "kernel": call}}, min(seconds, left))
        except (Died, Hung) as error:
            self._forget()
            self._time_left()
            raise UsageError(f"Importing it failed: {error}.") from None
        if not reply.ran:
            raise UsageError(f"It cannot be opened: {' '.join(reply.reason.split())[:300].rstrip('.')}.")
        self._opened.add(file)
        facts: KernelFacts = json.loads(reply.results[0][0])
        return facts

    @contextlib.contextmanager
    def impatient(self, expects_hang: bool) -> Iterator[None]:
        """Each try after a hang is a first call, which must have time to compile."""
        with super().impatient(expects_hang):
            if expects_hang:
                self.patience = max(self.patience or 0, 3 * self.first_call)
            yield

    def _run(self, program: Program, *args: Any, **kwargs: Any) -> Reply:
        kernel, patience = _custom.KERNELS[program.nodes[0].op], self.patience
        if kernel.file not in self._opened:
            try:
                self.facts(kernel.file, kernel.source)
            except UsageError as error:
                raise Lost(f"{kernel.file} did not open again. {error}") from error
        is_first = kernel.file not in self._called
        self._called.add(kernel.file)
        try:
            self.patience = _FIRST_CALL_SECONDS if is_first and not self.first_call else patience
            reply = super()._run(program, *args, **kwargs)
        finally:
            self.patience = patience
        self.first_call = max(self.first_call, reply.seconds) if is_first else self.first_call
        return reply

    def _forget(self) -> None:
        super()._forget()
        self._opened.clear()
        self._called.clear()
