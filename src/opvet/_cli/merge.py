"""`opvet merge`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from .options import Shared, with_shared_options

Runs = Annotated[
    list[Path], typer.Argument(metavar="RUN", help="The shards' folders, or a folder that holds them.")
]


@with_shared_options
def merge(shared: Shared, runs: Runs) -> None:
    """Make one run of the shards of a sweep.

    If a shard is missing or did not finish, the run is incomplete, and cannot exit 0. It needs no backend,
    but where that of the shards is usable, it may diagnose a few cases on it.
    """
    from .._commands.merge import merge as run

    backend = shared.spec("onnxruntime")
    shared.run(lambda settings: run(runs, settings), backend if shared.backend else replace(backend, name=""))
