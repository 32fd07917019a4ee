"""The report of a run as plain data. Both classes are public, and mirror `report.json`."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .._version import __version__

FORMAT = 1
JUDGED = ("ok", "imprecise", "wrong", "crash")  # the verdicts of cases that count as checked
_OPS_NAMED = 4


class RunState(str, enum.Enum):
    """The values of `Report.state`."""

    RUNNING = "running"
    FINISHED = "finished"
    OUT_OF_TIME = "out of time"
    INTERRUPTED = "interrupted"
    BACKEND_LOST = "backend lost"
    FAILED = "failed"


@dataclass(frozen=True, kw_only=True)
class FindingRecord:
    """One fault. Paths are relative to `Report.folder`, and empty if the files could not be written."""

    id: str
    verdict: str  # "wrong", "crash" or "imprecise"
    stage: str = "runtime"  # what is at fault: "runtime", "export" or "precision"
    ops: tuple[str, ...]  # of the smallest failing program
    also_in: tuple[str, ...] = ()  # further operators in which the same fault shows
    nodes: tuple[str, ...]  # in the user's model
    source: tuple[str, ...] = ()  # of a faulty export: the source's modules and lines, or its nodes
    trigger: str  # empty if there was no time to look for it
    pattern: str
    elements: int  # in the inputs and constants of the smallest failing program
    folder: str
    repro: str
    symptom: str
    reason: str
    case: tuple[str, ...]  # the smallest failing program, a line for each call
    expected: str  # a few of the values that should have come
    actual: str  # and those that came in their place
    neighbour: str  # the nearest case that passes
    switch: Mapping[str, str]  # the options that cure it
    control: str  # how the same case fares in float32
    rate: float  # the share of runs that fail
    cases: int  # how many checked cases met it
    needs_earlier_calls: bool = False  # whether it shows only after other calls
    shrunk: bool
    reaches_output: bool | None  # for a model, on the inputs used; None if unknown
    private: bool  # whether its files hold values from the user's model or inputs
    notes: tuple[str, ...]
    known: bool = False  # whether a known failure covers it, so that it does not fail the run
    cause: str = ""  # one that shows in many operators, if an experiment has told it
    # Other cases of the same fault, each with its own trigger and repro. `nodes` and `cases` include theirs.
    variants: tuple[FindingRecord, ...] = ()
    link: str = ""  # of a variant: the evidence that it is the same fault

    @property
    def _subject(self) -> str:
        """Its operators, as a part of a sentence."""
        return (
            " + ".join(self.ops) if len(self.ops) <= _OPS_NAMED else f"a graph of {len(self.ops)} operators"
        )


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a run checked and found."""

    folder: Path
    command: str
    backend: str
    versions: Mapping[str, str]
    environment: Mapping[str, str]
    options: Mapping[str, str]
    preloads: tuple[str, ...]
    precision: tuple[str, ...]  # the narrower types that the backend said it computes in
    counts: Mapping[str, int]  # cases by verdict
    checked_ops: tuple[str, ...]
    not_checked: tuple[Mapping[str, Any], ...]  # each has "op", "verdict", "reason" and "cases"
    findings: tuple[FindingRecord, ...]
    summary: tuple[str, ...]
    notes: tuple[str, ...]
    seed: int
    strict: bool
    seconds: float
    state: str  # "running", "finished", "out of time", "interrupted", "backend lost" or "failed"
    incomplete: bool  # whether it stopped short of what it was asked to check
    ssh: str = ""  # the host that the backend ran on; empty for this machine
    shortfall: str = ""  # what is missing then, if `state` does not say
    errors: tuple[Mapping[str, Any], ...] = ()  # of opvet's own, after which the run went on
    details: Mapping[str, Any] = field(default_factory=dict)  # a command's own sections
    known: tuple[Mapping[str, Any], ...] = ()  # each has "name", "line", "reason", "status" and "detail"
    _unexcused: Mapping[str, int] | None = field(default=None, repr=False)  # `counts`, less the known
    _exemptions: str = field(default="", repr=False)  # see `Session.exemptions`
    _gaps: tuple[str, ...] = field(default=(), repr=False)  # the lines of `summary` on what was not checked
    _precision_in_words: tuple[str, ...] = field(default=(), repr=False)
    _python: str = field(default="", repr=False)  # the backend's interpreter, if it is not opvet's own
    _operators: tuple[Path, ...] = field(default=(), repr=False)  # the files given to --operators
    _ruling: tuple[int, str] | None = field(default=None, repr=False)  # see `Session.ruling`

    @property
    def exit_status(self) -> int:
        """0: checked, and nothing wrong. 1: something is wrong. 3: neither can be said."""
        if self.state == RunState.FAILED:
            return self._ruling[0] if self._ruling else 3
        if self._ruling:
            return self._ruling[0] or (3 if self.incomplete else 0)
        counts = self.counts if self._unexcused is None else self._unexcused
        if any(map(self._fails_on, self.findings)) or any(counts.get(verdict) for verdict in self._failing):
            return 1
        if self.strict and any(entry["status"] == "fixed" for entry in self.known):
            return 1
        judged = any(self.counts[verdict] for verdict in JUDGED)
        return 3 if self.incomplete or not judged else 0

    @property
    def _failing(self) -> tuple[str, ...]:
        return ("wrong", "crash", "imprecise") if self.strict else ("wrong", "crash")

    def _fails_on(self, finding: FindingRecord) -> bool:
        return finding.verdict in self._failing and not finding.known

    @property
    def ok(self) -> bool:
        """Whether all that was asked for was checked, and nothing was wrong."""
        return self.exit_status == 0


def as_json(report: Report) -> dict[str, Any]:
    """The contents of `report.json`."""
    fixed = {
        "format": FORMAT,
        "opvet": __version__,
        "command": report.command,
        "backend": {
            "name": report.backend,
            "versions": report.versions,
            "environment": report.environment,
            "options": report.options,
            "preloads": report.preloads,
            "ssh": report.ssh,
            "precision": report.precision,
        },
        "seed": report.seed,
        "strict": report.strict,
        "seconds": round(report.seconds, 2),
        "state": report.state,
        "incomplete": report.incomplete,
        "shortfall": report.shortfall,
        "exit_status": report.exit_status,
        "counts": report.counts,
        "findings": [asdict(finding) for finding in report.findings],
        "known": report.known,
        "summary": report.summary,
        "notes": report.notes,
        "errors": report.errors,
        "checked_ops": report.checked_ops,
        "not_checked": report.not_checked,
    }
    return fixed | {key: value for key, value in report.details.items() if key not in fixed}
