"""`opvet diff`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._report.description import NO_TRIGGER
from .._report.writable import require_nothing_lost, summary_file
from .options import Markdown, Operators, load_meanings, write_output

if TYPE_CHECKING:
    from .._known.diff import Change, Difference

Before = Annotated[
    Path, typer.Argument(metavar="RUN", help="The earlier run's folder, or the good machine's.")
]
After = Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder to judge against it.")]
Strict = Annotated[bool, typer.Option("--strict", help="Let a new `imprecise` finding fail too.")]

_STYLES = {"new": "bold red", "fixed": "bold green", "persisting": "bold", "unchecked": "bold yellow"}
_ADVICE = "`opvet replay` of the first run, on the second's backend, settles what is unchecked."


def diff(
    before: Before,
    after: After,
    strict: Strict = False,
    markdown: Markdown = None,
    operators: Operators = None,
) -> None:
    """Show the new, fixed and persisting findings between two runs, and how their environments differ.

    Exits 1 if the second run has a new finding. A finding is fixed only if cases inside its trigger passed.
    """
    outputs = [summary_file("--markdown", markdown)] if markdown else []
    from .._known.diff import diff as compare

    load_meanings(operators or ())
    difference = compare(before, after, strict)
    require_nothing_lost(outputs, difference.files)
    _print(difference)
    written = write_output(markdown, lambda: _as_markdown(difference).encode())
    raise typer.Exit(difference.exit_status or (0 if written else 3))


def _title(change: "Change") -> str:
    finding = change.finding
    return f"{' + '.join(finding.ops)}, {finding.verdict}{', known' if finding.known else ''} ({finding.id})"


def _print(difference: "Difference") -> None:
    from rich.text import Text

    from .._report.text import counted, printable
    from .terminal import print_lines, rows

    lines = []
    for change in difference.changes:
        lines += [
            Text.assemble((change.status.upper(), _STYLES[change.status]), f" {printable(_title(change))}"),
            *rows("Trigger", change.finding.trigger or NO_TRIGGER, indent=2),
            *rows("Evidence", change.details, indent=2),
            Text(),
        ]
    for label, run in (("First", difference.before), ("Second", difference.after)):
        lines += rows(label, f"{run.folder}: {run.settings['backend']}, {counted(run.judged, 'case')} judged")
    settings = [f"{key}: {first} -> {second}" for key, (first, second) in difference.settings.items()]
    lines += rows("Differences", settings or "none in versions, environment or options")
    if any(change.status == "unchecked" for change in difference.changes):
        lines += rows("Notes", _ADVICE)
    style = {0: "bold green", 1: "bold red"}.get(difference.exit_status, "bold yellow")
    print_lines([*lines, Text(), Text(printable(difference.conclusion), style)])


def _as_markdown(difference: "Difference") -> str:
    from .._report.markdown import table
    from .._report.text import markdown

    changes = [
        (change.status, _title(change), change.finding.trigger, "; ".join(change.details))
        for change in reversed(difference.changes)
    ]
    runs = [str(run.folder) for run in (difference.before, difference.after)]
    parts = [
        "## opvet diff",
        f"**{markdown(difference.conclusion)}**",
        table(("Status", "Finding", "Trigger", "Evidence"), changes),
        table(("Difference", *runs), [(key, *pair) for key, pair in difference.settings.items()]),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
