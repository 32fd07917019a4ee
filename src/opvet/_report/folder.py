"""A run's folder. Nothing in it is replaced or removed unless an earlier run says that it wrote it."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import secrets
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from .._diagnose.finding import Finding
from .._diagnose.grouping import also_in, groups
from .._diagnose.harm import harm
from .._errors import UsageError, first_line
from .._program import store
from .atomic import replace_file
from .bundle import record_of, write_bundle
from .caselog import CASES_FILE
from .log import LOG_FILE
from .page import PAGE_FILE
from .record import FORMAT, FindingRecord, Report, as_json
from .stored import FINDING_FILE, listed_files, save_facts
from .target import Target
from .writable import Output, require_writable_folder

REPORT_FILE = "report.json"
_LOCK_FILE = ".opvet.lock"
_OWN_NAMES = (REPORT_FILE, PAGE_FILE, CASES_FILE, LOG_FILE, "journal.jsonl", "findings")
VARIANTS = "variants"  # the folder, inside a finding's, that holds those of its variants
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.+-]*"
_FINDING_FOLDER = re.compile(rf"findings/{_NAME}(/{VARIANTS}/{_NAME})?")


def finding_folders(run: Path) -> list[Path]:
    """The folders of a run's findings and their variants.

    Raises UsageError if the run has no report, or that points elsewhere.
    """
    with store.reading(run / REPORT_FILE):
        report = store.read_document(run / REPORT_FILE, FORMAT)
        store.typed(report["opvet"], str)
        listed = (each for finding in report["findings"] for each in (finding, *finding.get("variants", ())))
        names = [each["folder"] for each in listed if each["folder"]]
        for name in names:
            if not _FINDING_FOLDER.fullmatch(name) or (run / name).resolve() != run.resolve() / name:
                raise ValueError(f"{name!r} lies outside the run's folder")
        return [run / name for name in dict.fromkeys(names)]


def with_variants(folder: Path) -> list[Path]:
    """A finding's folder, and then those of its variants. No link is followed."""
    inside = sorted(file.parent for file in folder.glob(f"{VARIANTS}/*/{FINDING_FILE}"))
    return [folder, *(each for each in inside if not (each.is_symlink() or each.parent.is_symlink()))]


def stored_files(folder: Path) -> Iterator[Path]:
    """All that opvet wrote in a run's folder, or in a finding's."""
    findings = with_variants(folder)
    if not (folder / FINDING_FILE).exists():
        yield from (folder / name for name in _OWN_NAMES)
        findings = finding_folders(folder) if os.path.lexists(folder / REPORT_FILE) else []
    yield from (finding / name for finding in findings for name in listed_files(finding))


