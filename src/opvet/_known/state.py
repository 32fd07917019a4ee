"""What a run has shown of one known failure."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .._diagnose.finding import Finding, attempts_for
from .._judge import Outcome, Verdict
from .._program import Program
from .._report.text import counted
from .entry import Entry


class EntryStatus(str, enum.Enum):
    """How a known failure stands after a run. The values are those of `report.json`."""

    FAILING = "failing"
    FIXED = "fixed"
    NOT_CHECKED = "not checked"
    NOT_APPLICABLE = "not applicable"


@dataclass(frozen=True, eq=False)
class FaultyCase:
    """The arguments of `FindingSet.add`."""

    program: Program
    outcome: Outcome
    nodes: tuple[str, ...] = ()
    history: Sequence[Program] = ()


@dataclass(eq=False)
class EntryState:
    """The evidence that a run has gathered about one entry of the known-failure file."""

    entry: Entry
    stored: Program | None  # the entry's own case
    recalled: Outcome | None = None  # of the stored case, once it has run
    passed: int = 0  # cases inside the trigger
    failed: int = 0
    excused: int = 0  # faulty cases that were set aside as known
    example: FaultyCase | None = None  # the best of those
    nodes: dict[str, None] = field(default_factory=dict)
    amended: dict[str, Any] = field(default_factory=dict)

    @property
    def retired(self) -> bool:
        """Whether its own case passed. What still fails inside its trigger is then another fault."""
        return self.recalled is not None and self.recalled.verdict is Verdict.OK

    def excuse(self, case: FaultyCase) -> None:
        self.excused += 1
        self.nodes |= dict.fromkeys(case.nodes)
        self.example = min(filter(None, (self.example, case)), key=_example_order)

    def status(self) -> tuple[EntryStatus, str]:
        """The entry's status, and the evidence for it."""
        failed, recalled = max(self.failed, self.excused), self.recalled
        if self.retired:
            others = f"; the {counted(failed, 'other failure')} inside its trigger count as new"
            return EntryStatus.FIXED, "its case passes now" + (others if failed else "")
        if recalled and recalled.verdict.faulty and not self.entry.expects(recalled):
            return EntryStatus.FAILING, f"its case now fails in another way: {recalled.reason}"
        if failed:
            return EntryStatus.FAILING, f"{counted(failed, 'case')} inside its trigger failed"
        if recalled and recalled.verdict.faulty:
            return EntryStatus.FAILING, "its case still fails"
        if recalled:
            return EntryStatus.NOT_CHECKED, f"its case is {recalled.verdict}: {recalled.reason}"
        passed = f"{counted(self.passed, 'case')} inside its trigger passed"
        if self.passed >= attempts_for(self.entry.rate) and self.stored is None:
            return EntryStatus.FIXED, f"{passed}, and none failed"
        if self.passed:
            return EntryStatus.NOT_CHECKED, f"{passed}, too few to tell"
        return EntryStatus.NOT_CHECKED, "nothing inside its trigger was judged"


def as_finding(state: EntryState, unsettled: Sequence[FaultyCase], name_is_taken: bool) -> Finding:
    """The finding that stands for the cases that an entry has excused, or may yet excuse (`unsettled`)."""
    entry, recalled = state.entry, state.recalled
    case = state.example or unsettled[0]
    if state.stored and recalled and recalled.verdict is case.outcome.verdict and entry.expects(recalled):
        case = FaultyCase(state.stored, recalled)
    finding = Finding(
        f"{entry.name}-known" if name_is_taken else entry.name,
        case.program,
        case.outcome,
        entry.trigger,
        rate=entry.rate,
        shrunk=case.program is state.stored,
        cases=state.excused + len(unsettled),
        nodes=tuple(state.nodes | {node: None for each in unsettled for node in each.nodes}),
        notes=("A known failure, so it was not diagnosed again.",),
    )
    return replace(finding, **state.amended)


def _example_order(case: FaultyCase) -> tuple[bool, int, int]:
    """Sorts the best example first. Sizes are coarse, since each new example is written to disk."""
    program = case.program
    return case.outcome.verdict is Verdict.IMPRECISE, len(program.nodes), program.elements.bit_length() // 4
