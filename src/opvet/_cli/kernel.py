"""`opvet kernel`."""

import atexit
import os
from pathlib import Path
from typing import Annotated

import typer

from .options import Shared, with_shared_options

File = Annotated[
    Path,
    typer.Argument(
        metavar="FILE",
        help="A .py file that defines `kernel`, `reference` and `inputs`, or a folder of such files.",
    ),
]
Source = Annotated[
    Path | None,
    typer.Option("--source", metavar="PROBLEM", help="KernelBench's problem, or a folder of its problems."),
]
Cases = Annotated[
    int | None, typer.Option("--cases", metavar="N", help="Check N cases of each kernel. Fewer do not pass.")
]


@with_shared_options
def kernel(shared: Shared, file: File, source: Source = None, cases: Cases = None) -> None:
    """Sweep your own kernel against its reference, from one example.

    Runs for 30 seconds, or for 10 on each kernel of a folder. Without --backend, it takes the inputs' device.
    """
    backend = shared.spec("torch")
    atexit.register(_silence_errors)
    from .._commands.kernel import KernelRequest, sweep_kernel

    shared.run(lambda settings: sweep_kernel(KernelRequest(file, source, cases=cases), settings), backend)


def _silence_errors() -> None:
    """Triton's bindings would list as leaks, after our last line, all that we do not free on the way out."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
