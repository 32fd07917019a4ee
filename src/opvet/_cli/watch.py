"""`opvet watch`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from .._report.text import printable
from . import INHERITED
from .options import Shared, with_shared_options

Script = Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python script that uses PyTorch.")]
Arguments = Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="The script's own.")]
Every = Annotated[
    int | None,
    typer.Option(
        "--every", metavar="N", help="Check every distinct call and each Nth repeat, whatever that costs."
    ),
]


@with_shared_options
def watch(shared: Shared, script: Script, arguments: Arguments = None, every: Every = None) -> None:
    """Run an unchanged PyTorch script, and check its operators as they execute.

    Options for opvet come before the script's name. --backend torch:DEVICE says whose calls are checked,
    and does not move the script. Without it, that is the accelerator that the script uses, or else the CPU.
    """
    backend, command = shared.spec("torch"), [script, *(arguments or ())]
    from .._commands.watch.script import watch_script as run

    reads = tuple(map(Path, command))  # an argument may name a file
    shared.run(
        lambda settings: run(command, INHERITED, every, replace(settings, reads=reads), _warn), backend
    )


def _warn(fault: str) -> None:
    print(f"opvet: {printable(fault)}. It is shrunk when the script ends.", file=sys.stderr, flush=True)
