"""A FindingSet that sets aside what known failures cover.

Cases are sorted one by one, before they are shrunk or merged, and a sweep skips none for an entry's sake.
So whatever fails outside every entry's trigger becomes a finding of its own.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .._backends.check import Checker
from .._diagnose.finding import Finding
from .._diagnose.finding_set import FindingSet
from .._diagnose.matching import meets
from .._errors import InvalidProgram
from .._judge import Outcome, Symptom, Verdict
from .._program import Program, store
from .._report.caselog import CASES_FILE, CaseLog, logged, text_of
from .._report.saved.again import run_again
from .._report.target import Target
from . import reach
from .account import Account, Case, as_finding
from .entry import Entry
from .schemas import dialect_of

_MOST_KEPT = 2000  # faulty cases, for writing entries
_NOT_STARTED = ("not checked", "the run checked nothing")


class KnownFindingSet(FindingSet):
    """`target` is asked once the backend has started. Raises UsageError for an entry with a wrong name."""

    def __init__(
        self,
        entries: Sequence[Entry],
        target: Callable[[], Target],
        on_change: Callable[[], None],
        on_host: bool,
        keeps_cases: bool,
    ) -> None:
        super().__init__(on_change, on_host=on_host)
        self.faulty: list[tuple[Program, Outcome]] = []  # those that no entry covers, if `keeps_cases`
        self.unexcused: Counter[str] = Counter()  # the counted cases that meet no entry, by verdict
        self._entries, self._target, self._keeps_cases = entries, target, keeps_cases
        self._accounts: list[Account] | None = None
        self._elsewhere: dict[str, str] = {}  # why an entry does not hold here, by its name
        self._doubts: list[tuple[Account, Case]] = []  # larger cases, a part of which meets an entry
        self._opening = threading.Lock()

    def recall(self, operators: Collection[str], checker: Checker, log: CaseLog, reported: bool) -> None:
        """Run the stored cases of these operators. If `reported`, they count as cases of the run."""
        for account in self._in_force(checker.backend.dialect):
            entry, stored = account.entry, account.stored
            if stored is None or account.recalled or set(entry.trigger.operators).isdisjoint(operators):
                continue
            with checker.impatient(entry.symptom is Symptom.HUNG):
                outcome, _ = run_again(Finding("", stored, Outcome(Verdict.WRONG), rate=entry.rate), checker)
            account.recalled = outcome
            log.add(stored, outcome)
            self._avoid()
            if account.spent and (case := account.example):
                account.example = None
                self.add(case.program, case.outcome, tuple(account.nodes), case.history)
            elif outcome.verdict.faulty and reported:
                self.add(stored, outcome)

    def recollect(self, runs: Iterable[Path]) -> None:
        """Take what other runs showed of the entries from their logs, before their faulty cases are added."""
        ops = {op for entry in self._entries for op in entry.trigger.operators}
        seen: dict[str, set[Verdict]] = {}
        for run in runs:
            with store.reading(run / CASES_FILE):
                for case in logged(run, ops):
                    seen.setdefault(case.text, set()).add(case.outcome.verdict)
                    accounts = self._in_force(dialect_of(case.ops[0]))
                    needed = case.outcome.verdict is Verdict.OK and not all(each.stored for each in accounts)
                    if needed and not any(tensor.private for tensor in case.program.inputs.values()):
                        self.count(case.program, case.outcome)
        for account in self._accounts or ():
            verdicts = seen.get(text_of(account.stored), set()) if account.stored else set()
            if verdicts == {Verdict.OK}:
                account.recalled = Outcome(Verdict.OK)
            elif verdicts:
                account.failed = max(account.failed, 1)
        self._avoid()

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
            met = any(self._may_meet(each, program) for each in accounts if not each.spent)
            with self._lock:
                self.unexcused[verdict.value] += not met
                for account in inside:
                    account.failed += 1

    def add(
        self, program: Program, outcome: Outcome, nodes: Sequence[str] = (), history: Sequence[Program] = ()
    ) -> None:
        case = Case(program, outcome, tuple(nodes), tuple(history))
        if whole := self._covering(program, outcome):
            with self._lock:
                whole.excuse(case)
        elif suspect := next(self._suspects(case), None):
            with self._lock:
                self._doubts.append((suspect, case))
        else:
            return self._add_as_new(case)
        return self._on_change()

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
        """Of the FindingSet's own findings, only one that needs earlier calls shows this by its diagnosis."""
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

    def _in_force(self, dialect: str, spent_too: bool = False) -> list[Account]:
        with self._opening:
            if self._accounts is None:
                self._accounts = self._open(dialect)
                self._avoid()
        return [account for account in self._accounts if spent_too or not account.spent]

    def _open(self, dialect: str) -> list[Account]:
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
            accounts.append(Account(entry, stored if stored and meets(entry.trigger, stored) else None))
        return accounts

    def _covering(self, program: Program, outcome: Outcome) -> Account | None:
        expecting = (each for each in self._in_force(program.dialect) if each.entry.expects(outcome))
        return next((each for each in expecting if reach.is_covered(each.entry.trigger, program)), None)

    def _suspects(self, case: Case) -> Iterator[Account]:
        """Wrong values can make a later step fail in any way, so they may be behind a crash as well."""
        for account in self._in_force(case.program.dialect):
            entry = account.entry
            may_spoil = entry.symptom is Symptom.VALUES and case.outcome.verdict is not Verdict.IMPRECISE
            may_spoil &= entry.verdict is not Verdict.IMPRECISE and not reach.is_covered(
                entry.trigger, case.program
            )
            if (entry.expects(case.outcome) or may_spoil) and self._may_meet(account, case.program):
                yield account

    def _may_meet(self, account: Account, program: Program) -> bool:
        return reach.may_be_met(account.entry.trigger, program, self._on_host)

    def _avoid(self) -> None:
        self.avoided = [account.entry.trigger for account in self._accounts or () if not account.spent]

    def _add_as_new(self, case: Case) -> None:
        if self._keeps_cases and len(self.faulty) < _MOST_KEPT:
            self.faulty.append((case.program, case.outcome))
        super().add(case.program, case.outcome, case.nodes, case.history)

    def _take_doubt(self) -> tuple[Account, Case] | None:
        with self._lock:
            return self._doubts.pop() if self._doubts else None

    def _settle(self, case: Case, checker: Checker) -> None:
        """An entry excuses a larger case if the part that meets it fails alone. The rest is checked too."""
        for account in self._suspects(case):
            for part, rest in reach.parts(account.entry.trigger, case.program, self._on_host):
                with checker.impatient(case.outcome.symptom is Symptom.HUNG):
                    alone = _checked(part, checker)
                if (
                    alone
                    and alone.verdict.judged
                    and not (alone.verdict.faulty and account.entry.expects(alone))
                ):
                    continue
                beyond = _checked(rest, checker)
                with self._lock:
                    account.excuse(case)
                if rest and beyond and beyond.verdict in (Verdict.WRONG, Verdict.CRASH):
                    self.add(rest, beyond, case.nodes and tuple(node.name for node in rest.nodes))
                return
        self._add_as_new(case)

    def _known_findings(self, new: Sequence[Finding]) -> list[tuple[Account, Finding]]:
        taken = {finding.id for finding in new}
        with self._lock:
            found = []
            for account in self._accounts or ():
                doubts = [case for owner, case in self._doubts if owner is account]
                if not account.spent and (account.example or doubts):
                    found.append((account, as_finding(account, doubts, account.entry.name in taken)))
            return found


def _checked(program: Program | None, checker: Checker) -> Outcome | None:
    try:
        return checker.check(program) if program else None
    except InvalidProgram:
        return None
