"""A sweep's finished cases and diagnoses, appended to a file as they come. docs/ci.md has the format."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from .._cases.case import CaseKind
from .._diagnose.finding import Finding, Part
from .._errors import UsageError, first_line
from .._judge import Outcome, Verdict
from .._judge.outcome import Doubt
from .._program import Program, store
from .._program.store import typed
from .._report.atomic import replace_file
from .codec import decoded, encoded
from .config import SweepConfig

FORMAT = 1
JOURNAL_FILE = "journal.jsonl"
_OPENING = b'{"opvet journal":'
_OUT_OF_PLAN = 1 << 40  # taken from the places of an earlier plan, which makes them negative
_SYNC_SECONDS = 10.0  # what a power cut may cost; a killed process loses nothing


@dataclass(frozen=True)
class CaseResult:
    """What became of a case in the plan. Many cases have the same result, so each is written once."""

    verdict: Verdict | None = None  # None if it was skipped, or held no valid case
    ops: tuple[str, ...] = ()
    kind: CaseKind = CaseKind.PLAIN
    reason: str = ""  # for which it was not judged, or skipped
    precision: tuple[str, ...] = ()
    moved: bool = False  # a neighbour of the planned case was run in its place
    doubt: Doubt | None = None  # why it is undecided


@dataclass(frozen=True, eq=False)
class Fault:
    """A case that failed."""

    place: int  # negative for a case that is not the plan's, such as that of a known failure
    case: str  # as `store.to_text` gives it
    outcome: Outcome
    exact: bool = True  # False if other values stand in for private or very many ones


@dataclass(frozen=True, eq=False)
class Diagnosed:
    """What the diagnosis of one case gave, before it was merged with the other findings."""

    place: int
    finding: Finding
    avoided: tuple[str, ...] = ()  # the triggers of other findings, which the shrinker kept away from
    cut_short: bool = False  # by the end of the run


@dataclass(frozen=True, eq=False)
class Triaged:
    """What the triage of one case gave."""

    place: int
    part: Part
    cause: str = ""


@dataclass(frozen=True)
class Ending:
    """How a run ended. It is the journal's last line, unless the run is resumed."""

    complete: bool
    out_of_time: bool  # which is how a timed sweep ends
    planned: tuple[str, ...]  # the operators that the plan has cases for
    notes: tuple[str, ...]


@dataclass
class Contents:
    """All that a journal holds."""

    config: SweepConfig
    results: dict[int, CaseResult] = field(default_factory=dict)  # by place
    conditions: list[tuple[str, ...]] = field(default_factory=list)  # of each case that met a new pair
    events: list[Fault | Diagnosed] = field(default_factory=list)
    triaged: dict[int, Triaged] = field(default_factory=dict)  # by place
    loosened: dict[str, str] = field(default_factory=dict)  # a note for each trigger that proved too wide
    ending: Ending | None = None  # None if the run was killed, or still goes on
    numbered: list[CaseResult] = field(default_factory=list)  # each distinct result, in the file's order
    size: int = 0  # in bytes, without an unfinished last line

    @property
    def carried_over(self) -> int:
        """How many of its cases an earlier plan made."""
        return sum(bool(result.verdict) for place, result in self.results.items() if place < 0)


def read(folder: Path) -> Contents | None:
    """Read a run's journal. None if there is none, or it has no whole line. Raises UsageError."""
    path = folder / JOURNAL_FILE
    if not os.path.lexists(path):
        return None
    _require_ours(path)
    with store.reading(path), path.open("rb") as file:
        first = file.readline()
        if not first.endswith(b"\n"):
            return None
        head = json.loads(first)
        if typed(head["opvet journal"], int) > FORMAT:
            raise UsageError(f"{path} is in a later format than this opvet reads. Upgrade opvet.")
        contents = Contents(decoded(head["terms"], SweepConfig), size=len(first))
        for line in file:
            if line.endswith(b"\n"):
                _read_line(typed(json.loads(line), dict), contents)
                contents.size += len(line)
        return contents


def carry_over(folder: Path, earlier: Contents, config: SweepConfig) -> Contents:
    """Rewrite a journal for another plan. Its cases and diagnoses stay, but hold no place in the new one."""
    path = folder / JOURNAL_FILE
    with store.reading(path):
        lines = [json.loads(line) for line in path.read_bytes()[: earlier.size].splitlines()[1:]]
        for line in lines:
            for row in line.get("cases", ()):
                row[0] -= _OUT_OF_PLAN
            for event in (*line.get("faults", ()), *filter(None, map(line.get, ("diagnosed", "triaged")))):
                event["place"] -= _OUT_OF_PLAN
        replace_file(path, b"".join(map(_line, [_head(config), *lines])))
    rewritten = read(folder)
    assert rewritten
    return rewritten


