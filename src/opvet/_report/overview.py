"""What a run checked and what it did not, in the words that the terminal, Markdown and the page share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from .conclusion import listed
from .record import JUDGED, Report
from .text import abridged, counted, first_few, flags, releases, without_details

_MOST_LINES = 6  # of one list
_OPS_NAMED = 3
_NOT_JUDGED = {"unsupported": "the backend declined", "undecided": "opvet could not decide"}


def overview(report: Report) -> dict[str, list[str]]:
    """Lines by label. They may hold anyone's text."""
    versions = f" ({releases(report.versions)})" if report.versions else ""
    machine = report.environment
    system = f": {machine['os']}, Python {machine['python']}" if {"os", "python"} <= {*machine} else ""
    host = f"on {report.ssh}{system}" if report.ssh else ""
    labelled = {
        "Backend": [f"{report.backend}{versions}", host, flags(report.options, report.preloads)],
        "Checked": [checked(report), *(line for line in report.summary if line not in report._gaps)],
        "Precision": list(report._precision_in_words),
        "Not checked": [*report._gaps, *_unchecked_cases(report)],
        "Known": _known(report),
        "Fixed": [standing(entry) for entry in report.known if entry["status"] == "fixed"],
        "Notes": list(report.notes),
    }
    return {label: list(filter(None, lines)) for label, lines in labelled.items() if any(lines)}


def checked(report: Report) -> str:
    """How many cases were judged, and with which verdicts."""
    judged = {verdict: report.counts[verdict] for verdict in JUDGED}
    if not any(judged.values()):
        return "nothing"
    cases, ops = counted(sum(judged.values()), "case"), counted(len(report.checked_ops), "operator")
    return f"{cases} of {ops}, against a float64 reference: {listed(judged)}"


def standing(entry: Mapping[str, Any]) -> str:
    """One of `Report.known` as a line, without its status."""
    advice = ". Remove the entry, or end its version range" if entry["status"] == "fixed" else ""
    return f"{entry['name']} (line {entry['line']}): {entry['detail']}{advice}"


def capped(lines: list[str], key: str) -> list[str]:
    """The first few lines, and the key of `report.json` that has the rest."""
    more = len(lines) - _MOST_LINES
    return [*lines[:_MOST_LINES], f"and {more:,} more: see {key} in report.json"] if more > 1 else lines


def _known(report: Report) -> list[str]:
    lines = [
        f"{status}: {standing(entry)}"
        for status in ("not checked", "not applicable")
        for entry in report.known
        if entry["status"] == status
    ]
    return [listed(Counter(entry["status"] for entry in report.known)), *capped(lines, "known")]


def _unchecked_cases(report: Report) -> list[str]:
    """One line for each reason. Those that left an operator wholly unchecked come first."""
    kinds = [
        f"{counted(report.counts[verdict], 'case')} that {words} ({verdict})"
        for verdict, words in _NOT_JUDGED.items()
        if report.counts[verdict]
    ]
    if not kinds:
        return []
    if report.details.get("model", {}).get("unchecked") is not None:  # its own lines name every gap
        others = "Any other node that they hold" if report._gaps else "Every node that they hold"
        return [f"{' and '.join(kinds)}. {others} was checked in another case, or leads to no output."]
    alike: dict[tuple[str, str], list[Mapping[str, Any]]] = {}
    for entry in report.not_checked:
        alike.setdefault((entry["verdict"], without_details(entry["reason"])), []).append(entry)

    def cases(entries: list[Mapping[str, Any]]) -> int:
        return sum(entry["cases"] for entry in entries)

    def urgency(entries: list[Mapping[str, Any]]) -> tuple[bool, int]:
        return all(entry["op"] in report.checked_ops for entry in entries), -cases(entries)

    lines = [
        f"  {first_few(list(dict.fromkeys(entry['op'] for entry in group)), _OPS_NAMED)} "
        f"({cases(group):,} {group[0]['verdict']}): {abridged(group[0]['reason'])}"
        for group in sorted(alike.values(), key=urgency)
    ]
    return [f"{' and '.join(kinds)}:", *capped(lines, "not_checked")]
