"""The command line: it parses, calls the library and prints.

To add a command, write a function in a file of the same name here, and add that name to `_COMMANDS`. The
function imports the library only once it is called, so that `--help` answers at once. A class `Command` in
the file, if there is one, parses its arguments.
"""

from __future__ import annotations

import functools
import io
import os
import sys
import time
import traceback
from collections.abc import Callable
from importlib import import_module
from typing import Annotated, Any

import typer

from .._errors import HostLost, UsageError, first_line
from .._report.text import printable
from .._tuning import tune_process
from .._version import __version__

_COMMANDS = (
    "verify",
    "sweep",
    "kernel",
    "replay",
    "repair",
    "guard",
    "watch",
    "diff",
    "merge",
    "bisect",
    "backends",
)
INHERITED = dict(os.environ)  # before opvet adds to it: what a watched script gets
_EXIT_STATUS = (
    "Exit status: 0 checked, and nothing wrong; 1 something is wrong or crashes; 2 bad usage or input; "
    "3 the check is not complete, or opvet itself failed."
)


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    started = time.monotonic()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Without Rich's markup, help is quick and brackets in a user's arguments stay brackets.
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(epilog=_EXIT_STATUS)(_opvet)
    for name in _COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command, kind = getattr(module, name), getattr(module, "Command", None)
        summary = (command.__doc__ or "").partition("\n")[0]  # or the list of commands would cut it short
        app.command(name, cls=kind, short_help=summary)(_with_exit_status(command))
    app(prog_name="opvet", obj=started)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"opvet {__version__}")
        raise typer.Exit


def _opvet(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find, locate, explain and work around silently wrong kernels in neural-network runtimes."""


def _with_exit_status(command: Callable[..., None]) -> Callable[..., None]:
    """Turn exceptions into statuses 2 and 3. Python's own status, 1, would mean a faulty kernel."""

    @functools.wraps(command)
    def guarded(**arguments: Any) -> None:
        try:
            tune_process()
            return command(**arguments)
        except typer.Exit:
            raise
        except UsageError as error:
            status, message = 2, str(error)
        except HostLost as error:
            status, message = 3, str(error)
        except KeyboardInterrupt:
            status, message = 3, "interrupted."
        except (Exception, SystemExit) as error:
            if os.environ.get("OPVET_TRACEBACK"):
                traceback.print_exc()
            place = traceback.extract_tb(error.__traceback__)[-1]
            status = 3
            message = (
                f"internal error: {type(error).__name__}: {first_line(error)} "
                f"({os.path.basename(place.filename)}, line {place.lineno}). "
                "This says nothing about the backend. Set OPVET_TRACEBACK=1 to see the traceback."
            )
        print(f"opvet: {printable(message)}", file=sys.stderr)
        raise typer.Exit(status)

    return guarded
