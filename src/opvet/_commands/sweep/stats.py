"""What became of each case of a sweep, for the report and for the journal."""

from __future__ import annotations

import threading
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..._backends.check import is_own_failure
from ..._cases.case import SweepCase
from ..._cases.conditions import conditions_of
from ..._cases.coverage import SweepCoverage
from ..._diagnose.queue import DiagnosisResult
from ..._fleet.journal import CaseResult, Diagnosed, Fault, Journal, Triaged
from ..._judge import Outcome
from ..._judge.outcome import Doubt
from ..._program import Program, Recipe, store
from ..._report.seen import anonymous
from ..._report.text import counted, first_few
from ..._session.precision import narrowings
from ..._session.session import Session

_NO_CASE = CaseResult()
_OPS_NAMED = 4
_MOST_LITERALS = 1 << 16  # in one input of a faulty case
_MOST_KEPT = 1 << 18  # elements of a case that is written with its results


class Checked(NamedTuple):
    """A case of the plan, with its outcome."""

    place: int
    case: SweepCase
    program: Program
    moved: bool  # a neighbour of the planned case was run in its place
    outcome: Outcome | None  # None if the reference refused it, so that it was no case


class SweepStats:
    """Counts a sweep's cases, and writes them to its journal if it has one. Any thread may use it."""

    def __init__(self, session: Session, journal: Journal | None = None) -> None:
        self.cases = 0
        self.places: WeakKeyDictionary[Program, int] = WeakKeyDictionary()  # of the faulty cases
        self._failed = 0  # cases lost to an error of opvet's own
        self._session = session
        self._journal = journal
        self._coverage = SweepCoverage()
        self._lock = threading.Lock()
        self._passed_over: list[tuple[int, CaseResult]] = []  # not worth a line of their own
        self._smallest: dict[object, int] = {}  # faulty case so far, by operators and symptom

    def pass_over(self, place: int, reason: str = "") -> None:
        """Record that a place in the plan was skipped for a reason or, without one, held no case."""
        with self._lock:
            self._passed_over.append((place, CaseResult(reason=reason) if reason else _NO_CASE))
            if reason:
                self._coverage.skipped[reason] += 1

    def enter(self, batch: Sequence[Checked]) -> None:
        """Record checked cases, and the places that were passed over since the last call."""
        with self._lock:
            rows, self._passed_over, faults = self._passed_over, [], []
            novel = []
            for each in batch:
                if (outcome := each.outcome) is None:
                    rows.append((each.place, _NO_CASE))
                    continue
                verdict, ops = outcome.verdict, each.program.ops
                reason = "" if verdict.judged else outcome.reason
                precision = tuple(map(str, narrowings(outcome.precision)))
                result = CaseResult(
                    verdict, ops, each.case.kind, reason, precision, each.moved, outcome.doubt
                )
                rows.append((each.place, result))
                if verdict.faulty:
                    self.places[each.program] = each.place
                    with self._session.reporting():
                        faults.append(self._fault(each.place, each.program, outcome))
                self.cases += 1
                self._failed += is_own_failure(outcome)
                self._session.count(each.program, outcome)
                self._coverage.add(ops, each.case.kind, verdict)
                if verdict.judged and self._coverage.pairs.add(*(conditions := conditions_of(each.program))):
                    novel.append(conditions)
            if self._journal:
                self._journal.add_cases(rows, faults, novel)

    def enter_diagnosis(self, result: DiagnosisResult) -> None:
        """Write a diagnosis to the journal."""
        assert self._journal
        seen, finding = result.seen, result.finding
        if (place := self.places.get(seen.program)) is None:  # the case did not come from the plan
            with self._lock:
                fault = self._fault(0, seen.program, seen.outcome)
                place = -1 - zlib.crc32(fault.case.encode())
                self._journal.add_cases((), [replace(fault, place=place)])
        part = finding.part
        if part and (part.program.private or _has_many_literals(part.program)):
            part = None  # its values would be lost, and triggers are matched against them
        if result.triage_only:
            if part:
                self._journal.add_triaged(Triaged(place, part, finding.cause))
            return
        first, mismatch = finding.first_seen, finding.first_mismatch
        shown = first and mismatch and mismatch.bad.size <= _MOST_KEPT and not first.private
        kept = replace(
            finding,
            first_seen=None,
            part=part,
            first_mismatch=mismatch if shown else None,
            also_seen=tuple(anonymous(case) for case in finding.also_seen if case is not first),
        )
        self._journal.add_diagnosed(Diagnosed(place, kept, result.nearby, result.cut_short))

    def restore(self, results: Mapping[int, CaseResult], conditions: Iterable[Sequence[str]] = ()) -> None:
        """Count the cases of an earlier run, and the pairs of conditions that they met."""
        for own in conditions:
            self._coverage.pairs.add(*own)
        for result, cases in Counter(results[place] for place in sorted(results)).items():
            if result.verdict:
                self.cases += cases
                self._failed += cases * (result.doubt is Doubt.OWN_ERROR)
                self._session.tally.restore(
                    result.ops, result.verdict, result.reason, result.precision, cases
                )
                self._coverage.add(result.ops, result.kind, result.verdict, cases)
            elif result.reason:
                self._coverage.skipped[result.reason] += cases

    def shortfall(self, total: int | None) -> str:
        """What is missing from a sweep that was asked for `total` cases; empty if nothing is."""
        done = self.cases - self._failed
        return f"only {done:,} of {counted(total, 'case')} were run" if total and done < total else ""

    def conclude(self, planned: Collection[str], notes: Iterable[str]) -> None:
        """Tell the session which of the `planned` operators were not checked."""
        session = self._session
        for note in notes:
            session.note(note)
        coverage = session.details["coverage"] = self._coverage.as_json(planned)
        # No share is given: one case meets all pairs of its own conditions, so short runs would look whole.
        if met := sum(pairs["met"] for pairs in coverage["pairs"].values()):
            session.summary.append(f"{counted(met, 'pair')} of conditions, such as a dtype with a size")
        missed, refused = coverage["not_reached"], coverage["never_judged"]
        total = counted(len(missed) + len(refused) + len(coverage["judged"]), "operator")
        for ops, why in (
            (missed, "not reached before the run ended"),
            (refused, "tried, but without a verdict"),
        ):
            if ops:
                session.gaps.append(f"{len(ops):,} of {total}, {why}: {first_few(ops, _OPS_NAMED)}")
        for why, cases in coverage["skipped"].items():
            session.gaps.append(f"{counted(cases, 'case')} {why}, so skipped")
        if missed or refused:
            session.exemptions = f"{len(missed) + len(refused):,} of {total} went unchecked"

    def _fault(self, place: int, program: Program, outcome: Outcome) -> Fault:
        """The journal's entry. Only the smallest case of a kind keeps its results, for the report."""
        if program.private or _has_many_literals(program):
            return Fault(place, store.to_text(anonymous(program), True), outcome.without_arrays(), False)
        key, size = (program.ops, outcome.verdict, outcome.symptom), program.elements
        results = outcome.expected.elements if outcome.expected else 0
        if size + results <= _MOST_KEPT and size < self._smallest.get(key, _MOST_KEPT):
            self._smallest[key] = size
            return Fault(place, store.to_text(program), outcome)
        return Fault(place, store.to_text(program, recipes_alone=True), outcome.without_arrays())


def _has_many_literals(program: Program) -> bool:
    tensors = (tensor for one in (program, *program.earlier) for tensor in one.inputs.values())
    return any(
        tensor.tile.size > _MOST_LITERALS and not isinstance(tensor.data, Recipe) for tensor in tensors
    )
