"""The user's model as a server holds it: loaded once on the backend, and called again and again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..._backends import BackendSpec, Worker
from ..._backends.check import Checker
from ..._dialects import Model, dialect
from ..._judge import Outcome, Verdict
from ..._program import Program
from ..._program.sequence import same_graph
from .delegation import deployed


class ServedModel:
    """Makes calls on one loaded model. On a backend that cannot reuse one, each call loads it anew."""

    def __init__(self, checker: Checker, first: Model, outcome: Outcome) -> None:
        """`outcome` is that of the `first` call, in a load of its own."""
        self.calls: list[Model] = []  # those that ran, in order
        self._checker, self._first, self._outcome = checker, first, outcome

    def call(self, call: Model) -> Outcome:
        """Run and judge a call, the first one first. Raises InvalidProgram if the model refuses it."""
        known = self._outcome if call is self._first else None
        outcome = self._checker.check(call.program, original=self._request(call), known=known)
        self.calls += [call] * bool(outcome.actual)
        return outcome

    def sequence(self, last: Model) -> Program:
        """The call that was made last, as a case that holds the calls before it."""
        before = self.calls[:-1] if self.calls and self.calls[-1] is last else self.calls
        earlier = tuple(call.program for call in before if same_graph(call.program, last.program))
        return replace(last.program, earlier=earlier, same_model=True)

    def repeats_on_stock_kernels(self, last: Model) -> bool:
        """Whether the same calls of a PyTorch file give on the CPU what was recorded of the last."""
        with Checker(Worker(BackendSpec("torch")), self._checker.deadline) as checker:
            control = ServedModel(checker, self._first, self._outcome)
            for call in self.calls[:-1] if self.calls[-1:] == [last] else self.calls:
                control.calls += [call] * checker.ask(call.program, control._request(call)).ran
            return control.call(last).verdict is Verdict.OK

    def _request(self, call: Model) -> Mapping[str, Any]:
        checker, program = self._checker, call.program
        request = (
            call.original or deployed(checker, program) or dialect(program.dialect).encode(program, None)
        )
        if not checker.backend.reuses:
            return request
        request = {**request, "keep": True, "reuse": bool(self.calls)}
        if self.calls and "state" in request:  # the worker has the weights that have not changed
            sent = (self._first.original or {})["state"]
            request["state"] = {name: x for name, x in request["state"].items() if x is not sent.get(name)}
        return request
