"""What a person sees. Text goes out as `Text`, never as markup, and with its control characters spelt out."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from .._report.conclusion import checked, conclusion, listed, standing
from .._report.description import description
from .._report.issue import headline
from .._report.page import PAGE_FILE, is_page
from .._report.record import FindingRecord, Report
from .._report.target import Target
from .._report.text import counted, flags, printable, releases

_LABEL = 13  # columns
_MOST_UNCHECKED = 6
_STYLES = {"wrong": "bold red", "crash": "bold magenta", "imprecise": "bold yellow"}


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int | None], None] | None]:
    """A callback that moves the bar, or None if standard error is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[count]}", markup=False),
        TimeElapsedColumn(),
    )
    console = Console(stderr=True)
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False)
    task = bar.add_task("starting", total=None, count="")

    def on_progress(stage: str, done: int, total: int | None) -> None:
        count = f"{done:,}/{total:,}" if total else f"{done:,}" if done else ""
        # Set directly: `update` keeps a total once it has one, and stops the clock when that is reached.
        bar.tasks[0].total, bar.tasks[0].completed = total or None, done
        bar.tasks[0].description, bar.tasks[0].fields["count"] = printable(stage), count
        bar.start()  # no sooner: until then the terminal may be a watched script's

    try:
        yield on_progress
    finally:
        if bar.live.is_started:
            bar.remove_task(task)
            bar.stop()


def print_summary(report: Report) -> None:
    """The findings come first, so that the verdict on the run is the last thing on the screen."""
    findings = sorted(report.findings, key=lambda finding: not finding.known)
    lines = [line for finding in findings for line in (*_finding(finding, report), Text())]
    print_lines([*lines, *_run(report), Text(), _conclusion(report)])


def print_backends(found: Mapping[str, Target | str], details: bool) -> None:
    names = {name: name if isinstance(target, str) else target.name for name, target in found.items()}
    width = max(map(len, names.values())) + 2
    lines = []
    for name, target in found.items():
        label = (printable(names[name]).ljust(width), "bold")
        if isinstance(target, str):
            lines.append(Text.assemble(label, ("not usable  ", "yellow"), printable(target)))
        else:
            lines.append(Text.assemble(label, ("usable      ", "green"), printable(target.releases)))
            if details:
                lines += [Text(printable(f"  {key}: {value}")) for key, value in target.environment.items()]
    if not details:
        lines += [Text(), Text("To try another device: opvet backends -b torch:cuda", "dim")]
    print_lines(lines)


def print_lines(lines: Iterable[Text]) -> None:
    """Never wrapped, so that paths can be copied. A closed pipe does not change the exit status."""
    with contextlib.suppress(BrokenPipeError, SystemExit):
        Console(highlight=False, soft_wrap=True).print(*lines, sep="\n")


def rows(label: str, texts: str | Sequence[str], indent: int = 0) -> list[Text]:
    """Lines under one label. Empty texts are left out."""
    present = filter(None, [texts] if isinstance(texts, str) else texts)
    return [
        Text.assemble(
            " " * indent, (("" if number else label).ljust(_LABEL - indent), "dim"), printable(text)
        )
        for number, text in enumerate(present)
    ]


def _finding(finding: FindingRecord, report: Report) -> list[Text]:
    title = Text.assemble(
        (finding.verdict.upper(), _STYLES[finding.verdict]),
        (f" {printable(headline(finding))}", "bold"),
        (f" ({printable(finding.id)})", "dim"),
    )
    labelled = description(finding, report)
    if finding.known:
        title = Text.assemble(("KNOWN ", "bold"), title)
        labelled = {label: labelled[label] for label in ("Trigger", "Nodes", "Output") if label in labelled}
    return [title, *(line for label, texts in labelled.items() for line in rows(label, texts, indent=2))]


def _run(report: Report) -> list[Text]:
    versions = releases(report.versions)
    page = report.folder / PAGE_FILE
    precision = [f"{narrowing}, as the backend states; judged by that" for narrowing in report.precision]
    labelled = {
        "Backend": [
            f"{report.backend} ({versions})" if versions else report.backend,
            flags(report.options, report.preloads),
        ],
        "Precision": precision or ("each dtype's own" if report.checked_ops else ""),
        "Checked": [checked(report), *report.summary],
        "Not checked": _unchecked(report),
        "Known": _known(report),
        "Fixed": [standing(entry) for entry in report.known if entry["status"] == "fixed"],
        "Notes": report.notes,
        "Report": [str(report.folder / "report.json"), *([str(page)] if is_page(page) else [])],
    }
    return [line for label, texts in labelled.items() for line in rows(label, texts)]


def _known(report: Report) -> list[str]:
    statuses = [entry["status"] for entry in report.known]
    lines = [
        f"{entry['status']}: {standing(entry)}"
        for status in ("not checked", "not applicable")
        for entry in report.known
        if entry["status"] == status
    ]
    more = [f"and {len(lines) - _MOST_UNCHECKED:,} more under known in the report"]
    return [listed(Counter(statuses)), *lines[:_MOST_UNCHECKED], *(more if lines[_MOST_UNCHECKED:] else [])]


def _unchecked(report: Report) -> list[str]:
    """The commonest reasons, those of operators that were never checked first."""
    counts = {verdict: report.counts[verdict] for verdict in ("unsupported", "undecided")}
    entries = sorted(
        report.not_checked, key=lambda entry: (entry["op"] in report.checked_ops, -entry["cases"])
    )
    lines = [
        f"{entry['op']}, {entry['cases']:,} {entry['verdict']}: {_cut(entry['reason'])}"
        for entry in entries[:_MOST_UNCHECKED]
    ]
    if len(entries) > _MOST_UNCHECKED:
        lines.append(f"and {len(entries) - _MOST_UNCHECKED:,} more under not_checked in the report")
    return [f"{counted(sum(counts.values()), 'case')}: {listed(counts)}", *lines] if entries else []


def _cut(reason: str, width: int = 180) -> str:
    """Both ends: some runtimes start with the cause, and others with a source file."""
    return reason if len(reason) <= width else f"{reason[: width // 2]} ... {reason[-width // 2 :]}"


def _conclusion(report: Report) -> Text:
    style = {0: "green", 1: "red"}.get(report.exit_status, "yellow")
    return Text.assemble(
        (printable(conclusion(report)), f"bold {style}"), (f" ({report.seconds:.1f} s)", "dim")
    )
