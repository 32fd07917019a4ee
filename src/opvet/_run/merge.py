"""`merge`: one run from the shards of a sweep. It needs no backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from .._errors import UsageError
from .._fleet import journal
from .._fleet.journal import JOURNAL_FILE, Contents, Diagnosed, Fault
from .._report.folder import REPORT_FILE
from .._report.record import Report
from .._report.text import counted
from .._sweep.deal import Shard
from .ledger import Ledger, Refiling
from .session import Session, Settings


def merge(runs: Sequence[Path], settings: Settings) -> Report:
    """Raises UsageError unless they are shards of one sweep. One that lacks some is `incomplete`."""
    shards = _load(runs, settings.out)
    terms = next(iter(shards.values())).terms
    endings = [contents.ending for contents in shards.values() if contents.ending]
    with Session(replace(settings, seed=terms.seed), "sweep", local=False) as session:
        session.target = terms.backend
        session.summary.append(f"merged from {len(shards)} of {counted(terms.shard.count, 'shard')}")
        session.details["merged"] = [str(contents.terms.shard) for contents in shards.values()]
        session.incomplete = True  # until every finding is filed
        ledger = Ledger(session)
        ledger.restore({place: it for contents in shards.values() for place, it in contents.results.items()})
        for folder in shards:
            session.caselog.take_over(folder)
        _refile(Refiling(session, shards), list(shards.values()), in_order=terms.cases is not None)
        gaps = _gaps(shards)
        notes = [*gaps, *_unlike_machines(shards), *(note for ending in endings for note in ending.notes)]
        ledger.conclude({op for ending in endings for op in ending.planned}, notes)
        session.incomplete = bool(gaps)
    return session.report


def _load(runs: Sequence[Path], out: Path | None) -> dict[Path, Contents]:
    """By folder, in the order of the shards."""
    folders = {folder.resolve(): folder for run in runs for folder in _runs_in(run)}
    if out and out.resolve() in folders:
        raise UsageError(f"--out {out} would replace one of the shards. Name another folder.")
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


def _refile(refiling: Refiling, shards: Sequence[Contents], in_order: bool) -> None:
    """A counted sweep's cases are filed in the plan's order, as one process would have filed them."""
    events = [(event, contents) for contents in shards for event in _standing(contents.events)]
    if not in_order:
        for event, _ in events:
            refiling.file(event)
    events.sort(key=lambda pair: pair[0].place)
    for place, pairs in groupby(events, lambda pair: pair[0].place):
        for event, contents in pairs:
            if in_order:
                refiling.file(event)
            own = contents.results
        refiling.borrow(place, own)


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
