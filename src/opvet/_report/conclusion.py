"""A run in a few words, for the terminal and for the files that CI shows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .record import JUDGED, Report
from .text import counted

_ENDINGS = {
    "interrupted": "It was interrupted. ",
    "out of time": "Time ran out. ",
    "backend lost": "The backend was lost. ",
}


def conclusion(report: Report) -> str:
    """Why the run has its exit status. It may hold anyone's text."""
    verdicts = [finding.verdict for finding in report.findings if not finding.known]
    kinds = listed({kind: verdicts.count(kind) for kind in ("wrong", "crash", "imprecise")})
    found = f"{counted(len(verdicts), 'new finding' if report.known else 'finding')} ({kinds})"
    status = report.exit_status
    fine = "Nothing new is wrong" if len(verdicts) < len(report.findings) else "Nothing wrong"
    fixed = sum(entry["status"] == "fixed" for entry in report.known)
    because = f": {report.shortfall}" if report.shortfall else ""
    if report._ruling:
        words = report._ruling[1] + (f", but {report.shortfall}" if status != report._ruling[0] else "")
    elif status == 1 and any(map(report._fails_on, report.findings)):
        words = found + (f". The check is not complete{because}" if because else "")
    elif status == 1:
        words = "Some cases were faulty, but no finding was made of them"
        words = fine if fixed and report.strict else f"{words}; {found} besides" if verdicts else words
    elif status == 3 and report.state == "failed":
        words = "opvet itself failed"
    elif status == 3 and any(report.counts[verdict] for verdict in JUDGED):
        words = f"The check is not complete{because}" + (f". So far {found}" if verdicts else "")
    elif status == 3:
        words = f"Nothing could be checked{because}"
    else:
        fine += f" in what was checked; {report._exemptions}" if report._exemptions else ""
        words = f"{fine}; {found} would fail under --strict" if verdicts else fine
    if fixed:
        words += f"; {counted(fixed, 'known failure')} {'is' if fixed == 1 else 'are'} fixed"
        words += ", which fails the run under --strict" if report.strict else ""
    ending = _ENDINGS.get(report.state, "") if report.incomplete or report.state == "interrupted" else ""
    return f"{ending}{words}."


def checked(report: Report) -> str:
    judged = {verdict: report.counts[verdict] for verdict in JUDGED}
    cases, ops = counted(sum(judged.values()), "case"), counted(len(report.checked_ops), "operator")
    return f"{cases} of {ops}: {listed(judged)}" if any(judged.values()) else "nothing"


def standing(entry: Mapping[str, Any]) -> str:
    """One of `Report.known`, without its status."""
    advice = ". Remove the entry, or end its version range" if entry["status"] == "fixed" else ""
    return f"{entry['name']} (line {entry['line']}): {entry['detail']}{advice}"


def listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {verdict}" for verdict, number in counts.items() if number)
