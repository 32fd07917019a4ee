"""What a person sees. Text goes out as `Text`, never as markup, and with its control characters spelt out."""

from __future__ import annotations

import contextlib
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from .._report.issue import PRIVATE, facts, headline
from .._report.record import FindingRecord, Report
from .._report.target import Target
from .._report.text import counted, printable

_LABEL = 13  # columns
_MOST_NODES = 5
_MOST_UNCHECKED = 6
_STYLES = {"wrong": "bold red", "crash": "bold magenta", "imprecise": "bold yellow"}
_REACH = {True: "is wrong because of it", False: "does not show it on these inputs", None: ""}
_ENDINGS = {"interrupted": "It was interrupted. ", "out of time": "Time ran out. "}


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
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False
    ) as bar:
        task = bar.add_task("starting", total=None, count="")

        def on_progress(stage: str, done: int, total: int | None) -> None:
            count = f"{done:,}/{total:,}" if total else f"{done:,}" if done else ""
            # Set directly: `update` keeps a total once it has one, and stops the clock when that is reached.
            bar.tasks[0].total, bar.tasks[0].completed = total or None, done
            bar.tasks[0].description, bar.tasks[0].fields["count"] = printable(stage), count

        yield on_progress
        bar.remove_task(task)


def print_summary(report: Report) -> None:
    """The findings come first, so that the verdict on the run is the last thing on the screen."""
    lines = [line for finding in report.findings for line in (*_finding(finding, report), Text())]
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
    more = len(finding.nodes) - _MOST_NODES
    known = {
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
    return [title, *(line for label, texts in known.items() for line in rows(label, texts, indent=2))]


def _run(report: Report) -> list[Text]:
    counts = report.counts
    releases = Target(report.backend, report.versions).releases
    settings = [f"--option {shlex.quote(f'{key}={value}')}" for key, value in report.options.items()]
    settings += [f"--preload {shlex.quote(preload)}" for preload in report.preloads]
    judged = {
        verdict: counts[verdict] for verdict in ("ok", "imprecise", "wrong", "crash") if counts[verdict]
    }
    checked = f"{counted(sum(judged.values()), 'case')} of {counted(len(report.checked_ops), 'operator')}"
    precision = [f"{narrowing}, as the backend states; judged by that" for narrowing in report.precision]
    known = {
        "Backend": [f"{report.backend} ({releases})" if releases else report.backend, " ".join(settings)],
        "Precision": precision or ("each dtype's own" if judged else ""),
        "Checked": [f"{checked}: {_listed(judged)}" if judged else "nothing", *report.summary],
        "Not checked": _unchecked(report),
        "Notes": report.notes,
        "Report": str(report.folder / "report.json"),
    }
    return [line for label, texts in known.items() for line in rows(label, texts)]


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {verdict}" for verdict, number in counts.items() if number)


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
    return [f"{counted(sum(counts.values()), 'case')}: {_listed(counts)}", *lines] if entries else []


def _cut(reason: str, width: int = 180) -> str:
    """Both ends: some runtimes start with the cause, and others with a source file."""
    return reason if len(reason) <= width else f"{reason[: width // 2]} ... {reason[-width // 2 :]}"


def _conclusion(report: Report) -> Text:
    verdicts = [finding.verdict for finding in report.findings]
    found = (
        f"{counted(len(verdicts), 'finding')} ({_listed({kind: verdicts.count(kind) for kind in _STYLES})})"
    )
    status = report.exit_status
    if report._ruling:
        words, style = printable(report._ruling[1]), {0: "green", 1: "red"}.get(status, "yellow")
    elif status == 1:
        words, style = found if verdicts else "Some cases were faulty, but no finding was made of them", "red"
    elif status == 3:
        unfinished = report.incomplete and any(report.counts.values())
        words = (
            "Nothing wrong so far, but the check is not complete"
            if unfinished
            else "Nothing could be checked"
        )
        style = "yellow"
    else:
        words, style = (
            f"Nothing wrong; {found} would fail under --strict" if verdicts else "Nothing wrong",
            "green",
        )
    ending = _ENDINGS.get(report.state, "") if report.incomplete or report.state == "interrupted" else ""
    return Text.assemble((f"{ending}{words}.", f"bold {style}"), (f" ({report.seconds:.1f} s)", "dim"))
