"""The search for the cheapest remedy with which a backend gets a set of cases right."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from .._backends.check import Checker
from .._dialects import dialect
from .._errors import InvalidProgram, NoReference
from .._judge import Outcome, Verdict
from .._program import Program

_PAIR_RANK = 20  # added to the rank of a pair, because a single remedy is easier to trust
_TIMINGS = 3


@dataclass(frozen=True)
class Remedy:
    """A rewrite that keeps a Program's meaning, and is tied to no particular fault."""

    name: str  # an imperative phrase: "pad explicitly"
    rank: int  # the expected cost: 1 is a copy, 10 doubles the work, 100 leaves the device
    # Rewrites the nodes at these indices, and keeps the outputs in order. Returns None if it does not fit.
    rewrite: Callable[[Program, Sequence[int]], Program | None]


@dataclass(frozen=True)
class Accepted:
    """A remedy that passed, with the evidence and its cost."""

    remedy: Remedy
    cases: int  # how many it passed
    seconds: float  # the backend's time for the last required case, with the remedy
    plain_seconds: float | None  # and without it; None if the case does not run then


@dataclass(frozen=True)
class SearchResult:
    """The remedy that a search accepted, if any, and those that it rejected."""

    accepted: Accepted | None
    rejected: dict[str, str] = field(default_factory=dict)  # why, for each remedy that fitted but failed
    out_of_time: bool = False


@lru_cache(maxsize=2)
def _first_step(remedy: Remedy, program: Program, faulty: tuple[int, ...]) -> Program | None:
    """Cached, because every other remedy is tried on top of it in turn."""
    return remedy.rewrite(program, faulty)


def then(first: Remedy, second: Remedy) -> Remedy:
    """A remedy that applies `first`, and then `second` to the new nodes. It fits if either does."""

    def rewrite(program: Program, faulty: Sequence[int]) -> Program | None:
        halfway = _first_step(first, program, tuple(faulty))
        if halfway is None:
            return second.rewrite(program, faulty)
        sound = {node.outputs for index, node in enumerate(program.nodes) if index not in faulty}
        made = [index for index, node in enumerate(halfway.nodes) if node.outputs not in sound]
        return second.rewrite(halfway, made) or halfway

    return Remedy(f"{first.name}, then {second.name}", first.rank + second.rank + _PAIR_RANK, rewrite)


def search(
    checker: Checker,
    remedies: Iterable[Remedy],
    required: Sequence[Program],
    fresh: Sequence[Program] = (),
    combine: Callable[[Remedy, Remedy], Remedy] = then,
    optional: Sequence[Program] = (),
) -> SearchResult:
    """Try remedies, and pairs of them, from the cheapest up. Every node of a case counts as faulty.

    With the remedy, each of `required` must be `ok`: the finding's smallest case, then the user's own calls.
    So must each of `fresh`, unless this backend cannot be judged on it with or without a remedy.
    The same holds for `optional`, but the remedy need not fit those. Raises OutOfTime.
    """
    singles = sorted(remedies, key=lambda remedy: remedy.rank)
    order = itertools.count()
    # A pair comes with the case that its first remedy failed, and that remedy's rewrite of the case.
    queue: list[tuple[int, int, Remedy, tuple[Program, object] | None]] = [
        (remedy.rank, next(order), remedy, None) for remedy in singles
    ]
    cases = _CaseSet(checker, required, fresh, optional)
    rejected: dict[str, str] = {}
    while queue:
        _, _, remedy, stopped = heapq.heappop(queue)
        if stopped and _structure(_rewritten(remedy, stopped[0])) == stopped[1]:
            continue
        if _rewritten(remedy, required[0]) is None:
            continue
        failure = cases.first_failure(remedy)
        if failure is None:
            return SearchResult(cases.measured(remedy), rejected)
        if stopped is None:
            case, rejected[remedy.name] = failure
            alone = _structure(_rewritten(remedy, case))
            saved = _PAIR_RANK if alone is None else 0  # where the first does not fit, only one is applied
            for pair in (combine(remedy, other) for other in singles if other is not remedy):
                heapq.heappush(queue, (pair.rank - saved, next(order), pair, (case, alone)))
    return SearchResult(None, rejected)


def _check_remedied(checker: Checker, remedy: Remedy, case: Program) -> Outcome | None:
    """Run the rewritten case, and judge it by the original's reference. None if the remedy does not fit."""
    rewritten = _rewritten(remedy, case)
    if rewritten is None:
        return None
    # A rewrite is right also if a delegate leaves some of it, or all, to the host.
    return checker.check(case, original=dialect(case.dialect).encode(rewritten, None) | {"fallback": True})


def _rewritten(remedy: Remedy, case: Program) -> Program | None:
    try:
        return remedy.rewrite(case, range(len(case.nodes)))
    except (InvalidProgram, NoReference):
        return None


def _structure(program: Program | None) -> object:
    """Enough of a Program to tell whether a second remedy changed it."""
    return program and ([(node.op, node.variant, repr(node.args)) for node in program.nodes], program.opsets)


class _CaseSet:
    """The cases that a remedy has to pass."""

    def __init__(
        self,
        checker: Checker,
        required: Sequence[Program],
        fresh: Sequence[Program],
        optional: Sequence[Program],
    ) -> None:
        self._checker = checker
        self._required = list(required)
        self._optional = optional
        self._cases = [*optional[:1], *required, *fresh, *optional[1:]]
        self._passed = 0  # how many cases the latest remedy has passed

    def first_failure(self, remedy: Remedy) -> tuple[Program, str] | None:
        self._passed = 0
        for case in list(self._cases):
            outcome = _check_remedied(self._checker, remedy, case)
            if outcome is None and case in self._optional:
                continue
            if outcome and outcome.verdict is Verdict.OK:
                self._passed += 1
                continue
            self._cases.remove(case)
            if case in self._required or not self._cannot_be_judged(case, outcome):
                self._cases.insert(0, case)  # what stopped one remedy is the likeliest to stop the next
                return case, f"{outcome.verdict}: {outcome.reason}" if outcome else "does not fit every case"
        return None

    def measured(self, remedy: Remedy) -> Accepted:
        case = self._required[-1]
        remedied = [_check_remedied(self._checker, remedy, case) for _ in range(_TIMINGS)]
        plain = [self._checker.check(case)]
        if plain[0].verdict is not Verdict.CRASH:
            plain += [self._checker.check(case) for _ in range(_TIMINGS - 1)]
        seconds = min(outcome.seconds for outcome in remedied if outcome)
        return Accepted(remedy, self._passed, seconds, min(outcome.seconds for outcome in plain) or None)

    def _cannot_be_judged(self, case: Program, outcome: Outcome | None) -> bool:
        if outcome is not None and outcome.verdict is Verdict.UNDECIDED:
            return True
        if outcome is not None and outcome.verdict.faulty:
            return False
        return not self._checker.check(case).verdict.judged
