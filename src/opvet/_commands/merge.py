"""`merge`: one run from the shards of a sweep."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path

from .._backends import Worker
from .._backends.check import Checker, OutOfTime
from .._cases.shards import Shard
from .._cases.timetable import Timetable
from .._errors import UsageError
from .._fleet import journal
from .._fleet.config import SweepConfig
from .._fleet.journal import JOURNAL_FILE, Contents, Diagnosed, Fault
from .._report.folder import REPORT_FILE, stored_files
from .._report.record import Report
from .._report.saved.backend import as_stored, with_own_code
from .._report.target import Target
from .._report.text import counted
from .._session.session import Session, Settings
from .sweep.ledger import Ledger
from .sweep.refiling import Refiling, steering


def merge(runs: Sequence[Path], settings: Settings) -> Report:
    """Raises UsageError unless they are shards of one sweep. One that lacks some is `incomplete`.

    A backend without a name stands for that of the shards.
    """
    shards = _load(runs)
    terms = next(iter(shards.values())).terms
    endings = [contents.ending for contents in shards.values() if contents.ending]
    name, _, device = terms.backend.name.partition(":")
    backend = (
        settings.backend if settings.backend.name else replace(settings.backend, name=name, device=device)
    )
    reads = (path for folder in shards for path in stored_files(folder))
    settings = replace(settings, backend=backend, seed=terms.seed, reads=reads)
    with Session(settings, "sweep", local=False) as session:
        session.target = terms.backend
        session.summary.append(f"merged from {len(shards)} of {counted(terms.shard.count, 'shard')}")
        session.details["merged"] = [str(contents.terms.shard) for contents in shards.values()]
        session.incomplete = True  # until every finding is filed
        ledger, gaps = Ledger(session), _gaps(shards)
        ledger.restore({place: it for contents in shards.values() for place, it in contents.results.items()})
        notes = [*gaps, *_unlike_machines(shards), *(note for ending in endings for note in ending.notes)]
        ledger.conclude({op for ending in endings for op in ending.planned}, notes)
        session.take_over(shards)
        whole = not gaps and not any(ending.out_of_time for ending in endings)
        _Merging(session, shards, terms, exactly=whole).run()
        session.incomplete = False
        session.shortfall = "a shard is missing, or did not finish" if gaps else ledger.shortfall(terms.cases)
    return session.report


class _Merging:
    """A counted sweep's cases are filed in the plan's order, as one process would have filed them.

    That process would have diagnosed nearly the same cases as the shards, knowing nearly the same. For the
    rest, the backend is asked if the merge is to be `exactly` that run and this machine has it.
    """

    def __init__(
        self, session: Session, shards: Mapping[Path, Contents], terms: SweepConfig, exactly: bool
    ) -> None:
        self._session, self._terms, self._exactly = session, terms, exactly
        self._refiling = Refiling(session.finding_set, shards)
        self._events = [(event, own) for own in shards.values() for event in _standing(own.events)]
        self._lacking = ""
        session.finding_set.diagnosis = partial(session.finding_set.diagnosis, steady=True)

    def run(self) -> None:
        refiling, in_order = self._refiling, self._terms.cases is not None
        for event, _ in () if in_order else self._events:
            refiling.file(event)
        self._events.sort(key=lambda pair: pair[0].place)
        for place, pairs in groupby(self._events, lambda pair: pair[0].place):
            events, owners = zip(*pairs, strict=True)
            if in_order:
                self._file(events[0], [event for event in events if isinstance(event, Diagnosed)])
            refiling.borrow(place, owners[0].results)
        refiling.finish()

    def _file(self, fault: Fault, diagnoses: list[Diagnosed]) -> None:
        refiling, finding_set = self._refiling, self._session.finding_set
        refiling.file(fault)
        while refiling.waits(fault.place):
            own = diagnoses.pop(0) if diagnoses else None
            # What shows by chance, or after other calls, may not show again in a new process.
            fickle = own and (own.finding.rate < 1 or own.finding.program.earlier or not own.finding.trigger)
            stands = fickle or (own and own.avoided == steering(finding_set, refiling.programs[fault.place]))
            if not stands and fault.exact and self._diagnose():
                continue
            if own is None:
                return
            refiling.file(own)

    def _diagnose(self) -> bool:
        if self._exactly and self._checker and not self._lacking:
            self._session.progress("diagnosing")
            seconds = Timetable(0, math.inf, self._checker.backend.lowers, counted=True).allowed(serious=True)
            with contextlib.suppress(OutOfTime):
                self._session.finding_set.diagnose_next(self._checker, seconds)
                return True
            self._lacking = "time ran out"
        if self._lacking:
            self._session.note(
                "One process would have diagnosed some cases that no shard did, or with other findings in "
                f"view. That could not be done here ({self._lacking}), so a finding may differ in detail."
            )
        return False

    @cached_property
    def _checker(self) -> Checker | None:
        session, stored = self._session, self._terms.backend
        try:
            spec, _ = as_stored(with_own_code(session.settings.backend, stored), stored)
            session.checkers.append(Checker(Worker(spec), session.deadline))
            here = Target.of(spec, session.checker.backend)
        except (UsageError, KeyError):  # the latter for a plug-in that is not installed
            self._lacking = f"{stored.name} is not usable here"
            return None
        if difference := self._terms.difference(self._terms.on(here)):
            self._lacking = f"they had {difference[0]}, and this has {difference[1]}"
        elif here.environment != stored.environment:
            self._lacking = "they ran on another kind of machine"
        return session.checker


def _load(runs: Sequence[Path]) -> dict[Path, Contents]:
    """By folder, in the order of the shards."""
    folders = {folder.resolve(): folder for run in runs for folder in _runs_in(run)}
    shards: dict[int, tuple[Path, Contents]] = {}
    for folder in folders.values():
        if (contents := journal.read(folder)) is None:
            raise UsageError(f"{folder} holds no finished case. Leave it out, or run that shard again.")
        first, stored = next(iter(shards.values()), (folder, contents))
        own, shard = stored.terms.shard, contents.terms.shard
        counts = (f"--shard {own}", f"--shard {shard}") if own.count != shard.count else None
        if difference := stored.terms.difference(contents.terms) or counts:
            raise UsageError(
                f"{first} has {difference[0]}, and {folder} has {difference[1]}, so they are not shards of "
                "one sweep. Run each with the same options and releases; `opvet diff` compares other runs."
            )
        if shard.index in shards:
            raise UsageError(
                f"{shards[shard.index][0]} and {folder} are both shard {shard}. "
                "Give each run a --shard of its own, and name it once."
            )
        shards[shard.index] = folder, contents
    return dict(shards[index] for index in sorted(shards))


def _runs_in(path: Path) -> list[Path]:
    """A run's folder, or the runs directly inside a folder, where CI puts downloaded artefacts."""
    folder = path.parent if path.is_file() and path.name in (REPORT_FILE, JOURNAL_FILE) else path
    if (folder / JOURNAL_FILE).exists():
        return [folder]
    inside = sorted(file.parent for file in folder.glob(f"*/{JOURNAL_FILE}"))
    if inside and not (folder / REPORT_FILE).exists():
        return inside
    problem = f"holds no {JOURNAL_FILE}" if path.exists() else "does not exist"
    raise UsageError(f"{path} {problem}. Name the whole folders that `opvet sweep --shard I/N` wrote.")


