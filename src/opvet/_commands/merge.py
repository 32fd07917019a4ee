"""`merge`: one run from the shards of a sweep."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

from .._backends import Worker
from .._backends.check import Checker, OutOfTime
from .._cases.shards import Shard
from .._diagnose.budget import Pace
from .._diagnose.queue import DiagnosisQueue, nearby_triggers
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
from .sweep.journal_replay import JournalReplay
from .sweep.stats import SweepStats


def merge(runs: Sequence[Path], settings: Settings) -> Report:
    """Make one run of the shards of a sweep. It is `incomplete` if a shard is missing or unfinished.

    A backend without a name stands for that of the shards. Raises UsageError for runs of different sweeps.
    """
    shards = _load(runs)
    config = next(iter(shards.values())).config
    endings = [contents.ending for contents in shards.values() if contents.ending]
    name, _, device = config.backend.name.partition(":")
    backend = (
        settings.backend if settings.backend.name else replace(settings.backend, name=name, device=device)
    )
    reads = (path for folder in shards for path in stored_files(folder))
    settings = replace(settings, backend=backend, seed=config.seed, reads=reads)
    with Session(settings, "sweep", local=False, open_ended=True, interrupts=False) as session:
        session.target = config.backend
        session.summary.append(f"merged from {len(shards)} of {counted(config.shard.count, 'shard')}")
        session.details["merged"] = [str(contents.config.shard) for contents in shards.values()]
        session.incomplete = True  # until every finding is filed
        stats, gaps = SweepStats(session), _gaps(shards)
        stats.restore(
            {place: it for contents in shards.values() for place, it in contents.results.items()},
            (own for contents in shards.values() for own in contents.conditions),
        )
        notes = [*gaps, *_unlike_machines(shards), *(note for ending in endings for note in ending.notes)]
        stats.conclude({op for ending in endings for op in ending.planned}, notes)
        session.take_over(shards)
        whole = not gaps and not any(ending.out_of_time for ending in endings)
        _Merging(session, shards, config, exactly=whole).run()
        session.incomplete = False
        session.shortfall = "a shard is missing, or did not finish" if gaps else stats.shortfall(config.cases)
    return session.report


class _Merging:
    """A counted sweep's cases are filed in the plan's order, as one process would have filed them.

    The shards' diagnoses are used where that process would have made the same ones. The other cases are
    diagnosed again, if the merge is to be `exactly` that run and the shards' backend is usable here.
    """

    def __init__(
        self, session: Session, shards: Mapping[Path, Contents], config: SweepConfig, exactly: bool
    ) -> None:
        self._session, self._config, self._exactly = session, config, exactly
        self._replay = JournalReplay(session.finding_set, shards)
        self._events = [(event, own) for own in shards.values() for event in _current(own.events)]
        self._obstacle = ""
        self._queue = DiagnosisQueue(session, Pace.REPEATABLE)

    def run(self) -> None:
        replay, in_order = self._replay, self._config.cases is not None
        for event, _ in () if in_order else self._events:
            replay.file(event)
        self._events.sort(key=lambda pair: pair[0].place)
        for place, pairs in groupby(self._events, lambda pair: pair[0].place):
            events, owners = zip(*pairs, strict=True)
            if in_order:
                self._file(events[0], [event for event in events if isinstance(event, Diagnosed)])
            replay.borrow(place, owners[0].results)
        replay.finish()

    def _file(self, fault: Fault, diagnoses: list[Diagnosed]) -> None:
        replay, finding_set = self._replay, self._session.finding_set
        replay.file(fault)
        while replay.waits(fault.place):
            own = diagnoses.pop(0) if diagnoses else None
            # What shows by chance, or after other calls, may not show again in a new process.
            unrepeatable = own and (
                own.finding.rate < 1 or own.finding.program.earlier or not own.finding.trigger
            )
            stands = unrepeatable or (
                own and own.avoided == nearby_triggers(finding_set, replay.programs[fault.place])
            )
            if not stands and fault.exact and self._diagnose():
                continue
            if own is None:
                return
            replay.file(own)

    def _diagnose(self) -> bool:
        if self._exactly and self._checker and not self._obstacle:
            with contextlib.suppress(OutOfTime):
                return self._queue.diagnose_next(self._checker)
            self._obstacle = "time ran out"
        if self._obstacle:
            self._session.note(
                "One process would have diagnosed some cases that no shard did, or with other findings in "
                f"view. That could not be done here ({self._obstacle}), so a finding may differ in detail."
            )
        return False

    @cached_property
    def _checker(self) -> Checker | None:
        session, stored = self._session, self._config.backend
        try:
            spec, _ = as_stored(with_own_code(session.settings.backend, stored), stored)
            session.checkers.append(Checker(Worker(spec), session.deadline))
            here = Target.of(spec, session.checker.backend)
        except (UsageError, KeyError):  # the latter for a plug-in that is not installed
            self._obstacle = f"{stored.name} is not usable here"
            return None
        if difference := self._config.difference(self._config.on(here)):
            self._obstacle = f"they had {difference[0]}, and this has {difference[1]}"
        elif here.environment != stored.environment:
            self._obstacle = "they ran on another kind of machine"
        return session.checker


def _load(runs: Sequence[Path]) -> dict[Path, Contents]:
    """The journals by folder, in the order of the shards."""
    folders = {folder.resolve(): folder for run in runs for folder in _runs_in(run)}
    shards: dict[int, tuple[Path, Contents]] = {}
    for folder in folders.values():
        if (contents := journal.read(folder)) is None:
            raise UsageError(f"{folder} holds no finished case. Leave it out, or run that shard again.")
        first, stored = next(iter(shards.values()), (folder, contents))
        own, shard = stored.config.shard, contents.config.shard
        counts = (f"--shard {own}", f"--shard {shard}") if own.count != shard.count else None
        if difference := stored.config.difference(contents.config) or counts:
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


def _current(events: Sequence[Fault | Diagnosed]) -> list[Fault | Diagnosed]:
    """The events without the diagnoses that were cut short and, after --resume, done again."""
    last = {event.place: event for event in events}
    return [
        event
        for event in events
        if isinstance(event, Fault) or not event.cut_short or last[event.place] is event
    ]


def _gaps(shards: Mapping[Path, Contents]) -> list[str]:
    present = [contents.config.shard for contents in shards.values()]
    every = (Shard(index + 1, present[0].count) for index in range(present[0].count))
    gaps = [
        f"Shard {contents.config.shard} in {folder} did not finish. `opvet sweep --resume` carries it on."
        for folder, contents in shards.items()
        if not (contents.ending and contents.ending.complete)
    ]
    cases = next(iter(shards.values())).config.cases
    if missing := [str(shard) for shard in every if shard not in present and any(shard.quotas(cases))]:
        gaps.append(f"The cases of {counted(len(missing), 'shard')} are missing: {', '.join(missing)}.")
    return gaps


def _unlike_machines(shards: Mapping[Path, Contents]) -> list[str]:
    first, *others = (contents.config for contents in shards.values())
    return [
        f"Shard {config.shard} ran with the {key} {value}; the report names that of shard {first.shard}."
        for config in others
        for key, value in config.backend.environment.items()
        if first.backend.environment.get(key) != value
    ]
