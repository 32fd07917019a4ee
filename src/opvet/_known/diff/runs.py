"""A finished run, read back for comparing."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ..._diagnose.finding import Finding, Stage
from ..._errors import UsageError
from ..._judge import Verdict
from ..._program import store
from ..._program.store import all_typed, typed
from ..._report.caselog import CASES_FILE, Logged, logged
from ..._report.folder import REPORT_FILE, finding_folders
from ..._report.record import FORMAT, JUDGED
from ..._report.stored import load_finding, read_target


@dataclass(frozen=True, eq=False)
class Listed:
    """A finding, or a variant of one, as the report lists it."""

    id: str
    verdict: Verdict
    ops: tuple[str, ...]
    trigger: str
    known: bool
    part_of: str  # its own id, or that of the finding whose variant it is
    stored: Finding | None  # None if its files could not be written


@dataclass(frozen=True, eq=False)
class ComparedRun:
    """What `diff` needs of a run's folder."""

    folder: Path
    listed: tuple[Listed, ...]
    settings: Mapping[str, str]  # all that could set it apart from another run, by label
    judged: int  # cases
    shortfall: str  # why it is incomplete; empty if it is not
    cured: frozenset[str]  # the ids that it replayed, and found to pass
    model_passes: bool
    keeps_precision: bool  # it verified a whole model, and had no finding of that stage
    compared_source: bool  # it compared every output of a model with its source
    cases: tuple[Logged, ...] = ()

    @property
    def findings(self) -> list[Finding]:
        return [each.stored for each in self.listed if each.stored]

    def with_cases(self, ops: Collection[str]) -> ComparedRun:
        with store.reading(self.folder / CASES_FILE):
            cases = tuple(logged(self.folder, ops))
        return replace(self, cases=cases)


def load(path: Path) -> ComparedRun:
    """Read a run, without its log of cases. Raises UsageError."""
    folder = path.parent if path.is_file() and path.name == REPORT_FILE else path
    if not (folder / REPORT_FILE).exists():
        problem = f"holds no {REPORT_FILE}" if path.exists() else "does not exist"
        raise UsageError(f"{path} {problem}. Name a run's folder: the one that --out named.")
    stored = {each.relative_to(folder).as_posix(): load_finding(each)[0] for each in finding_folders(folder)}
    with store.reading(folder / REPORT_FILE):
        report = store.read_document(folder / REPORT_FILE, FORMAT)
        listed = tuple(
            Listed(
                id=typed(each["id"], str),
                verdict=Verdict(each["verdict"]),
                ops=all_typed(each["ops"], str),
                trigger=typed(each["trigger"], str),
                known=typed(finding.get("known", False), bool),
                part_of=typed(finding["id"], str),
                stored=stored.get(each["folder"]),
            )
            for finding in report["findings"]
            for each in (finding, *finding.get("variants", ()))
        )
        target, state = read_target(report["backend"]), typed(report["state"], str)
        settings = {
            "backend": target.name,
            **target.versions,
            **target.environment,
            **{f"option {key}": value for key, value in target.options.items()},
            "preloads": ", ".join(target.preloads),
            "precision": ", ".join(all_typed(report["backend"]["precision"], str)),
            **{key: str(report[key]) for key in ("opvet", "command", "seed")},
        }
        judged = sum(typed(report["counts"][key], int) for key in JUDGED)
        why = typed(report.get("shortfall", ""), str) or f"its state is {state!r}"
        cut_short = f"is not complete ({why})" if report["incomplete"] else ""
        whole = report.get("model", {}).get("whole") or {}
        replayed = [each for entry in report.get("replayed", ()) for each in entry.get("variants", [entry])]
        return ComparedRun(
            folder,
            listed,
            settings,
            judged,
            "checked nothing" if not judged else "failed" if state == "failed" else cut_short,
            frozenset(each["id"] for each in replayed if each["verdict"] == Verdict.OK),
            whole.get("verdict") == Verdict.OK,
            "precision" in report.get("model", {})
            and not cut_short
            and all(each.get("stage") != Stage.PRECISION for each in report["findings"]),
            report.get("model", {}).get("source", {}).get("not_compared") == {} and not cut_short,
        )
