"""What a person sees. Text goes out as `Text`, never as markup, and with its control characters spelt out."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from .._report.advice import next_steps
from .._report.conclusion import answer, conclusion
from .._report.description import description, headline
from .._report.log import LOG_FILE, is_log
from .._report.overview import overview
from .._report.page import PAGE_FILE, is_page
from .._report.record import FindingRecord, Report
from .._report.target import Target
from .._report.text import printable

_LABEL = 13  # columns
_STYLES = {"wrong": "bold red", "crash": "bold magenta", "imprecise": "bold yellow"}


@contextlib.contextmanager
def progress_bar(descriptor: int) -> Iterator[Callable[[str, int, int | None], None] | None]:
    """A callback that moves the bar, or None if the file descriptor is no terminal."""
    if not os.isatty(descriptor):
        yield None
        return
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[count]}", markup=False),
        TimeElapsedColumn(),
    )
    console = Console(file=os.fdopen(descriptor, "w", errors="backslashreplace", closefd=False))
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        redirect_stderr=False,
    )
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


def print_notice(descriptor: int, text: str) -> None:
    """Print a line during a run. On a terminal it takes the place of the progress bar, which moves down."""
    clear = "\r\x1b[2K" if os.isatty(descriptor) else ""
    with contextlib.suppress(OSError):
        os.write(descriptor, f"{clear}opvet: {printable(text)}\n".encode(errors="backslashreplace"))


def print_summary(report: Report) -> None:
    """Is it right; what was checked; what is at fault; what to do next. The last line is the result."""
    style = "bold " + {0: "green", 1: "red"}.get(report.exit_status, "yellow")
    ending = f" (exit status {report.exit_status}, {report.seconds:.1f} s)"
    sections = [
        [Text(printable(answer(report)), style)],
        [line for label, texts in overview(report).items() for line in rows(label, texts)],
        *(_finding(each, report) for each in sorted(report.findings, key=lambda each: not each.known)),
        _next(report),
    ]
    last = Text.assemble((printable(conclusion(report)), style), (ending, "dim"))
    print_lines([*(line for section in sections for line in (*section, Text())), last])


def print_backends(found: Mapping[str, Target | str], details: bool) -> None:
    """A line for each backend: its versions, or why it is not usable."""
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
    """Print lines unwrapped, so that paths can be copied. A closed pipe does not change the exit status."""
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
        labelled = {label: labelled[label] for label in ("Nodes", "Trigger", "Effect") if label in labelled}
    return [title, *(line for label, texts in labelled.items() for line in rows(label, texts, indent=2))]


def _next(report: Report) -> list[Text]:
    steps = [
        text for step in next_steps(report) for text in (step.words, step.command and f"  {step.command}")
    ]
    page, log = report.folder / PAGE_FILE, report.folder / LOG_FILE
    return [
        *rows("Next", steps),
        *rows("Report", [str(page) if is_page(page) else "", str(report.folder / "report.json")]),
        *rows("Log", f"{log} holds what libraries and the model printed" if is_log(log) else ""),
    ]
