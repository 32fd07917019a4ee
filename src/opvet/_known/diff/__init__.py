"""`diff`: the new, fixed and persisting findings between two runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ..._diagnose.finding import Finding
from ..._diagnose.links import same_fault
from ..._diagnose.matching import meets
from ..._judge import Verdict
from ..._program import store
from ..._report.caselog import CASES_FILE
from ..._report.folder import stored_files
from ..._report.text import counted
from . import evidence, runs
from .evidence import Fate
from .runs import ComparedRun, Listed
from .undiagnosed import are_met_alike

_WORST_FIRST = (Fate.NEW, Fate.PERSISTING, Fate.UNCHECKED, Fate.FIXED)


@dataclass(frozen=True)
class Change:
    """One finding, and what became of it."""

    status: Fate
    finding: Listed  # of the second run, if that has it
    details: tuple[str, ...]


@dataclass(frozen=True)
class Difference:
    """The result of `opvet diff`."""

    before: ComparedRun
    after: ComparedRun
    changes: tuple[Change, ...]
    strict: bool

    @property
    def settings(self) -> Mapping[str, tuple[str, str]]:
        """The settings that differ, each with its value in both runs."""
        first, second = self.before.settings, self.after.settings
        pairs = {
            key: (first.get(key) or "(none)", second.get(key) or "(none)") for key in {**first, **second}
        }
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}

    @property
    def files(self) -> list[Path]:
        """The files of both runs, which no output may replace."""
        return [*stored_files(self.before.folder), *stored_files(self.after.folder)]

    @property
    def exit_status(self) -> int:
        new = [each.finding for each in self.changes if each.status is Fate.NEW and not each.finding.known]
        if any(self.strict or each.verdict is not Verdict.IMPRECISE for each in new):
            return 1
        return 3 if self.after.shortfall else 0

    @property
    def conclusion(self) -> str:
        counts = Counter(change.status for change in reversed(self.changes))
        new = counts.pop(Fate.NEW, 0)
        words = [counted(new, "new finding"), *(f"{count} {fate}" for fate, count in counts.items())]
        text = f"{', '.join(words)}."
        if new and self.exit_status != 1:
            text += " What is new is known or only imprecise, so it does not fail."
        return f"{text} The second run {self.after.shortfall}." if self.after.shortfall else text


def diff(first: Path, second: Path, strict: bool = False) -> Difference:
    """Compare two runs. Raises UsageError for a folder that holds no run."""
    before, after = runs.load(first), runs.load(second)
    ops = evidence.operators([*before.findings, *after.findings])
    before, after = before.with_cases(ops), after.with_cases(ops)
    with store.reading(Path(f"the {CASES_FILE} of {first} or {second}")):  # cases are parsed when needed
        changes = _changes(before, after)
    changes.sort(key=lambda change: list(Fate).index(change.status))
    return Difference(before, after, tuple(changes), strict)


def _changes(before: ComparedRun, after: ComparedRun) -> list[Change]:
    changes = []
    matched: set[Listed] = set()
    successors: dict[str, str] = {}  # for a finding of the first run, the one that it persists as
    for now in after.listed:
        earlier = [was for was in before.listed if _is_same(was, now, before, after)]
        tested = now.stored if now.stored and now.stored.origin is None else None  # by cases on the backend
        grown = evidence.spread(tested, before, after) if earlier and tested else ""
        details = [grown, *(line for was in earlier for line in _contrast(was, now))]
        if not earlier and tested and not evidence.was_tried(tested, before):
            details.append("the first run is not known to have run a case inside its trigger")
        status = Fate.PERSISTING if earlier and not grown else Fate.NEW
        changes.append(Change(status, now, tuple(filter(None, details))))
        matched.update(() if grown else earlier)
        successors |= {was.part_of: now.part_of for was in earlier if not grown}
    for place, change in enumerate(changes):
        if kin := _known_fault(change.finding, successors, before, after):
            why = f"it is a further case of {kin.part_of} of the first run"
            changes[place] = Change(Fate.PERSISTING, change.finding, (why,))
    faults: dict[tuple[ComparedRun, str], list[Change]] = {}
    for change in changes:
        faults.setdefault((after, change.finding.part_of), []).append(change)
    new = [each.finding.stored for each in changes if each.status is Fate.NEW and each.finding.stored]
    for was in before.listed:
        if was not in matched:
            status, why = Fate.UNCHECKED, "its files are missing"
            if was.stored:
                status, why = evidence.fate(was.stored, before, after, new)
            key = (after, successors[was.part_of]) if was.part_of in successors else (before, was.part_of)
            faults.setdefault(key, []).append(Change(status, was, (why,)))
    return list(map(_as_one, faults.values()))


def _known_fault(
    now: Listed, successors: Mapping[str, str], before: ComparedRun, after: ComparedRun
) -> Listed | None:
    """The persisting finding of which an unmatched one is a variant. A fault that has spread is new."""
    second = now.stored
    if second is None or second.origin or any(_is_same(was, now, before, after) for was in before.listed):
        return None
    for was in before.listed:
        first = was.stored
        if first is None or first.origin or not _are_comparable(first, second):
            continue
        if successors.get(was.part_of) == now.part_of:
            return None if evidence.has_regressed(second, before, after) else was
    return None


def _as_one(changes: list[Change]) -> Change:
    """One change for a finding and its variants. It is new if any is, and fixed only if all are."""
    first, *others = sorted(changes, key=lambda change: _WORST_FIRST.index(change.status))
    unlike = (each for each in others if each.status is not first.status)
    details = (f"its case {each.finding.id} is {each.status}" for each in unlike)
    return replace(first, details=(*first.details, *details))


def _is_same(was: Listed, now: Listed, before: ComparedRun, after: ComparedRun) -> bool:
    """Findings are matched by operator and trigger. An id lacks thresholds, and depends on shrinking."""
    first, second = was.stored, now.stored
    if first is None or second is None:
        return (was.id, was.trigger) == (now.id, now.trigger)
    if first.origin or second.origin:
        return first.id == second.id
    if not _are_comparable(first, second):
        return False
    narrower, wider = meets(first.trigger, second.program, True), meets(second.trigger, first.program, True)
    if (narrower and wider) or not (first.trigger or second.trigger):
        return narrower or are_met_alike(first, second, before, after)
    if narrower or wider:
        return same_fault(first, second)
    return first.program.ops == second.program.ops and not set(first.nodes).isdisjoint(second.nodes)


def _are_comparable(first: Finding, second: Finding) -> bool:
    same_stage = (first.program.dialect, first.stage) == (second.program.dialect, second.stage)
    return same_stage and evidence.shows_as(first.outcome, second.outcome)


def _contrast(was: Listed, now: Listed) -> list[str]:
    patterns = [each.stored.pattern if each.stored else "" for each in (was, now)]
    pairs = {
        "id": (was.id, now.id),
        "verdict": (was.verdict, now.verdict),
        "trigger": (was.trigger, now.trigger),
        "pattern": patterns,
    }
    return [f"its {what} was: {old}" for what, (old, new) in pairs.items() if old and new and old != new]
