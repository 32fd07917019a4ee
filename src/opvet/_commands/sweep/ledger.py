"""A sweep's accounts: what became of each case goes into the report and the journal, and comes back."""

from __future__ import annotations

import threading
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..._backends.check import is_own_failure
from ..._cases.case import Case
from ..._cases.coverage import Coverage
from ..._diagnose.finding import Finding
from ..._fleet.journal import Diagnosed, Fault, Journal, Result
from ..._judge import Outcome
from ..._program import Program, Recipe, store
from ..._report.seen import anonymous
from ..._report.text import counted
from ..._session.own_errors import REPORTING
from ..._session.session import Session
from ..._session.tally import statements

_NO_CASE = Result()
_MOST_LITERALS = 1 << 16  # in one input of a faulty case
_MOST_KEPT = 1 << 18  # elements of a case that is written with its results


class Checked(NamedTuple):
    place: int
    case: Case
    program: Program
    moved: bool
    outcome: Outcome | None  # None if the reference refused it, so that it was no case


class Ledger:
    """Any thread may use it."""

    def __init__(self, session: Session, journal: Journal | None = None) -> None:
        self.cases = 0
        self._failed = 0  # of those, on an error of opvet's own
        self._session = session
        self._journal = journal
        self._coverage = Coverage()
        self._lock = threading.Lock()
        self._passed_over: list[tuple[int, Result]] = []  # not worth a line of their own
        self._smallest: dict[object, int] = {}  # faulty case so far, by operators and symptom

    def pass_over(self, place: int, reason: str = "") -> None:
        """A place that was skipped for this reason or, without one, held no case."""
        with self._lock:
            self._passed_over.append((place, Result(reason=reason) if reason else _NO_CASE))
            if reason:
                self._coverage.skipped[reason] += 1

    def enter(self, batch: Sequence[Checked]) -> None:
        with self._lock:
            rows, self._passed_over, faults = self._passed_over, [], []
            for each in batch:
                if (outcome := each.outcome) is None:
                    rows.append((each.place, _NO_CASE))
                    continue
                verdict, ops = outcome.verdict, each.program.ops
                reason = "" if verdict.judged else outcome.reason
                result = Result(
                    verdict, ops, each.case.kind, reason, statements(outcome.precision), each.moved
                )
                rows.append((each.place, result))
                if verdict.faulty:
                    with self._session.mishaps.contained(REPORTING):
                        faults.append(self._fault(each.place, each.program, outcome))
                self.cases += 1
                self._failed += is_own_failure(outcome)
                self._session.count(each.program, outcome)
                self._coverage.add(ops, each.case.kind, verdict)
            if self._journal:
                self._journal.add_cases(rows, faults)

    def enter_diagnosis(
        self, place: int | None, seen: Finding, finding: Finding, avoided: tuple[str, ...], cut_short: bool
    ) -> None:
        """`seen` is the case, as the FindingSet holds it. Without a place, it did not come from the plan."""
        if self._journal is None:
            return
        if place is None:
            with self._lock:
                fault = self._fault(0, seen.program, seen.outcome)
                place = -1 - zlib.crc32(fault.case.encode())
                self._journal.add_cases((), [replace(fault, place=place)])
        first, mismatch = finding.first_seen, finding.first_mismatch
        shown = first and mismatch and mismatch.bad.size <= _MOST_KEPT and not first.private
        kept = replace(
            finding,
            first_seen=None,
            first_mismatch=mismatch if shown else None,
            also_seen=tuple(anonymous(case) for case in finding.also_seen if case is not first),
        )
        self._journal.add_diagnosed(Diagnosed(place, kept, avoided, cut_short))

    def restore(self, results: Mapping[int, Result]) -> None:
        """Count the cases of an earlier run."""
        for result, cases in Counter(results[place] for place in sorted(results)).items():
            if result.verdict:
                self.cases += cases
                self._failed += cases * is_own_failure(Outcome(result.verdict, result.reason))
                self._session.tally.enter(result.ops, result.verdict, result.reason, result.precision, cases)
                self._coverage.add(result.ops, result.kind, result.verdict, cases)
            elif result.reason:
                self._coverage.skipped[result.reason] += cases

    def shortfall(self, total: int | None) -> str:
        """Of a sweep that was asked for so many cases."""
        done = self.cases - self._failed
        return f"only {done:,} of {counted(total, 'case')} were run" if total and done < total else ""

    def conclude(self, planned: Collection[str], notes: Iterable[str]) -> None:
        session = self._session
        for note in notes:
            session.note(note)
        session.details["coverage"] = self._coverage.as_json(planned)
        session.summary += self._coverage.summary(planned)

    def _fault(self, place: int, program: Program, outcome: Outcome) -> Fault:
        """Of cases that are never diagnosed, a report shows the smallest. Only it needs its results."""
        if program.private or _has_many_literals(program):
            return Fault(place, store.to_text(anonymous(program), True), _without_arrays(outcome), False)
        key, size = (program.ops, outcome.verdict, outcome.symptom), program.elements
        results = (
            sum(value.data.size for value in outcome.expected.values.values()) if outcome.expected else 0
        )
        if size + results <= _MOST_KEPT and size < self._smallest.get(key, _MOST_KEPT):
            self._smallest[key] = size
            return Fault(place, store.to_text(program), outcome)
        return Fault(place, store.to_text(program, recipes_alone=True), _without_arrays(outcome))


def _without_arrays(outcome: Outcome) -> Outcome:
    return replace(outcome, mismatch=None, expected=None, actual={})


def _has_many_literals(program: Program) -> bool:
    tensors = (tensor for one in (program, *program.earlier) for tensor in one.inputs.values())
    return any(
        tensor.tile.size > _MOST_LITERALS and not isinstance(tensor.data, Recipe) for tensor in tensors
    )
