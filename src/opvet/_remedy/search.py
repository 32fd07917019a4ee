"""The search for the cheapest remedy with which a backend gets a set of cases right."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from .._backends.check import Checker
from .._dialects import dialect
from .._errors import InvalidProgram, NoReference
from .._judge import Outcome, Verdict
from .._program import Program
from .blame import NodeChecker

_PAIR_RANK = 20  # added to the rank of a pair, because a single remedy is easier to trust
_BLIND_RANK = 40  # and added again if the first remedy removed no failing operator
_BLAME_RANK = 4  # what it costs to learn which new nodes fail
_LONGEST_CHAIN = 4
_NODES_A_TRY = 8  # a rewrite of so many nodes counts as one more try, and so do half as many checked alone
_TIMINGS = 3
_SERIOUS = (Verdict.WRONG, Verdict.CRASH)
_FAILING = (*_SERIOUS, Verdict.IMPRECISE, Verdict.UNSUPPORTED)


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


@lru_cache(maxsize=2 * _LONGEST_CHAIN)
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


def _only(remedy: Remedy, ops: Collection[str]) -> Remedy:
    """The remedy, for the nodes of these operators."""

    def rewrite(program: Program, faulty: Sequence[int]) -> Program | None:
        chosen = [index for index in faulty if program.nodes[index].op in ops]
        return remedy.rewrite(program, chosen) if chosen else None

    return replace(remedy, rewrite=rewrite)


@dataclass(frozen=True)
class _Chain:
    """Remedies that are applied one after another, with what is known from trying the earlier ones."""

    remedy: Remedy
    steps: int = 1
    blind: bool = False  # whether a step was added though the one before it removed no failing operator
    failing: frozenset[str] | None = None  # the operators that failed before the last step
    stopped: Program | None = None  # the case that it failed. Then it is to be extended, and not tried
    before: tuple[Program, object] | None = None  # a case that the earlier steps failed, and their rewrite


def search(
    checker: Checker,
    remedies: Iterable[Remedy],
    required: Sequence[Program],
    fresh: Sequence[Program] = (),
    combine: Callable[[Remedy, Remedy], Remedy] = then,
    optional: Sequence[Program] = (),
    nodes: NodeChecker | None = None,
    tries: float = math.inf,
) -> SearchResult:
    """Try at most `tries` remedies and chains of them, from the cheapest up. Raises OutOfTime.

    With the remedy, each of `required` must be `ok`: the finding's smallest case, then the user's own calls.
    So must each of `fresh`, unless this backend cannot be judged on it with or without a remedy.
    The same holds for `optional`, but the remedy need not fit those. Every node of a case counts as faulty.

    Without `nodes`, a remedy that fails is paired with each other one. With it, further remedies are aimed at
    the new nodes that fail alone. In the end none may, because `verify` will check each.
    """
    singles, order = sorted(remedies, key=lambda remedy: remedy.rank), itertools.count()
    queue = [(remedy.rank, next(order), _Chain(remedy)) for remedy in singles]
    cases = _CaseSet(checker, required, fresh, optional)
    rejected: dict[str, str] = {}
    checked = nodes.checks if nodes else 0
    while queue and tries > (2 * (nodes.checks - checked) / _NODES_A_TRY if nodes else 0):
        rank, _, chain = heapq.heappop(queue)
        remedy = chain.remedy
        if chain.stopped:
            for more, longer in _extensions(nodes, chain, chain.stopped, singles, combine):
                heapq.heappush(queue, (rank + more, next(order), longer))
        elif chain.before and _structure(_rewritten(remedy, chain.before[0])) == chain.before[1]:
            continue  # the last step changed nothing
        elif rewritten := _rewritten(remedy, required[0]):
            tries -= 1 + len(rewritten.nodes) // _NODES_A_TRY
            failure = cases.first_failure(remedy)
            if failure is None and nodes and (ops := nodes.failing(rewritten, _SERIOUS)):
                failure = required[0], f"{', '.join(sorted(ops))} fails alone"
            if failure is None:
                return SearchResult(cases.measured(remedy), rejected)
            if chain.steps == 1:
                rejected[remedy.name] = failure[1]
            if chain.steps < (_LONGEST_CHAIN if nodes else 2):
                heapq.heappush(queue, (rank + _BLAME_RANK, next(order), replace(chain, stopped=failure[0])))
    return SearchResult(None, rejected)


def _extensions(
    nodes: NodeChecker | None,
    chain: _Chain,
    case: Program,
    singles: Sequence[Remedy],
    combine: Callable[[Remedy, Remedy], Remedy],
) -> Iterator[tuple[int, _Chain]]:
    """The chain with each remedy as one more step for this case, and what that adds to its rank."""
    first, failed = chain.remedy, _rewritten(chain.remedy, case)
    ops = nodes.failing(failed, _FAILING) if failed and nodes else frozenset[str]()
    earlier = chain.failing or frozenset(case.ops)
    progress = failed is None or (bool(ops) and not ops >= earlier)  # a step that does not fit costs nothing
    if not progress and (chain.blind or ops > earlier):
        return
    extra = _PAIR_RANK * (max(len(ops), 1) - 2) if progress else _BLIND_RANK if nodes else 0
    longer = _Chain(
        first, chain.steps + 1, chain.blind or not progress, ops, None, (case, _structure(failed))
    )
    for other in (other for other in singles if nodes or other is not first):
        pair = combine(first, _only(other, ops) if ops else other)
        yield pair.rank - first.rank + extra - _BLAME_RANK, replace(longer, remedy=pair)


def cases_passed(checker: Checker, remedy: Remedy, optional: Sequence[Program]) -> int | None:
    """How many of these cases the remedy fits and passes. None if it fails one. Raises OutOfTime."""
    cases = _CaseSet(checker, (), (), optional)
    return None if cases.first_failure(remedy) else cases.passed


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
        self.passed = 0  # how many cases the latest remedy has passed

    def first_failure(self, remedy: Remedy) -> tuple[Program, str] | None:
        self.passed = 0
        for case in list(self._cases):
            outcome = _check_remedied(self._checker, remedy, case)
            if outcome is None and case in self._optional:
                continue
            if outcome and outcome.verdict is Verdict.OK:
                self.passed += 1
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
        return Accepted(remedy, self.passed, seconds, min(outcome.seconds for outcome in plain) or None)

    def _cannot_be_judged(self, case: Program, outcome: Outcome | None) -> bool:
        if outcome is not None and outcome.verdict is Verdict.UNDECIDED:
            return True
        if outcome is not None and outcome.verdict.faulty:
            return False
        return not self._checker.check(case).verdict.judged
