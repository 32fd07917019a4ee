"""A FindingSet that sets aside what known failures cover.

Each case is matched with the entries before it is shrunk or merged, and a sweep skips none because of an
entry. So whatever fails outside every entry's trigger becomes a finding of its own.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .._backends.check import Checker
from .._diagnose.finding import Finding, Stage
from .._diagnose.finding_set import FindingSet
from .._diagnose.matching import meets
from .._dialects import dialect_of
from .._errors import InvalidProgram
from .._judge import Outcome, Symptom, Verdict
from .._program import Program, store
from .._report.caselog import CASES_FILE, CaseLog, logged, text_of
from .._report.saved.again import run_again
from .._report.target import Target
from . import reach
from .entry import Entry
from .state import EntryState, EntryStatus, FaultyCase, as_finding

_MOST_KEPT = 2000  # faulty cases, for writing entries
_NOT_STARTED = (EntryStatus.NOT_CHECKED, "the run checked nothing")


class KnownFindingSet(FindingSet):
    """The FindingSet of a run with `--known` or `--write-known`.

    `target` is called once the backend has started. An entry with a wrong name raises UsageError then.
    """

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
        self._states: list[EntryState] | None = None
        self._elsewhere: dict[str, str] = {}  # why an entry does not hold here, by its name
        self._unsettled: list[
            tuple[EntryState, FaultyCase]
        ] = []  # graphs of which only a part meets an entry
        self._opening = threading.Lock()

    def recall(self, operators: Collection[str], checker: Checker, log: CaseLog, reported: bool) -> None:
        """Run the stored cases of these operators. If `reported`, they count as cases of the run."""
        for state in self._in_force(checker.backend.dialect):
            entry, stored = state.entry, state.stored
            if stored is None or state.recalled or set(entry.trigger.operators).isdisjoint(operators):
                continue
            with checker.impatient(entry.symptom is Symptom.HUNG):
                outcome, _ = run_again(Finding("", stored, Outcome(Verdict.WRONG), rate=entry.rate), checker)
            state.recalled = outcome
            log.add(stored, outcome)
            self._avoid()
            if state.retired and (case := state.example):
                state.example = None
                self.add(case.program, case.outcome, tuple(state.nodes), case.history)
            elif outcome.verdict.faulty and reported:
                self.add(stored, outcome)

    def recollect(self, runs: Iterable[Path]) -> None:
        """Count the cases in the logs of runs that are being merged. Call it before adding their faults."""
        ops = {op for entry in self._entries for op in entry.trigger.operators}
        seen: dict[str, set[Verdict]] = {}
        for run in runs:
            with store.reading(run / CASES_FILE):
                for case in logged(run, ops):
                    seen.setdefault(case.text, set()).add(case.outcome.verdict)
                    states = self._in_force(dialect_of(case.ops[0]))
                    needed = case.outcome.verdict is Verdict.OK and not all(each.stored for each in states)
                    if needed and not any(tensor.private for tensor in case.program.inputs.values()):
                        self.count(case.program, case.outcome)
        for state in self._states or ():
            verdicts = seen.get(text_of(state.stored), set()) if state.stored else set()
            if verdicts == {Verdict.OK}:
                state.recalled = Outcome(Verdict.OK)
            elif verdicts:
                state.failed = max(state.failed, 1)
        self._avoid()

    def count(self, program: Program, outcome: Outcome) -> None:
        states = self._in_force(program.dialect, retired_too=True)
        verdict = outcome.verdict
        if verdict is Verdict.OK and not reach.is_empty(program):
            inside = [
                each for each in states if not each.stored and reach.is_met(each.entry.trigger, program)
            ]
            with self._lock:
                for state in inside:
                    state.passed += 1
        elif verdict.faulty:
            inside = [each for each in states if reach.is_covered(each.entry.trigger, program)]
            met = any(self._may_meet(each, program) for each in states if not each.retired)
            with self._lock:
                self.unexcused[verdict.value] += not met
                for state in inside:
                    state.failed += 1

    def add(
        self, program: Program, outcome: Outcome, nodes: Sequence[str] = (), history: Sequence[Program] = ()
    ) -> None:
        case = FaultyCase(program, outcome, tuple(nodes), tuple(history))
        if whole := self._covering(program, outcome):
            with self._lock:
                whole.excuse(case)
        elif suspect := next(self._suspects(case), None):
            with self._lock:
                self._unsettled.append((suspect, case))
        else:
            return self._add_as_new(case)
        return self.on_change()

    @property
    def pending(self) -> int:
        return super().pending + bool(self._unsettled)

    @property
    def pending_serious(self) -> int:
        return super().pending_serious + bool(self._unsettled)

    @property
    def waiting(self) -> list[Program]:
        with self._lock:
            return [*super().waiting, *(case.program for _, case in self._unsettled)]

    def refile(self, program: Program, finding: Finding) -> None:
        """Without a backend, a stored diagnosis tells whether an entry excuses an unsettled graph."""
        with self._lock:
            doubt = next((doubt for doubt in self._unsettled if doubt[1].program is program), None)
            if doubt:
                self._unsettled.remove(doubt)
        if doubt and (state := self._covering(finding.program, finding.outcome)):
            with self._lock:
                state.excuse(doubt[1])
        elif doubt:
            self._add_as_new(doubt[1])
        if program in super().waiting:
            super().refile(program, finding)

    def settle_doubts(self, checker: Checker) -> bool:
        if not self._unsettled:
            return False
        while doubt := self._take_doubt():
            try:
                self._settle(doubt[1], checker)
            except BaseException:
                with self._lock:
                    self._unsettled.append(doubt)
                raise
        self.on_change()
        return True

    @property
    def findings(self) -> list[Finding]:
        """The new ones, then one for each entry that has excused a case."""
        new = super().findings
        return [*new, *(finding for _, finding in self._known_findings(new))]

    def amend(self, id: str, **fields: Any) -> None:
        for state, finding in self._known_findings(super().findings):
            if finding.id == id:
                state.amended.update(fields)
                return self.on_change()
        return super().amend(id, **fields)

    def is_known(self, finding: Finding, adopted: bool) -> bool:
        """Whether an entry covers a finding. It is `adopted` if its cases did not come through `add`.

        A fault that needs earlier calls can be matched only now, since its diagnosis finds those calls.
        """
        states = self._in_force(finding.program.dialect, stage=finding.stage)
        if finding.origin:  # an entry with an `id` covers only the export fault of that id
            states = [
                each for each in states if "id" not in each.entry.lines or each.entry.name == finding.id
            ]
        if not adopted and any(finding.trigger is state.entry.trigger for state in states):
            return True
        for state in states:
            trigger, program = state.entry.trigger, finding.program
            judged_late = adopted or (program.earlier and any(way.earlier for way in trigger.ways))
            inside = reach.is_covered if finding.shrunk and not finding.origin else meets
            if judged_late and state.entry.expects(finding.outcome) and inside(trigger, program):
                state.failed = max(state.failed, 1)
                return True
        return False

    def statuses(self) -> tuple[dict[str, Any], ...]:
        """The `known` section of the report."""
        doubted = {state for state, _ in self._unsettled}
        found = {name: (EntryStatus.NOT_APPLICABLE, why) for name, why in self._elsewhere.items()}
        for state in self._states or ():
            status = state.status()
            if state in doubted and status[0] is not EntryStatus.FAILING and not state.retired:
                status = EntryStatus.FAILING, "a larger case that meets its trigger failed"
            found[state.entry.name] = status
        return tuple(_reported(entry, *found.get(entry.name, _NOT_STARTED)) for entry in self._entries)

    def _in_force(
        self, dialect: str, retired_too: bool = False, stage: Stage = Stage.RUNTIME
    ) -> list[EntryState]:
        with self._opening:
            if self._states is None:
                self._states = self._open(dialect)
                self._avoid()
        return [
            each for each in self._states if each.entry.stage is stage and (retired_too or not each.retired)
        ]

    def _open(self, dialect: str) -> list[EntryState]:
        target, states = self._target(), []
        for entry in self._entries:
            op = entry.trigger.operators[0]
            foreign = "" if dialect_of(op) == dialect else f"{target.name} does not run {op}"
            if why := entry.mismatch(target) or foreign:
                self._elsewhere[entry.name] = why
                continue
            entry = entry.bound()
            stored = entry.program()
            # If a user has narrowed the trigger, the case may lie outside it, and then proves nothing.
            states.append(EntryState(entry, stored if stored and meets(entry.trigger, stored) else None))
        return states

    def _covering(self, program: Program, outcome: Outcome) -> EntryState | None:
        expecting = (each for each in self._in_force(program.dialect) if each.entry.expects(outcome))
        return next((each for each in expecting if reach.is_covered(each.entry.trigger, program)), None)

    def _suspects(self, case: FaultyCase) -> Iterator[EntryState]:
        """The entries that may explain a graph. Wrong values can also make a later node crash."""
        for state in self._in_force(case.program.dialect):
            entry = state.entry
            serious = Verdict.IMPRECISE not in (entry.verdict, case.outcome.verdict)
            may_spoil = serious and entry.symptom is Symptom.VALUES
            may_spoil = may_spoil and not reach.is_covered(entry.trigger, case.program)
            if (entry.expects(case.outcome) or may_spoil) and self._may_meet(state, case.program):
                yield state

    def _may_meet(self, state: EntryState, program: Program) -> bool:
        return reach.may_be_met(state.entry.trigger, program, self._on_host)

    def _avoid(self) -> None:
        entries = (state.entry for state in self._states or () if not state.retired)
        self.avoided = [entry.trigger for entry in entries if entry.stage is Stage.RUNTIME]

    def _add_as_new(self, case: FaultyCase) -> None:
        if self._keeps_cases and len(self.faulty) < _MOST_KEPT:
            self.faulty.append((case.program, case.outcome))
        super().add(case.program, case.outcome, case.nodes, case.history)

    def _take_doubt(self) -> tuple[EntryState, FaultyCase] | None:
        with self._lock:
            return self._unsettled.pop() if self._unsettled else None

    def _settle(self, case: FaultyCase, checker: Checker) -> None:
        """An entry excuses a larger case if the part that meets it fails alone. The rest is checked too."""
        for state in self._suspects(case):
            for part, rest in reach.parts(state.entry.trigger, case.program, self._on_host):
                with checker.impatient(case.outcome.symptom is Symptom.HUNG):
                    alone = _checked(part, checker)
                as_listed = alone and alone.verdict.faulty and state.entry.expects(alone)
                if alone and alone.verdict.judged and not as_listed:
                    continue
                beyond = _checked(rest, checker)
                with self._lock:
                    state.excuse(case)
                if rest and beyond and beyond.verdict in (Verdict.WRONG, Verdict.CRASH):
                    self.add(rest, beyond, case.nodes and tuple(node.name for node in rest.nodes))
                return
        self._add_as_new(case)

    def _known_findings(self, new: Sequence[Finding]) -> list[tuple[EntryState, Finding]]:
        taken = {finding.id for finding in new}
        with self._lock:
            found = []
            for state in self._states or ():
                unsettled = [case for owner, case in self._unsettled if owner is state]
                if not state.retired and (state.example or unsettled):
                    found.append((state, as_finding(state, unsettled, state.entry.name in taken)))
            return found


def _reported(entry: Entry, status: EntryStatus, detail: str) -> dict[str, Any]:
    named = {"name": entry.name, "line": entry.lines[""], "reason": entry.reason}
    return named | {"status": status.value, "detail": detail}


def _checked(program: Program | None, checker: Checker) -> Outcome | None:
    try:
        return checker.check(program) if program else None
    except InvalidProgram:
        return None
