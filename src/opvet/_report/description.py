"""A finding as labelled lines, for the terminal, JUnit XML, Markdown and pytest."""

from __future__ import annotations

from collections.abc import Sequence

from .issue import PRIVATE, facts
from .record import FindingRecord, Report

_MOST_NODES = 5
_REACH = {True: "is wrong because of it", False: "does not show it on these inputs", None: ""}


def description(finding: FindingRecord, report: Report) -> dict[str, list[str]]:
    """What is known, by label. It may hold anyone's text."""
    more = len(finding.nodes) - _MOST_NODES
    known: dict[str, str | Sequence[str]] = {
        "Case": finding.case,
        "Result": finding.reason,
        "Expected": finding.expected,
        "Got": finding.actual,
        **{label: text for label, text in facts(finding).items() if not text.endswith("float32 already")},
        "Nodes": ", ".join(finding.nodes[:_MOST_NODES]) + (f" and {more:,} more" if more > 0 else ""),
        "Output": _REACH[finding.reaches_output],
        "Note": [*finding.notes, PRIVATE if finding.private else ""],
        "Repro": finding.repro and str(report.folder / finding.repro),
    }
    listed = {label: [texts] if isinstance(texts, str) else texts for label, texts in known.items()}
    return {label: list(filter(None, texts)) for label, texts in listed.items() if any(texts)}
