"""The user's model as a server holds it: loaded once on the backend, and called again and again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..._backends import BackendSpec, Worker
from ..._backends.check import Checker
from ..._dialects import Model, dialect
from ..._judge import Outcome, Verdict
from ..._program import Program
from ..._program.sequence import same_graph
from .delegation import deployed

_REPLAYED = 3  # earlier calls


class ServedModel:
    """Makes calls on one loaded model. On a backend that cannot reuse one, each call loads it anew."""

    def __init__(self, checker: Checker, first: Model, outcome: Outcome) -> None:
        """`outcome` is that of the `first` call, in a load of its own."""
        self.calls: list[Model] = []  # those that ran, in order
        self._checker, self._first, self._outcome = checker, first, outcome

    def call(self, call: Model) -> Outcome:
        """Run and judge a call, the first one first. Raises InvalidProgram if the model refuses it."""
        checker, known = self._checker, self._outcome if call is self._first else None
        if call.original is None and checker.backend.reuses and _has_other_numbers(call, self._first):
            # A recording holds numbers as literals. Only a case of several calls makes arguments of them.
            outcome = checker.check(sequence(self.calls[-_REPLAYED:], call))
        else:
            outcome = checker.check(call.program, original=self._request(call), known=known)
        self.calls += [call] * bool(outcome.actual)
        return outcome

    def before(self, last: Model) -> list[Model]:
        """The calls that came before the one that was made last."""
        return self.calls[:-1] if self.calls[-1:] == [last] else self.calls

    def fewest_calls(self, last: Model, outcome: Outcome) -> tuple[list[Model], Outcome] | None:
        """The calls that a PyTorch file needs before `last` to fail, and how it then fails.

        None if the file is to blame: the same calls do not give on the stock CPU kernels what was recorded.
        """
        with Checker(Worker(BackendSpec("torch")), self._checker.deadline) as control:
            kept = self.before(last)
            if self._replayed(control, kept, last).verdict is not Verdict.OK:
                return None
            for place in reversed(range(len(kept))):
                fewer = kept[:place] + kept[place + 1 :]
                if (
                    not fewer
                    or (other := self._replayed(self._checker, fewer, last)).verdict is not outcome.verdict
                ):
                    continue
                if self._replayed(control, fewer, last).verdict is Verdict.OK:
                    kept, outcome = fewer, other
        return kept, outcome

    def _replayed(self, checker: Checker, earlier: Sequence[Model], last: Model) -> Outcome:
        anew = ServedModel(checker, self._first, self._outcome)
        for call in earlier:
            anew.calls += [call] * checker.ask(call.program, anew._request(call)).ran
        return anew.call(last)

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


def sequence(earlier: Sequence[Model], last: Model) -> Program:
    """A case of these calls on one loaded model. Those that took another path through it are left out."""
    alike = tuple(call.program for call in earlier if same_graph(call.program, last.program))
    return replace(last.program, earlier=alike, same_model=True)


def _has_other_numbers(call: Model, first: Model) -> bool:
    pairs = zip(call.program.nodes, first.program.nodes, strict=False)
    return any(own.args != other.args for own, other in pairs) and same_graph(call.program, first.program)
