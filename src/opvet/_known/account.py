"""What a run has shown of one known failure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .._diagnose.finding import Finding, attempts_for
from .._judge import Outcome, Verdict
from .._program import Program
from .._report.text import counted
from .entry import Entry


@dataclass(frozen=True, eq=False)
class Case:
    program: Program
    outcome: Outcome
    nodes: tuple[str, ...] = ()
    history: Sequence[Program] = ()


@dataclass(eq=False)
class Account:
    """What a run has shown of one entry."""

    entry: Entry
    stored: Program | None
    recalled: Outcome | None = None  # of the stored case
    passed: int = 0  # cases inside the trigger
    failed: int = 0
    excused: int = 0
    example: Case | None = None
    nodes: dict[str, None] = field(default_factory=dict)
    amended: dict[str, Any] = field(default_factory=dict)

    @property
    def spent(self) -> bool:
        """Once its own case passes, what still fails inside its trigger is another fault."""
        return self.recalled is not None and self.recalled.verdict is Verdict.OK

    def excuse(self, case: Case) -> None:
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


def as_finding(account: Account, doubts: Sequence[Case], name_is_taken: bool) -> Finding:
    entry, recalled = account.entry, account.recalled
    case = account.example or doubts[0]
    if account.stored and recalled and recalled.verdict is case.outcome.verdict and entry.expects(recalled):
        case = Case(account.stored, recalled)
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


def _telling(case: Case) -> tuple[bool, int, int]:
    """Each new example is written to disk, so one must be much smaller to take another's place."""
    program = case.program
    return case.outcome.verdict is Verdict.IMPRECISE, len(program.nodes), program.elements.bit_length() // 4
