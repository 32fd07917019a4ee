"""The options that mean the same everywhere, declared once."""

import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from .._api import split_names
from .._custom import load_operators
from .._errors import UsageError
from .._report.record import Report
from .._report.text import printable
from .._report.writable import summary_file

if TYPE_CHECKING:
    from .._backends import BackendSpec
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

_WITHOUT_KNOWN = ("repair", "guard", "bisect")  # they act on every finding, listed or not


@dataclass(frozen=True)
class Shared:
    """What the user gave. A command gets it by `with_shared_options`."""

    started: float  # no option: when `main` began, from which the budget counts
    backend: Backend = None
    python: Python = None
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
        return BackendSpec.parse(self.backend or default, self.python, self.preload or (), options)

    def run(self, command: Callable[["Settings"], Report], backend: "BackendSpec") -> NoReturn:
        """Run a command under a progress bar, print its summary, and exit with its status."""
        from .._report.junit import junit_xml
        from .._report.markdown import markdown_page
        from .._session.session import Settings
        from .terminal import print_summary, progress_bar

        asked = {"--junit": self.junit, "--markdown": self.markdown}
        writes = tuple(summary_file(option, path) for option, path in asked.items() if path)
        # By the end of the run, a model's code may have changed the directory.
        junit, markdown = (path and path.absolute() for path in asked.values())
        with progress_bar() as on_progress:
            shared = (self.strict, self.out, self.time, self.seed, self.jobs, self.started)
            settings = Settings(backend, *shared, on_progress, self.known, self.write_known, writes=writes)
            report = command(settings)
        print_summary(report)
        written = [
            write_output(junit, lambda: junit_xml(report)),
            write_output(markdown, lambda: markdown_page(report).encode()),
        ]
        raise typer.Exit(report.exit_status or (0 if all(written) else 3))


def write_output(path: Path | None, contents: Callable[[], bytes]) -> bool:
    """In place, as the file may be a pipe, or one that the CI runner holds open. False if that fails."""
    try:
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents())
    except OSError as error:
        print(f"opvet: {printable(str(path))} could not be written: {error.strerror}.", file=sys.stderr)
        return False
    return True


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the fields of `Shared` as options, gathered in its parameter `shared`."""
    own, common = _parameters(command), _parameters(Shared)
    del own["shared"], common["started"]
    if command.__name__ in _WITHOUT_KNOWN:
        del common["known"], common["write_known"]

    def gathering(context: typer.Context, **arguments: Any) -> None:
        shared = Shared(context.obj, **{name: arguments.pop(name) for name in common})
        load_operators(shared.operators or ())
        command(shared=shared, **arguments)

    parameters = {"context": _parameters(gathering)["context"]} | own | common
    gathering.__doc__ = command.__doc__
    gathering.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    gathering.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    return gathering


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
