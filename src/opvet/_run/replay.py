"""Saved findings, run again."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from .._backends import BackendSpec
from .._check import Checker
from .._errors import UsageError
from .._finding import Finding
from .._judge import Outcome
from .._program import store
from .._report.folder import REPORT_FILE, finding_folders
from .._report.record import FORMAT, Report
from .._report.stored import FINDING_FILE, load_finding, read_target
from .._report.target import Target
from .again import run_again
from .session import Session, Settings

# Some options name a file to write, a library to load or a compiler to run.
_REACHES_OUT = re.compile(
    r"(?i)path|file|dir|lib|cxx|compiler|flags|prefix|dump|cache|(^|[._])(cc|ld)([._]|$)"
)
_PLAIN_VALUE = re.compile(r"[A-Za-z0-9_.,+-]*")
_INHERITED = "All but the result itself is carried over from the run on "


@dataclass(frozen=True)
class Saved:
    folder: Path
    findings: tuple[Finding, ...]
    target: Target  # that they were found on


def load(path: Path) -> Saved:
    """The finding in this folder, or all those of a run. A file in either stands for its folder."""
    folder = path.parent if path.is_file() and path.name in (FINDING_FILE, REPORT_FILE, "repro.py") else path
    if (folder / FINDING_FILE).exists():
        finding, target = load_finding(folder)
        return Saved(folder, (finding,), target)
    if not (folder / REPORT_FILE).exists():
        problem = f"holds neither {FINDING_FILE} nor {REPORT_FILE}" if path.exists() else "does not exist"
        raise UsageError(f"{path} {problem}. Name a run's folder, or one in its findings folder.")
    loaded = [load_finding(one) for one in finding_folders(folder)]
    findings = tuple(finding for finding, _ in loaded)
    if loaded:  # a finding knows more of its backend than the report does
        return Saved(folder, findings, loaded[0][1])
    with store.reading(folder / REPORT_FILE):
        return Saved(
            folder, findings, read_target(store.read_document(folder / REPORT_FILE, FORMAT)["backend"])
        )


def replay(saved: Saved, settings: Settings) -> Report:
    """Those that still fail are the new run's findings, under their old ids."""
    refuse_to_replace(saved, settings.out)
    backend, notes = as_stored(settings.backend, saved.target)
    with Session(replace(settings, backend=backend), "replay") as session:
        for note in notes:
            session.note(note)
        if not saved.findings:
            session.note(f"{saved.folder} holds no findings, so there is nothing to replay.")
        require_dialect(saved, session.checker)
        session.recall(lambda: {op for finding in saved.findings for op in finding.program.ops})
        replayed = session.details["replayed"] = []
        for done, finding in enumerate(saved.findings):
            session.progress("replaying", done, len(saved.findings))
            outcome, runs = run_again(finding, session.checker)
            session.count(finding.program, outcome)
            if outcome.verdict.faulty:
                session.adopt(_found_again(finding, outcome, saved.target, session.checker))
            was, now = finding.verdict.value, outcome.verdict.value
            replayed.append(
                {"id": finding.id, "was": was, "verdict": now, "reason": outcome.reason, "runs": runs}
            )
            session.summary.append(
                f"{finding.id}: was {was}, is {now}" + (f" ({runs} runs)" if runs > 1 else "")
            )
    return session.report


def refuse_to_replace(saved: Saved, out: Path | None) -> None:
    if out and out.resolve() in (saved.folder.resolve(), saved.folder.resolve().parent.parent):
        raise UsageError(f"--out {out} would replace the findings being replayed. Name another folder.")


def as_stored(backend: BackendSpec, stored: Target) -> tuple[BackendSpec, list[str]]:
    """The backend with the stored settings that are safe to use, and notes on those that are not."""
    backend, notes = _with_stored_options(backend, stored)
    return backend, notes + _code_left_out(backend, stored)


def _with_stored_options(backend: BackendSpec, stored: Target) -> tuple[BackendSpec, list[str]]:
    """The stored options hold for the same runtime, under those that the user gives now."""
    if backend.name != stored.name.partition(":")[0]:
        return backend, []
    wanted = {key: value for key, value in stored.options.items() if key not in backend.options}
    plain = {
        key: value
        for key, value in wanted.items()
        if _PLAIN_VALUE.fullmatch(value) and not _REACHES_OUT.search(key)
    }
    notes = [
        f"The stored option {key} may name a file or a program, so it was NOT used. "
        f"If you trust it, pass --option {shlex.quote(f'{key}={value}')}"
        for key, value in wanted.items()
        if key not in plain
    ]
    return replace(backend, options={**plain, **backend.options}), notes


def _code_left_out(backend: BackendSpec, stored: Target) -> list[str]:
    missing = [
        f"--preload {shlex.quote(preload)}" for preload in stored.preloads if preload not in backend.preloads
    ]
    if stored.python and backend.python == BackendSpec.python != stored.python:
        missing.append(f"--python {shlex.quote(stored.python)}")
    if not missing:
        return []
    return [
        f"This was found on {stored.releases or stored.name} with {' '.join(missing)}. That is code, "
        "so it was NOT run, and the fault may need it. If you trust it, pass it again."
    ]


def require_dialect(saved: Saved, checker: Checker) -> None:
    runs = checker.backend.dialect
    if any(finding.program.dialect != runs for finding in saved.findings):
        kind, example = ("ONNX", "onnxruntime") if runs == "aten" else ("PyTorch", "torch:cpu")
        raise UsageError(
            f"{saved.folder} holds {kind} findings, which {checker.worker.spec} cannot run. "
            f"Choose a backend for {kind}, such as {example}."
        )


def _found_again(finding: Finding, outcome: Outcome, stored: Target, checker: Checker) -> Finding:
    if outcome.symptom is not finding.outcome.symptom:
        before = f"On {stored.name} it failed in another way: {finding.outcome.reason}"
        return Finding(finding.id, finding.program, outcome, nodes=finding.nodes, notes=(before,))
    notes = finding.notes
    if not any(note.startswith(_INHERITED) for note in notes):
        notes += (f"{_INHERITED}{stored.name} ({stored.releases}).",)
    same_runtime = checker.worker.spec.name == stored.name.partition(":")[0]
    return replace(
        finding, outcome=outcome, cases=1, notes=notes, switch=finding.switch if same_runtime else {}
    )
