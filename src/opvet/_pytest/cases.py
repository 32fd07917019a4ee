"""One test's run, and what it means to pytest."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from .. import _api
from .._errors import NoCases, UsageError
from .._known.entry import Entry
from .._known.reach import is_met
from .._known.reading import load
from .._known.state import EntryStatus
from .._program import GRADIENT
from .._report.conclusion import conclusion
from .._report.description import description_lines
from .._report.issue import headline
from .._report.record import Report
from .._report.saved import load_saved
from .._report.text import printable
from .._session.session import Session
from . import UNCHECKED

_SETTINGS = ("python", "ssh", "preload", "options", "time", "out", "known")


@dataclass(frozen=True, eq=False)
class Job:
    """A sweep of `ops`, a replay of `finding`, or a check of one known failure."""

    name: str
    keywords: Mapping[str, Any] = field(repr=False)
    ops: tuple[str, ...] = ()
    implied: bool = False  # nobody named its operators, so it is no mistake if they have no case
    finding: Path | None = None
    entry: Entry | None = field(default=None, repr=False)


class KnownFailure(pytest.fail.Exception):  # type: ignore[misc, name-defined]
    """The only failure that a known failure's xfail accepts."""


class OpvetCase:
    """The value of the fixture. `check` is all that is public."""

    def __init__(self, job: Job, request: pytest.FixtureRequest) -> None:
        self._job, self._request = job, request

    def __repr__(self) -> str:
        return f"<opvet case {self._job.name}>"

    def check(self) -> Report:
        """Run it. A new finding fails the test, and so does a known failure that is fixed."""
        __tracebackhide__ = True
        self._request.node.stash[UNCHECKED] = False
        try:
            report = self._run()
        except UsageError as error:
            if self._job.implied and isinstance(error, NoCases):
                pytest.skip(printable(str(error)))
            raise pytest.fail.Exception(printable(f"opvet: {error}"), pytrace=False) from None
        if report.state == "interrupted":
            raise KeyboardInterrupt
        if any(map(report._fails_on, report.findings)) and not self._job.entry:
            pytest.fail(_failure(report), pytrace=False)
        if entry := self._entry(report):
            return self._expect(entry, report)
        # Each has a test of its own.
        fixed = any(each["status"] == EntryStatus.FIXED for each in report.known)
        # An operator may have fewer cases than a test asks for, and a finding that is declined is skipped.
        excused = report.state == "finished" and not report.errors
        if (report.incomplete and not excused) or (report.exit_status == 1 and not fixed):
            pytest.fail(_failure(report), pytrace=False)
        if not report.checked_ops:
            reasons = "".join(f" {each['op']}: {each['reason']}." for each in report.not_checked[:1])
            pytest.skip(printable(f"{report.backend} checked nothing.{reasons}"))
        return report

    def _run(self) -> Report:
        job = self._job
        keywords = {**job.keywords, "out": self._folder()}
        if job.finding:
            return _api.replay(job.finding, **keywords)
        if job.entry is None:
            return _api.sweep(ops=job.ops, **keywords)
        report = _recall(job.entry, keywords)
        if (self._entry(report) or {}).get("status") != EntryStatus.NOT_CHECKED:
            return report
        joined = ["graph"] if any(len(way.ops) > 1 for way in job.entry.trigger.ways) else []
        ops = [op for op in job.entry.trigger.operators if op != GRADIENT]
        return _api.sweep(ops=[*ops, *joined], **keywords)

    def _folder(self) -> Path:
        if (out := self._job.keywords.get("out")) is None:
            return Path(self._request.getfixturevalue("tmp_path"), "opvet")
        node = self._request.node
        name = re.sub(r"[^A-Za-z0-9_.]+", "-", node.name)[:100].strip("-")
        return Path(out, f"{name}-{zlib.crc32(node.nodeid.encode()):08x}")

    def _entry(self, report: Report) -> Mapping[str, Any] | None:
        """The known failure that this test stands for."""
        if self._job.entry:
            return next(each for each in report.known if each["name"] == self._job.entry.name)
        if self._job.finding is None:
            return None
        saved = load_saved(self._job.finding).findings[0]
        wanted = EntryStatus.FAILING if report.findings else EntryStatus.FIXED
        listed = {each["name"]: each for each in report.known if each["status"] == wanted}
        entries = (
            [each for each in load(self._job.keywords["known"]) if each.name in listed] if listed else []
        )
        covering = (each for each in entries if is_met(each.bound().trigger, saved.program))
        return next((listed[each.name] for each in covering), None)

    def _expect(self, entry: Mapping[str, Any], report: Report) -> Report:
        __tracebackhide__ = True
        status, place = entry["status"], f"{self._job.keywords['known']}, line {entry['line']}"
        reason = printable(f"{entry['reason'] or 'known failure'} ({place}: {entry['detail']})")
        if status not in (EntryStatus.FAILING, EntryStatus.FIXED):
            pytest.skip(f"{status}: {reason}")
        self._request.applymarker(pytest.mark.xfail(strict=True, raises=KnownFailure, reason=reason))
        if status == EntryStatus.FAILING:
            raise KnownFailure(reason, pytrace=False)
        return report


def _recall(entry: Entry, keywords: Mapping[str, Any]) -> Report:
    """Run the stored cases of an entry's operators, and nothing else."""
    backend = keywords.get("backend") or _api.default_backend(keywords.get("like"))
    settings = _api.settings_of(backend, **{key: keywords[key] for key in _SETTINGS if key in keywords})
    with Session(settings, "replay") as session:
        session.recall(lambda: entry.trigger.operators)
    return session.report


def _failure(report: Report) -> str:
    lines = []
    for finding in filter(report._fails_on, report.findings):
        lines.append(f"{finding.verdict.upper()} {headline(finding)} on {report.backend} ({finding.id})")
        lines += [f"  {line}" for line in description_lines(finding, report)]
    return "\n".join(map(printable, [*lines, *report.notes, conclusion(report)]))