def _standing(events: Sequence[Fault | Diagnosed]) -> list[Fault | Diagnosed]:
    """Without the diagnoses that were cut short and, after --resume, done again."""
    last = {event.place: event for event in events}
    return [
        event
        for event in events
        if isinstance(event, Fault) or not event.cut_short or last[event.place] is event
    ]


def _gaps(shards: Mapping[Path, Contents]) -> list[str]:
    present = [contents.terms.shard for contents in shards.values()]
    every = (Shard(index + 1, present[0].count) for index in range(present[0].count))
    gaps = [
        f"Shard {contents.terms.shard} in {folder} did not finish. `opvet sweep --resume` carries it on."
        for folder, contents in shards.items()
        if not (contents.ending and contents.ending.complete)
    ]
    cases = next(iter(shards.values())).terms.cases
    if missing := [str(shard) for shard in every if shard not in present and any(shard.quotas(cases))]:
        gaps.append(f"The cases of {counted(len(missing), 'shard')} are missing: {', '.join(missing)}.")
    return gaps


def _unlike_machines(shards: Mapping[Path, Contents]) -> list[str]:
    first, *others = (contents.terms for contents in shards.values())
    return [
        f"Shard {terms.shard} ran with the {key} {value}; the report names that of shard {first.shard}."
        for terms in others
        for key, value in terms.backend.environment.items()
        if first.backend.environment.get(key) != value
    ]
