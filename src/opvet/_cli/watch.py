"""`opvet watch`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer.core import TyperCommand

from .._report.text import printable
from . import INHERITED
from .options import Shared, with_shared_options

if TYPE_CHECKING:
    from .._report.log import CapturedOutput
    from .._report.record import Report
    from .._session.session import Settings

Script = Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python script that uses PyTorch.")]
Arguments = Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="The script's own.")]
Every = Annotated[
    int | None,
    typer.Option(
        "--every", metavar="N", help="Check every distinct call and each Nth repeat, whatever that costs."
    ),
]


class Command(TyperCommand):
    """Options after the script's name are the script's own."""

    allow_interspersed_args = False


@with_shared_options
def watch(shared: Shared, script: Script, arguments: Arguments = None, every: Every = None) -> None:
    """Run an unchanged PyTorch script, and check its operators as they execute.

    Options for opvet come before the script's name. --backend torch:DEVICE says whose calls are checked,
    and does not move the script. Without it, that is the accelerator that the script uses, or else the CPU.
    """
    backend, command = shared.spec("torch"), [script, *(arguments or ())]
    from .._commands.watch.script import watch_script

    def run(settings: "Settings", terminal: "CapturedOutput") -> "Report":
        def warn(fault: str) -> None:
            line = f"opvet: {printable(fault)}. It is diagnosed when the script ends.\n"
            os.write(terminal.stderr, line.encode(errors="backslashreplace"))

        reads = tuple(map(Path, command))  # an argument may name a file
        return watch_script(command, INHERITED, every, replace(settings, reads=reads), warn, terminal)

    shared.run_with_terminal(run, backend)
