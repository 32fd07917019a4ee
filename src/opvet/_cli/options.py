"""The options that mean the same everywhere, declared once."""

import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from .._api import split_names
from .._custom import load_operators
from .._errors import UsageError
from .._report.record import Report
from .._report.text import printable
from .._report.writable import is_stream, summary_file

if TYPE_CHECKING:
    from .._backends import BackendSpec
    from .._report.log import CapturedOutput
    from .._session.session import Settings


def _option(*names: str, metavar: str | None = None, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


Backend = Annotated[
    str | None,
    _option("-b", "--backend", metavar="NAME[:DEVICE]", help="Such as torch:cuda; see `opvet backends`."),
]
Python = Annotated[
    str | None,
    _option("--python", metavar="PATH", help="Run the backend in this interpreter. It needs no opvet."),
]
Ssh = Annotated[
    str | None,
    _option("--ssh", metavar="HOST", help="Run the backend on that machine. --python is then a path there."),
]
Preload = Annotated[
    list[str] | None,
    _option("--preload", metavar="FILE_OR_MODULE", help="Import this in the backend's process. Repeatable."),
]
Option = Annotated[
    list[str] | None,
    _option("--option", metavar="KEY=VALUE", help="A setting of the runtime's own. Repeatable."),
]
Operators = Annotated[
    list[Path] | None,
    _option("--operators", metavar="FILE", help="A Python file that says what custom operators compute."),
]
Markdown = Annotated[
    Path | None, _option("--markdown", metavar="FILE", help="Also write a summary in Markdown.")
]


@dataclass(frozen=True)
class Shared:
    """The shared options as the user gave them. A command gets them by `with_shared_options`."""

    started: float  # no option: when `main` began, from which the budget counts
    backend: Backend = None
    python: Python = None
    ssh: Ssh = None
    preload: Preload = None
    option: Option = None
    operators: Operators = None
    strict: Annotated[bool, _option("--strict", help="Fail on `imprecise`, and on fixed known failures.")] = (
        False
    )
    out: Annotated[
        Path | None,
        _option("--out", metavar="DIR", help="The run's folder. Default: a new one in opvet-runs."),
    ] = None
    time: Annotated[
        float | None, _option("--time", metavar="SECONDS", help="Budget for the whole command.")
    ] = None
    seed: Annotated[int, _option("--seed", metavar="N", help="Chooses the cases and inputs. Default: 0.")] = 0
    jobs: Annotated[int, _option("--jobs", metavar="N", help="Backend processes. Default: 1.")] = 1
    known: Annotated[
        Path | None, _option("--known", metavar="FILE", help="Known failures, which do not fail the run.")
    ] = None
    write_known: Annotated[
        Path | None,
        _option("--write-known", metavar="FILE", help="Add the new findings to this known-failure file."),
    ] = None
    junit: Annotated[Path | None, _option("--junit", metavar="FILE", help="Also write JUnit XML.")] = None
    markdown: Markdown = None

    def spec(self, default: str) -> "BackendSpec":
        """The backend that was asked for, or else `default`."""
        from .._backends import BackendSpec

        options = pairs("--option", self.option, "KEY=VALUE")
        return BackendSpec.parse(self.backend or default, self.python, self.preload or (), options, self.ssh)

    def run(self, command: Callable[["Settings"], Report], backend: "BackendSpec") -> NoReturn:
        """Run a command under a progress bar, print its summary, and exit with its status."""
        self.run_with_terminal(lambda settings, _: command(settings), backend)

    def run_with_terminal(
        self, command: Callable[["Settings", "CapturedOutput"], Report], backend: "BackendSpec"
    ) -> NoReturn:
        """The same for a command that needs the terminal. All that is printed otherwise goes to the log."""
        from .._report.junit import junit_xml
        from .._report.log import captured_output
        from .._report.markdown import markdown_page
        from .._session.session import Settings
        from .terminal import print_notice, print_summary, progress_bar

        asked = {"--junit": self.junit, "--markdown": self.markdown}
        outputs = [summary_file(option, path) for option, path in asked.items() if path]
        # Ask now: while the output is captured, /dev/stdout is a file.
        writes = tuple(each for each in outputs if not is_stream(each.path))
        # By the end of the run, a model's code may have changed the directory.
        junit, markdown = (path and path.absolute() for path in asked.values())
        with captured_output() as capture, progress_bar(capture.stderr) as on_progress:
            shared = (self.strict, self.out, self.time, self.seed, self.jobs, self.started)
            known = (self.known, self.write_known)
            settings = Settings(backend, *shared, on_progress, *known, writes=writes, log=capture.file)
            report = command(replace(settings, on_notice=partial(print_notice, capture.stderr)), capture)
        written = [
            write_output(junit, lambda: junit_xml(report)),
            write_output(markdown, lambda: markdown_page(report).encode()),
        ]
        if report.ok and not all(written):
            report = replace(
                report, incomplete=True, shortfall="a file that you asked for could not be written"
            )
        print_summary(report)
        raise typer.Exit(report.exit_status)


def write_output(path: Path | None, contents: Callable[[], bytes]) -> bool:
    """Write in place, since the file may be a pipe or held open by a CI runner. False if that fails."""
    try:
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents())
    except OSError as error:
        print(f"opvet: {printable(str(path))} could not be written: {error.strerror}.", file=sys.stderr)
        return False
    return True


def with_shared_options(command: Callable[..., None], known: bool = True) -> Callable[..., None]:
    """Gives a command the fields of `Shared` as options, gathered in its parameter `shared`."""
    own, common = _parameters(command), _parameters(Shared)
    del own["shared"], common["started"]
    if not known:
        del common["known"], common["write_known"]

    def gathering(context: typer.Context, **arguments: Any) -> None:
        shared = Shared(context.obj, **{name: arguments.pop(name) for name in common})
        load_meanings(shared.operators or ())
        command(shared=shared, **arguments)

    parameters = {"context": _parameters(gathering)["context"]} | own | common
    gathering.__doc__ = command.__doc__
    gathering.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    gathering.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    return gathering


def with_shared_options_but_known(command: Callable[..., None]) -> Callable[..., None]:
    """The same without --known and --write-known, for a command that acts on every finding."""
    return with_shared_options(command, known=False)


def load_meanings(files: Iterable[Path]) -> None:
    """Run the files of `--operators`. A kernel's own file is one too, so that its findings can be opened."""
    for file in files:
        from .._commands.kernel import register_file

        if not register_file(file):
            load_operators([file])


def names(option: str, given: list[str] | None) -> tuple[str, ...]:
    """The values of a repeatable option that takes lists with commas."""
    found = split_names(given or ())
    if given and not found:
        raise UsageError(f"{option} is empty. Give names with commas between them, or leave it out.")
    return found


def pairs(option: str, given: Iterable[str] | None, form: str) -> dict[str, str]:
    """The values of a repeatable option of the form A=B."""
    found = {}
    for text in given or ():
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise UsageError(f"{option} {text} is not of the form {form}. Write both parts, joined by '='.")
        found[key] = value
    return found


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Not by `get_type_hints`: on Python 3.10 a default of None makes it hide `Annotated` from Typer."""
    return {
        name: parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name, parameter in inspect.signature(function, eval_str=True).parameters.items()
    }
