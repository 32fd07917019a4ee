"""A casebook that sets aside what known failures cover.

Cases are sorted one by one, before they are shrunk or merged, and a sweep skips none for an entry's sake.
So whatever fails outside every entry's trigger becomes a finding of its own.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..._check import Checker
from ..._diagnose.casebook import Casebook
from ..._diagnose.identity import meets
from ..._errors import InvalidProgram
from ..._finding import Finding
from ..._judge import Outcome, Symptom, Verdict
from ..._program import Program
from ..._report.repro.script import attempts_for
from ..._report.target import Target
from ..._report.text import counted
from ..again import run_again
from . import reach
from .entry import Entry

_MOST_KEPT = 2000  # faulty cases, for writing entries


@dataclass(frozen=True, eq=False)
class _Case:
    program: Program
    outcome: Outcome
    nodes: tuple[str, ...] = ()
    history: Sequence[Program] = ()


@dataclass(eq=False)
class _Account:
    """What a run has shown of one entry."""

    entry: Entry
    stored: Program | None
    recalled: Outcome | None = None  # of the stored case
    passed: int = 0  # cases inside the trigger
    failed: int = 0
    excused: int = 0
    example: _Case | None = None
    nodes: dict[str, None] = field(default_factory=dict)
    amended: dict[str, Any] = field(default_factory=dict)

    @property
    def spent(self) -> bool:
        """Once its own case passes, what still fails inside its trigger is another fault."""
        return self.recalled is not None and self.recalled.verdict is Verdict.OK

    def excuse(self, case: _Case) -> None:
        self.excused += 1
        self.nodes |= dict.fromkeys(case.nodes)
        self.example = min(filter(None, (self.example, case)), key=_telling)

    def status(self) -> tuple[str, str]:
        failed, recalled = max(self.failed, self.excused), self.recalled
        if self.spent:
            others = f"; the {counted(failed, 'other failure')} inside its trigger count as new"
            return "fixed", "its case passes now" + (others if failed else "")
        if recalled and recalled.verdict.faulty and not self.entry.expects(recalled):
            return "failing", f"its case now fails in another way: {recalled.reason}"
        if failed:
            return "failing", f"{counted(failed, 'case')} inside its trigger failed"
        if recalled and recalled.verdict.faulty:
            return "failing", "its case still fails"
        if recalled:
            return "not checked", f"its case is {recalled.verdict}: {recalled.reason}"
        if self.passed >= attempts_for(self.entry.rate) and self.stored is None:
            return "fixed", f"{counted(self.passed, 'case')} inside its trigger passed, and none failed"
        if self.passed:
            return "not checked", f"{counted(self.passed, 'case')} inside its trigger passed, too few to tell"
        return "not checked", "nothing inside its trigger was judged"


class KnownCasebook(Casebook):
    """`target` is asked once the backend has started. Raises UsageError for an entry with a wrong name."""

    def __init__(
        self,
        entries: Sequence[Entry],
        target: Callable[[], Target],
        on_change: Callable[[], None],
        keeps_cases: bool = False,
    ) -> None:
        super().__init__(on_change)
        self.faulty: list[tuple[Program, Outcome]] = []  # those that no entry covers, if `keeps_cases`
        self.unexcused: Counter[str] = Counter()  # the counted cases that meet no entry, by verdict
        self._entries, self._target, self._keeps_cases = entries, target, keeps_cases
        self._accounts: list[_Account] | None = None
        self._elsewhere: dict[str, str] = {}  # why an entry does not hold here, by its name
        self._doubts: list[tuple[_Account, _Case]] = []  # larger cases, a part of which meets an entry
        self._opening = threading.Lock()

    def recall(self, operators: Collection[str], checker: Checker, reported: bool) -> None:
        """Run the stored cases of these operators. If `reported`, they count as cases of the run."""
        for account in self._in_force(checker.backend.dialect):
            entry, stored = account.entry, account.stored
            if stored is None or account.recalled or set(entry.trigger.operators).isdisjoint(operators):
                continue
            with checker.impatient(entry.symptom is Symptom.HUNG):
                outcome, _ = run_again(Finding("", stored, Outcome(Verdict.WRONG), rate=entry.rate), checker)
            account.recalled = outcome
            self._avoid()
            if account.spent and (case := account.example):
                account.example = None
                self.add(case.program, case.outcome, tuple(account.nodes), case.history)
            elif outcome.verdict.faulty and reported:
                self.add(stored, outcome)

    def count(self, program: Program, outcome: Outcome) -> None:
        accounts = self._in_force(program.dialect, spent_too=True)
        verdict = outcome.verdict
        if verdict is Verdict.OK and not reach.is_empty(program):
            inside = [
                each for each in accounts if not each.stored and reach.is_met(each.entry.trigger, program)
            ]
            with self._lock:
                for account in inside:
                    account.passed += 1
        elif verdict.faulty:
            inside = [each for each in accounts if reach.is_covered(each.entry.trigger, program)]
            met = any(reach.may_be_met(each.entry.trigger, program) for each in accounts if not each.spent)
            with self._lock:
                self.unexcused[verdict.value] += not met
                for account in inside:
                    account.failed += 1

    def add(
        self, program: Program, outcome: Outcome, nodes: Sequence[str] = (), history: Sequence[Program] = ()
    ) -> None:
        case = _Case(program, outcome, tuple(nodes), tuple(history))
        expecting = [each for each in self._in_force(program.dialect) if each.entry.expects(outcome)]
        if whole := self._covering(program, outcome):
            with self._lock:
                whole.excuse(case)
        elif partial := next((each for each in expecting if meets(each.entry.trigger, program, True)), None):
            with self._lock:
                self._doubts.append((partial, case))
        else:
            self._add_as_new(case)
            return
        self._on_change()

    @property
    def pending(self) -> int:
        return super().pending + bool(self._doubts)

    @property
    def pending_serious(self) -> int:
        return super().pending_serious + bool(self._doubts)

    @property
    def waiting(self) -> list[Program]:
        with self._lock:
            return [*super().waiting, *(case.program for _, case in self._doubts)]

    def refile(self, program: Program, finding: Finding) -> None:
        """Where no backend is at hand, an earlier diagnosis settles a doubt."""
        with self._lock:
            doubt = next((doubt for doubt in self._doubts if doubt[1].program is program), None)
            if doubt:
                self._doubts.remove(doubt)
        if doubt and (account := self._covering(finding.program, finding.outcome)):
            with self._lock:
                account.excuse(doubt[1])
        elif doubt:
            self._add_as_new(doubt[1])
        if program in super().waiting:
            super().refile(program, finding)

    def diagnose_next(self, checker: Checker, seconds: float) -> Finding | None:
        if not self._doubts:
            return super().diagnose_next(checker, seconds)
        while doubt := self._take_doubt():
            try:
                self._settle(doubt[1], checker)
            except BaseException:
                with self._lock:
                    self._doubts.append(doubt)
                raise
        self._on_change()
        return None

    @property
    def findings(self) -> list[Finding]:
        """The new ones, then one for each entry that has excused a case."""
        new = super().findings
        return [*new, *(finding for _, finding in self._known_findings(new))]

    def amend(self, id: str, **fields: Any) -> None:
        for account, finding in self._known_findings(super().findings):
            if finding.id == id:
                account.amended.update(fields)
                return self._on_change()
        return super().amend(id, **fields)

    def is_known(self, finding: Finding, adopted: bool) -> bool:
        """Of the casebook's own findings, only one that needs earlier calls shows this by its diagnosis."""
        accounts = self._in_force(finding.program.dialect)
        if not adopted and any(finding.trigger is account.entry.trigger for account in accounts):
            return True
        for account in accounts:
            trigger, program = account.entry.trigger, finding.program
            judged_late = adopted or (program.earlier and any(way.earlier for way in trigger.ways))
            inside = reach.is_covered if finding.shrunk else meets
            if judged_late and account.entry.expects(finding.outcome) and inside(trigger, program):
                account.failed = max(account.failed, 1)
                return True
        return False

    def statuses(self) -> tuple[dict[str, Any], ...]:
        """The `known` section of the report."""
        doubted = {account for account, _ in self._doubts}
        found = {name: ("not applicable", why) for name, why in self._elsewhere.items()}
        for account in self._accounts or ():
            status = account.status()
            if account in doubted and status[0] != "failing" and not account.spent:
                status = "failing", "a larger case that meets its trigger failed"
            found[account.entry.name] = status
        return tuple(
            {"name": entry.name, "line": entry.lines[""], "reason": entry.reason}
            | dict(zip(("status", "detail"), found.get(entry.name, _NOT_STARTED), strict=True))
            for entry in self._entries
        )

    def _in_force(self, dialect: str, spent_too: bool = False) -> list[_Account]:
        with self._opening:
            if self._accounts is None:
                self._accounts = self._open(dialect)
                self._avoid()
        return [account for account in self._accounts if spent_too or not account.spent]

    def _open(self, dialect: str) -> list[_Account]:
        target, accounts = self._target(), []
        for entry in self._entries:
            foreign = (
                "" if entry.dialect == dialect else f"{target.name} does not run {entry.trigger.ops[0][0]}"
            )
            if why := entry.mismatch(target) or foreign:
                self._elsewhere[entry.name] = why
                continue
            entry = entry.bound()
            stored = entry.program()
            # Whoever narrows a trigger may leave its case outside, where it says nothing of the entry.
            accounts.append(_Account(entry, stored if stored and meets(entry.trigger, stored) else None))
        return accounts

    def _covering(self, program: Program, outcome: Outcome) -> _Account | None:
        expecting = (each for each in self._in_force(program.dialect) if each.entry.expects(outcome))
        return next((each for each in expecting if reach.is_covered(each.entry.trigger, program)), None)

    def _avoid(self) -> None:
        self.avoided = [account.entry.trigger for account in self._accounts or () if not account.spent]

    def _add_as_new(self, case: _Case) -> None:
        if self._keeps_cases and len(self.faulty) < _MOST_KEPT:
            self.faulty.append((case.program, case.outcome))
        super().add(case.program, case.outcome, case.nodes, case.history)

    def _take_doubt(self) -> tuple[_Account, _Case] | None:
        with self._lock:
            return self._doubts.pop() if self._doubts else None

    def _settle(self, case: _Case, checker: Checker) -> None:
        """An entry excuses a larger case if the part that meets it fails alone. The rest is checked too."""
        for account in self._in_force(case.program.dialect):
            if not account.entry.expects(case.outcome):
                continue
            for part, rest in reach.parts(account.entry.trigger, case.program):
                with checker.impatient(case.outcome.symptom is Symptom.HUNG):
                    alone = _checked(part, checker)
                if alone is not None and alone.verdict is Verdict.OK:
                    continue
                beyond = _checked(rest, checker)
                with self._lock:
                    account.excuse(case)
                if rest and beyond and beyond.verdict in (Verdict.WRONG, Verdict.CRASH):
                    self.add(rest, beyond, case.nodes and tuple(node.name for node in rest.nodes))
                return
        self._add_as_new(case)

    def _known_findings(self, new: Sequence[Finding]) -> list[tuple[_Account, Finding]]:
        taken = {finding.id for finding in new}
        with self._lock:
            found = []
            for account in self._accounts or ():
                doubts = [case for owner, case in self._doubts if owner is account]
                if not account.spent and (account.example or doubts):
                    found.append((account, _as_finding(account, doubts, account.entry.name in taken)))
            return found


_NOT_STARTED = ("not checked", "the run checked nothing")


def _telling(case: _Case) -> tuple[bool, int, int]:
    """Each new example is written to disk, so one must be much smaller to take another's place."""
    program = case.program
    return case.outcome.verdict is Verdict.IMPRECISE, len(program.nodes), program.elements.bit_length() // 4


def _checked(program: Program | None, checker: Checker) -> Outcome | None:
    try:
        return checker.check(program) if program else None
    except InvalidProgram:
        return None


def _as_finding(account: _Account, doubts: Sequence[_Case], name_is_taken: bool) -> Finding:
    entry, recalled = account.entry, account.recalled
    case = account.example or doubts[0]
    if account.stored and recalled and recalled.verdict is case.outcome.verdict and entry.expects(recalled):
        case = _Case(account.stored, recalled)
    finding = Finding(
        f"{entry.name}-known" if name_is_taken else entry.name,
        case.program,
        case.outcome,
        entry.trigger,
        rate=entry.rate,
        shrunk=case.program is account.stored,
        cases=account.excused + len(doubts),
        nodes=tuple(account.nodes | {node: None for each in doubts for node in each.nodes}),
        notes=("A known failure, so it was not diagnosed again.",),
    )
    return replace(finding, **account.amended)