class RunFolder:
    """Writes a run's files. An earlier run's stay until there is something to write. Not thread-safe."""

    def __init__(self, out: Path | None, command: str) -> None:
        unique = f"{time.strftime('%Y%m%d-%H%M%S')}-{command}-{secrets.token_hex(2)}"
        self.path = out or Path("opvet-runs", unique)
        self.root = self.path.absolute()  # a model's own code may change the working directory
        self._is_named = out is not None  # otherwise no other run has its name
        self._stale: list[Path] = []
        self._places: dict[str, Path] = {}
        self._written: dict[str, tuple[Finding, FindingRecord]] = {}
        self._unwritten: set[str] = set()  # tried once more at the end, when there may be room

    @contextlib.contextmanager
    def claimed(self) -> Iterator[list[Output]]:
        """Keeps other runs out, and gives the files that this one may replace. Raises UsageError."""
        require_writable_folder(self.root, f"the run's folder {self.path}", "Name another with --out.")
        with self._locked() if self._is_named else contextlib.nullcontext():
            self._stale = self._earlier_findings()
            yield [Output("--out", path) for path in stored_files(self.path)]

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        made = [folder for folder in (self.root, *self.root.parents) if not os.path.lexists(folder)]
        lock = filelock.FileLock(self.root / _LOCK_FILE, 0, thread_local=False)
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(
                f"Another run is still writing to {self.path}. Wait for it, or name another --out."
            ) from None
        except (OSError, NotImplementedError):  # some network file systems have no locks
            pass
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                (self.root / _LOCK_FILE).unlink()
            lock.release()
            with contextlib.suppress(OSError):  # a run that wrote nothing leaves nothing
                for folder in made:
                    folder.rmdir()

    def is_behind(self, findings: Sequence[Finding]) -> bool:
        """Whether the findings' files need writing again. New counts and nodes alone can wait."""
        written = {key: _essence(finding) for key, (finding, _) in self._written.items()}
        return written != {finding.id: _essence(finding) for finding in findings}

    def write_findings(
        self, findings: Sequence[Finding], target: Target, last: bool, known: Collection[str] = ()
    ) -> tuple[FindingRecord, ...]:
        """Make the folder hold these findings and no others. Gives a record for each fault, the worst first.

        Those whose ids are `known` are not grouped with the others.
        """
        _remove(self._stale)
        self._stale = []
        before, records = set(self._places.values()), []
        for lead, *variants in sorted(groups(findings, known), key=harm):
            own = self._kept(lead, target, last, self.root / "findings", also_in([lead, *variants]))
            inside = self._places[lead.id] / VARIANTS if lead.id in self._places else self.root / "findings"
            others = [self._kept(each, target, last, inside, also_in([each])) for each in variants]
            records.append(_with_variants(own, others))
        for key in {*self._written, *self._places} - {finding.id for finding in findings}:
            self._places.pop(key, None)
            self._written.pop(key, None)
        _remove(before - set(self._places.values()))
        return tuple(records)

    def write_report(self, report: Report) -> None:
        """Write `report.json`. Raises OSError."""
        text = json.dumps(_strict(as_json(report)), indent=2, allow_nan=False) + "\n"
        replace_file(self.root / REPORT_FILE, text.encode())

    def _earlier_findings(self) -> list[Path]:
        if (self.root / FINDING_FILE).exists():
            raise UsageError(
                f"{self.path} is a finding's folder, and no place for a run. Name another --out."
            )
        findings = self.root / "findings"
        if findings.is_symlink() or findings.is_file():
            raise UsageError(f"{self.path} holds a 'findings' that opvet did not write. Name another --out.")
        if not os.path.lexists(self.root / REPORT_FILE):
            return []
        try:
            return finding_folders(self.root)
        except UsageError as error:
            raise UsageError(
                f"{self.path} holds a {REPORT_FILE} that this opvet did not write, and will not replace. "
                "Name another folder with --out."
            ) from error

    def _kept(
        self, finding: Finding, target: Target, last: bool, parent: Path, others: tuple[str, ...]
    ) -> FindingRecord:
        """Bring a finding's folder in `parent` up to date. `others` are the operators that it is also in."""
        written, record = self._written.get(finding.id, (None, None))
        place = self._places.get(finding.id)
        moved = place is not None and place.parent != parent
        retry = last and finding.id in self._unwritten
        if (
            not (written and record)
            or retry
            or moved
            or _essence(written) != _essence(finding)
            or record.also_in != others
        ):
            record = self._write_finding(finding, target, parent, others)
            self._written[finding.id] = finding, record
        elif last and vars(written) != vars(finding) and place:
            with contextlib.suppress(OSError):  # the report has the new figures all the same
                save_facts(finding, target, place, listed_files(place))
        now = {key: getattr(finding, key) for key in ("cases", "nodes", "reaches_output", "link")}
        return replace(record, **now)

    def _write_finding(
        self, finding: Finding, target: Target, parent: Path, others: tuple[str, ...]
    ) -> FindingRecord:
        """The old files are replaced only once all new ones are written, so a full disk loses none."""
        record = replace(record_of(finding), also_in=others)
        earlier = self._written.get(finding.id, (None, None))[1]
        try:
            folder = self._places.get(finding.id)
            if folder is None or folder.parent != parent:
                folder = self._new_folder(finding.id, parent)
                self._places.setdefault(finding.id, folder)
            with tempfile.TemporaryDirectory(prefix=".draft-", dir=self.root) as draft:
                placed = replace(record, folder=folder.relative_to(self.root).as_posix())
                written = write_bundle(finding, placed, target, Path(draft))
                _move_in(Path(draft), folder)
            self._places[finding.id] = folder
            self._unwritten.discard(finding.id)
            return written
        except Exception as error:  # the finding stays in the report, and the run goes on
            self._unwritten.add(finding.id)
            lost = f"Its files could not be written: {first_line(error)}."
            if earlier and earlier.folder:
                record = replace(record, folder=earlier.folder, repro=earlier.repro)
                lost += " Those in its folder are of an earlier stage of its diagnosis."
            return replace(record, notes=(*record.notes, lost))

    def _new_folder(self, finding_id: str, parent: Path) -> Path:
        stem = re.sub(r"[^A-Za-z0-9_+-]", "_", finding_id).lstrip("+-")[:120] or "finding"
        folder, attempt = parent / stem, 1
        while os.path.lexists(folder):  # someone's own files are in it
            attempt += 1
            folder = folder.with_name(f"{stem}.{attempt}")
        folder.mkdir(parents=True)
        return folder


def _with_variants(lead: FindingRecord, variants: Sequence[FindingRecord]) -> FindingRecord:
    every = [lead, *variants]
    reaches = {each.reaches_output for each in every}
    return replace(
        lead,
        variants=tuple(variants),
        link="",
        cases=sum(each.cases for each in every),
        nodes=tuple(dict.fromkeys(node for each in every for node in each.nodes)),
        reaches_output=True if True in reaches else None if None in reaches else False,
        private=any(each.private for each in every),
    )


def _essence(finding: Finding) -> tuple[object, ...]:
    passing = ("cases", "nodes", "reaches_output", "first_seen", "also_seen", "step", "part", "link")
    return tuple(value for key, value in vars(finding).items() if key not in passing)


def _move_in(draft: Path, folder: Path) -> None:
    old, new = listed_files(folder), {file.name for file in draft.iterdir()}
    for name in sorted(new, key=lambda name: name != FINDING_FILE):  # first, as it says what is ours
        (draft / name).replace(folder / name)
    for name in set(old) - new:
        (folder / name).unlink(missing_ok=True)


def _empty(folder: Path) -> None:
    for name in listed_files(folder):
        with contextlib.suppress(OSError):
            (folder / name).unlink()


def _remove(folders: Collection[Path]) -> None:
    for folder in sorted(folders, key=lambda folder: -len(folder.parts)):  # variants before their findings
        _empty(folder)
        with contextlib.suppress(OSError):  # what someone else put there stays
            folder.rmdir()
            folder.parent.rmdir()


def _strict(value: Any) -> Any:
    """`value` in the types that every JSON parser reads."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_strict(item) for item in (value if isinstance(value, list | tuple) else sorted(value))]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, str | int) else str(value)