def program_of(fault: Fault) -> Program:
    """Parse a fault's case. Call it inside `store.reading`."""
    return decoded(fault.case, Program)


def _read_line(line: dict[str, Any], contents: Contents) -> None:
    contents.numbered += [decoded(entry, CaseResult) for entry in line.get("results", ())]
    for place, number in line.get("cases", ()):
        contents.results[typed(place, int)] = contents.numbered[number]
    contents.conditions += [store.all_typed(entry, str) for entry in line.get("conditions", ())]
    contents.events += [decoded(entry, Fault) for entry in line.get("faults", ())]
    if "diagnosed" in line:
        contents.events.append(decoded(line["diagnosed"], Diagnosed))
    if "triaged" in line:
        triaged = decoded(line["triaged"], Triaged)
        contents.triaged[triaged.place] = triaged
    contents.loosened |= decoded(line.get("loosened", {}), dict[str, str])
    contents.ending = decoded(line["ending"], Ending) if "ending" in line else None


def _require_ours(path: Path) -> None:
    with store.reading(path):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                if _OPENING.startswith(file.read(len(_OPENING))):
                    return
    raise UsageError(f"{path} is no journal that opvet wrote, and is left alone. Name another folder.")


class Journal:
    """Writes a journal, from any thread. The folder is not touched until a case is checked or the run ends.

    If writing fails, the run goes on without it, and `problem` says so.
    """

    def __init__(self, folder: Path, earlier: Contents | None) -> None:
        """Append to `earlier`, or replace the folder's journal. Raises UsageError if that is not opvet's."""
        self.problem = ""
        self._path = folder.absolute() / JOURNAL_FILE
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._stopped = False  # for good, as a later line might refer to the one that is missing
        self._unwritten: list[bytes] = []
        self._numbers = {result: number for number, result in enumerate(earlier.numbered if earlier else ())}
        self._kept = earlier.size if earlier else 0
        self._synced = time.monotonic()
        if os.path.lexists(self._path):
            _require_ours(self._path)

    def follow(self, rewritten: Contents) -> None:
        """Append to what `carry_over` made of the earlier journal."""
        self._kept = rewritten.size

    def begin(self, config: SweepConfig) -> None:
        if not self._kept:
            self._unwritten.append(_line(_head(config)))

    def add_cases(
        self,
        cases: Sequence[tuple[int, CaseResult]],
        faults: Sequence[Fault] = (),
        conditions: Sequence[tuple[str, ...]] = (),
    ) -> None:
        """Write places in the plan with their results, in one line, so that a kill keeps all or none."""
        with self._writing() as line:
            rows = line["cases"] = []
            for place, result in cases:
                if (number := self._numbers.get(result)) is None:
                    number = self._numbers[result] = len(self._numbers)
                    line.setdefault("results", []).append(encoded(result))
                rows.append((place, number))
            if conditions:
                line["conditions"] = conditions
            if faults:
                line["faults"] = [encoded(fault) for fault in faults]
            if self._file is None and any(result.verdict for _, result in cases):
                self._open()

    def add_diagnosed(self, diagnosed: Diagnosed) -> None:
        with self._writing() as line:
            line["diagnosed"] = encoded(diagnosed)

    def add_triaged(self, triaged: Triaged) -> None:
        with self._writing() as line:
            line["triaged"] = encoded(triaged)

    def add_loosened(self, finding: str, note: str) -> None:
        with self._writing() as line:
            line["loosened"] = {finding: note}

    def end(self, ending: Ending) -> None:
        with self._writing() as line:
            line["ending"] = encoded(ending)
            if self._file is None:
                self._open()  # or an earlier run's journal would pass for this one's

    def close(self) -> None:
        with self._lock:
            self._stopped = True
            if self._file:
                self._file.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[dict[str, Any]]:
        line: dict[str, Any] = {}
        with self._lock:
            try:
                yield line
                if not self._stopped:
                    self._unwritten.append(_line(line))
                    self._flush()
            except KeyboardInterrupt:
                self._stopped = True
                raise
            except Exception as error:
                self._stopped = True
                self.problem = self.problem or (
                    f"The journal ends early ({first_line(error)}), so --resume would repeat the cases "
                    "after that, and a merge would lack them."
                )

    def _open(self) -> None:
        if self._stopped:
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("ab", buffering=0)
        self._file.truncate(self._kept)

    def _flush(self) -> None:
        if self._file is None and self._kept:
            self._open()
        if self._file is None:
            return
        data = memoryview(b"".join(self._unwritten))
        self._unwritten.clear()
        while data:
            data = data[self._file.write(data) :]
        if time.monotonic() > self._synced + _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()


def _head(config: SweepConfig) -> dict[str, Any]:
    return {"opvet journal": FORMAT, "terms": encoded(config)}


def _line(document: dict[str, Any]) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"
