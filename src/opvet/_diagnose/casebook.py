"""The faulty cases of a run, and the findings that they turn out to be."""

from __future__ import annotations

import hashlib
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from .._check import Checker
from .._finding import Finding
from .._judge import Outcome, Verdict
from .._program import Program


class Casebook:
    """Any thread may use it. `on_change` is called, without the lock held, when `findings` changed."""

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self._on_change = on_change
        self._lock = threading.RLock()
        self._findings: dict[str, Finding] = {}
        self._waiting: list[str] = []

    def add(
        self, program: Program, outcome: Outcome, nodes: Sequence[str] = (), history: Sequence[Program] = ()
    ) -> None:
        """File a faulty case. `history` is what the backend's process ran before it."""
        digest = hashlib.sha256(repr((program.ops, outcome.verdict, outcome.symptom)).encode()).hexdigest()
        name = re.sub(r"[^a-z0-9_]", "", program.ops[0].removeprefix("aten.").lower()) + "-" + digest[:6]
        with self._lock:
            if known := self._findings.get(name):
                joined = tuple(dict.fromkeys((*known.nodes, *nodes)))
                self._findings[name] = replace(known, cases=known.cases + 1, nodes=joined)
            else:
                self._findings[name] = Finding(name, program, outcome, nodes=tuple(nodes), first_seen=program)
                self._waiting.append(name)
        self._on_change()

    def covering(self, program: Program) -> Finding | None:
        for finding in self.findings:
            if (
                finding.verdict is not Verdict.IMPRECISE
                and finding.trigger
                and finding.trigger.matches(program)
            ):
                return finding
        return None

    @property
    def pending(self) -> int:
        return len(self._waiting)

    def diagnose_next(self, checker: Checker, seconds: float) -> Finding | None:
        with self._lock:
            return self._findings[self._waiting.pop(0)] if self._waiting else None

    @property
    def findings(self) -> list[Finding]:
        with self._lock:
            return list(self._findings.values())

    def amend(self, id: str, **fields: Any) -> None:
        with self._lock:
            self._findings[id] = replace(self._findings[id], **fields)
        self._on_change()
