"""The cheapest remedy that a backend gets right, wherever a finding's trigger holds."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from .._backends.check import Checker
from .._dialects import dialect
from .._dialects.precision import is_half
from .._errors import InvalidProgram, NoReference
from .._judge import Outcome, Verdict
from .._program import Program

_PAIR_RANK = 20  # what a second step adds beyond its own rank: one step is easier to trust
_TIMINGS = 3


@dataclass(frozen=True)
class Remedy:
    """A rewrite that keeps a Program's meaning, and is tied to no particular fault."""

    name: str  # an imperative phrase: "pad explicitly"
    rank: int  # of expected cost: 1 is a copy, 10 doubles the work, 100 leaves the device
    # Rewrites the nodes at these indices, and keeps the outputs in order. None declines.
    rewrite: Callable[[Program, Sequence[int]], Program | None]


@dataclass(frozen=True)
class Cure:
    """A remedy that passed, with the evidence."""

    remedy: Remedy
    cases: int  # that it passed
    seconds: float  # that the backend took for the last required case, remedied
    plain_seconds: float | None  # for the same case as it was; None if that does not run


@dataclass(frozen=True)
class Search:
    cure: Cure | None
    rejected: dict[str, str] = field(default_factory=dict)  # why, by remedy; those that declined are left out


@lru_cache(maxsize=2)
def _first_step(remedy: Remedy, program: Program, faulty: tuple[int, ...]) -> Program | None:
    """Kept, since every other remedy is tried on top of it in turn."""
    return remedy.rewrite(program, faulty)


def then(first: Remedy, second: Remedy) -> Remedy:
    """`first`, and then `second` on the nodes that came of it. Either may decline."""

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
    wherever: Sequence[Program] = (),
) -> Search:
    """Try remedies, and pairs of them, from the cheapest up. Every node of a case counts as faulty.

    `required` are the finding's smallest case and then the user's own calls: each must be `ok`.
    So must each of `fresh`, unless it cannot be judged on this backend with or without a remedy.
    `wherever` are fresh cases that a remedy may also decline. Raises OutOfTime.
    """
    singles = sorted(remedies, key=lambda remedy: remedy.rank)
    order = itertools.count()
    # A pair comes with the case that stopped its first remedy, and with what that made of it.
    queue: list[tuple[int, int, Remedy, tuple[Program, object] | None]] = [
        (remedy.rank, next(order), remedy, None) for remedy in singles
    ]
    trial = _Trial(checker, required, fresh, wherever)
    rejected: dict[str, str] = {}
    while queue:
        _, _, remedy, stopped = heapq.heappop(queue)
        if stopped and _shape_of(_rewritten(remedy, stopped[0])) == stopped[1]:
            continue
        if _rewritten(remedy, required[0]) is None:
            continue
        failure = trial.first_failure(remedy)
        if failure is None:
            return Search(trial.measured(remedy), rejected)
        if stopped is None:
            case, rejected[remedy.name] = failure
            alone = _shape_of(_rewritten(remedy, case))
            saved = (
                _PAIR_RANK if alone is None else 0
            )  # standing in where the first declines is no second step
            for pair in (combine(remedy, other) for other in singles if other is not remedy):
                heapq.heappush(queue, (pair.rank - saved, next(order), pair, (case, alone)))
    return Search(None, rejected)


def check_remedied(checker: Checker, remedy: Remedy, case: Program) -> Outcome | None:
    """Run the rewritten case, and judge it by the reference of the original. None if declined."""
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


def _shape_of(program: Program | None) -> object:
    """Enough of a Program to tell whether a second remedy did anything."""
    return program and ([(node.op, node.variant, repr(node.args)) for node in program.nodes], program.opsets)


class _Trial:
    """The cases that a remedy has to pass."""

    def __init__(
        self,
        checker: Checker,
        required: Sequence[Program],
        fresh: Sequence[Program],
        wherever: Sequence[Program],
    ) -> None:
        self._checker = checker
        self._required = list(required)
        self._wherever = wherever
        self._cases = [*wherever[:1], *required, *fresh, *wherever[1:]]
        self._passed = 0  # cases, by the latest remedy

    def first_failure(self, remedy: Remedy) -> tuple[Program, str] | None:
        self._passed = 0
        for case in list(self._cases):
            outcome = check_remedied(self._checker, remedy, case)
            if outcome is None and case in self._wherever:
                continue
            if outcome and (outcome.verdict is Verdict.OK or self._only_rounds_more(remedy, case, outcome)):
                self._passed += 1
                continue
            self._cases.remove(case)
            if case in self._required or not self._tells_nothing(case, outcome):
                self._cases.insert(0, case)  # what stopped one remedy is the likeliest to stop the next
                return case, f"{outcome.verdict}: {outcome.reason}" if outcome else "does not fit every case"
        return None

    def measured(self, remedy: Remedy) -> Cure:
        case = self._required[-1]
        remedied = [check_remedied(self._checker, remedy, case) for _ in range(_TIMINGS)]
        plain = [self._checker.check(case)]
        if plain[0].verdict is not Verdict.CRASH:
            plain += [self._checker.check(case) for _ in range(_TIMINGS - 1)]
        seconds = min(outcome.seconds for outcome in remedied if outcome)
        return Cure(remedy, self._passed, seconds, min(outcome.seconds for outcome in plain) or None)

    def _only_rounds_more(self, remedy: Remedy, case: Program, outcome: Outcome) -> bool:
        """In a half type, each node that a rewrite adds is a rounding that the original does not have."""
        if outcome.verdict is not Verdict.IMPRECISE or not outcome.expected:
            return False
        rewritten, check = _rewritten(remedy, case), self._checker.check
        if rewritten is None or not is_half(outcome.expected.narrowest):
            return False
        return (
            check(rewritten, partly=True).verdict is Verdict.OK
            and check(case).verdict is not Verdict.IMPRECISE
        )

    def _tells_nothing(self, case: Program, outcome: Outcome | None) -> bool:
        if outcome is not None and outcome.verdict is Verdict.UNDECIDED:
            return True
        if outcome is not None and outcome.verdict.faulty:
            return False
        return not self._checker.check(case).verdict.judged
