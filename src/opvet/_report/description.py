"""A finding as labelled lines, for the terminal, JUnit XML, Markdown and pytest."""

from __future__ import annotations

from collections.abc import Sequence

from .issue import PRIVATE, telling_facts
from .record import FindingRecord, Report
from .text import first_few

_MOST_NODES = 5
_REACH = {True: "is wrong because of it", False: "does not show it on these inputs", None: ""}


def description(finding: FindingRecord, report: Report) -> dict[str, list[str]]:
    """What is known, by label. It may hold anyone's text."""
    # A layer of a Sequential is called 2, which would read as a count.
    nodes = [f"'{name}'" if name.isdigit() else name for name in finding.nodes]
    labelled: dict[str, str | Sequence[str]] = {
        "Case": finding.case,
        "Result": finding.reason,
        "Expected": finding.expected,
        "Got": finding.actual,
        **telling_facts(finding),
        "Nodes": first_few(nodes, _MOST_NODES),
        "Output": _REACH[finding.reaches_output],
        "Note": [*finding.notes, PRIVATE if finding.private else ""],
        "Repro": finding.repro and str(report.folder / finding.repro),
    }
    listed = {label: [texts] if isinstance(texts, str) else texts for label, texts in labelled.items()}
    return {label: list(filter(None, texts)) for label, texts in listed.items() if any(texts)}


def description_lines(finding: FindingRecord, report: Report) -> list[str]:
    """The same as plain text, with the labels in a column."""
    labelled = description(finding, report).items()
    return [f"{'' if at else label:<11}{text}" for label, texts in labelled for at, text in enumerate(texts)]
