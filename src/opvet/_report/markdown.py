"""A run as a page of Markdown, for a CI job's summary or a pull request."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .advice import next_steps
from .conclusion import answer, conclusion
from .description import NO_TRIGGER, description_lines, headline
from .overview import overview
from .record import Report
from .text import code_block, markdown, printable

_MOST_ROWS = 100  # GitHub drops a job's summary that passes 1 MiB
_MOST_DESCRIBED = 20
_LONGEST = 400  # characters of a cell or a line


def markdown_page(report: Report) -> str:
    """The terminal's summary, in the same order and the same words."""
    labelled = overview(report) | {"Run": [f"seed {report.seed}, {report.seconds:.0f} s, in {report.folder}"]}
    new = [finding for finding in report.findings if not finding.known]
    parts = [
        f"## opvet {report.command} on {markdown(report.backend)}",
        f"**{markdown(answer(report))}**",
        *(
            f"{label}:\n\n" + "\n".join(f"- {markdown(_cut(line.strip()))}" for line in lines[:_MOST_ROWS])
            for label, lines in labelled.items()
        ),
        table(
            ("Verdict", "Finding", "Trigger", "Id"),
            [(each.verdict, headline(each), each.trigger or NO_TRIGGER, each.id) for each in new],
        ),
        table(
            ("Known failure", "Line", "Status", "Evidence", "Reason"),
            [
                (each["name"], str(each["line"]), each["status"], each["detail"], each["reason"])
                for each in report.known
            ],
        ),
    ]
    for finding in new[:_MOST_DESCRIBED]:
        lines = [printable(_cut(line)) for line in description_lines(finding, report)]
        parts += [f"### {markdown(_cut(finding.id))}", code_block("\n".join(lines), "text")]
    parts.append("### Next")
    for step in next_steps(report):
        parts += [markdown(step.words), step.command and code_block(printable(step.command), "sh")]
    return "\n\n".join(filter(None, [*parts, f"**{markdown(conclusion(report))}**"])) + "\n"


def table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table in Markdown; empty if there are no rows."""

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(markdown(_cut(cell)) for cell in cells)} |"

    more = [line([f"and {len(rows) - _MOST_ROWS:,} more"])] if len(rows) > _MOST_ROWS else []
    lines = [line(heads), "|---" * len(heads) + "|", *map(line, rows[:_MOST_ROWS]), *more]
    return "\n".join(lines) if rows else ""


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]} ..."
