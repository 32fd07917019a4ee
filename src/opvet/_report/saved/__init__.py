"""Findings that an earlier run saved, as `replay`, `guard` and `bisect` open them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ..._backends.check import Checker
from ..._diagnose.finding import Finding
from ..._dialects import FEATURES
from ..._errors import UsageError
from ..._program import store
from ..folder import REPORT_FILE, finding_folders, stored_files, with_variants
from ..record import FORMAT
from ..stored import FINDING_FILE, load_finding, read_target
from ..target import Target


@dataclass(frozen=True)
class Saved:
    """The findings in a run's folder, or the one in a finding's folder, each followed by its variants."""

    folder: Path
    findings: tuple[Finding, ...]
    target: Target  # the backend that they were found on
    folders: tuple[Path, ...] = ()  # of each finding
    unanswered: bool = False  # the run has no finding, and did not pass either

    @property
    def files(self) -> list[Path]:
        """The files that no output may replace. For one finding, they include its run's report."""
        folder = self.folder.resolve()
        run = [each.parent for each in folder.parents[:3] if each.name == "findings"]
        return [*stored_files(self.folder), *(each / REPORT_FILE for each in run)]


def load_saved(path: Path) -> Saved:
    """The finding in this folder, or all those of a run. A file in either stands for its folder."""
    folder = path.parent if path.is_file() and path.name in (FINDING_FILE, REPORT_FILE, "repro.py") else path
    if (folder / FINDING_FILE).exists():
        folders = with_variants(folder)
    elif (folder / REPORT_FILE).exists():
        folders = finding_folders(folder)
    else:
        problem = f"holds neither {FINDING_FILE} nor {REPORT_FILE}" if path.exists() else "does not exist"
        raise UsageError(f"{path} {problem}. Name a run's folder, or one in its findings folder.")
    loaded = [load_finding(one) for one in folders]
    findings = tuple(finding for finding, _ in loaded)
    if loaded:  # a finding knows more of its backend than the report does
        return Saved(folder, findings, loaded[0][1], tuple(folders))
    with store.reading(folder / REPORT_FILE):
        report = store.read_document(folder / REPORT_FILE, FORMAT)
        return Saved(folder, findings, read_target(report["backend"]), unanswered=report["exit_status"] == 3)


def require_dialect(saved: Saved, checker: Checker) -> None:
    """Raise UsageError if the backend runs another dialect than the findings are in."""
    if foreign := {finding.program.dialect for finding in saved.findings} - {checker.backend.dialect}:
        features = FEATURES[min(foreign)]
        raise UsageError(
            f"{saved.folder} holds {features.framework} findings, which {checker.worker.spec} cannot run. "
            f"Choose a backend for {features.framework}, such as {features.usual_backend}."
        )
