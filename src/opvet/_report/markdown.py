"""A run as a page of Markdown, for a CI job's summary or a pull request."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .conclusion import checked, conclusion, listed
from .description import description_lines
from .issue import headline
from .record import Report
from .text import code_block, markdown, printable, releases

_MOST_ROWS = 100  # GitHub drops a job's summary that passes 1 MiB
_MOST_DESCRIBED = 20
_LONGEST = 400  # characters of a cell or a line


def markdown_page(report: Report) -> str:
    unchecked = listed({verdict: report.counts[verdict] for verdict in ("unsupported", "undecided")})
    facts = [
        f"Backend: {report.backend} ({releases(report.versions)})",
        f"Checked: {checked(report)}",
        *([f"Not checked: {unchecked}"] if unchecked else []),
        *(f"Note: {line}" for line in (*report.summary, *report.notes)[:_MOST_ROWS]),
        f"Seed {report.seed}, {report.seconds:.0f} s, in {report.folder}",
    ]
    new = [finding for finding in report.findings if not finding.known]
    parts = [
        f"## opvet {report.command} on {markdown(report.backend)}",
        f"**{markdown(conclusion(report))}**",
        table(
            ("Verdict", "Finding", "Trigger", "Id"),
            [(each.verdict, headline(each), each.trigger or "not looked for", each.id) for each in new],
        ),
        table(
            ("Known failure", "Line", "Status", "Evidence", "Reason"),
            [
                (each["name"], str(each["line"]), each["status"], each["detail"], each["reason"])
                for each in report.known
            ],
        ),
        "\n".join(f"- {markdown(_cut(fact))}" for fact in facts),
    ]
    for finding in new[:_MOST_DESCRIBED]:
        lines = [printable(_cut(line)) for line in description_lines(finding, report)]
        parts += [f"### {markdown(_cut(finding.id))}", code_block("\n".join(lines), "text")]
    return "\n\n".join(filter(None, parts)) + "\n"


def table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Empty if there are no rows."""

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(markdown(_cut(cell)) for cell in cells)} |"

    more = [line([f"and {len(rows) - _MOST_ROWS:,} more"])] if len(rows) > _MOST_ROWS else []
    lines = [line(heads), "|---" * len(heads) + "|", *map(line, rows[:_MOST_ROWS]), *more]
    return "\n".join(lines) if rows else ""


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]} ..."
