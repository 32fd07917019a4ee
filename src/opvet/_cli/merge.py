"""`opvet merge`."""

from pathlib import Path
from typing import Annotated

import typer

from .options import Shared, with_shared_options

Runs = Annotated[
    list[Path], typer.Argument(metavar="RUN...", help="The shards' folders, or a folder that holds them.")
]


@with_shared_options
def merge(shared: Shared, runs: Runs) -> None:
    """Make one run of the shards of a sweep. It needs no backend.

    If a shard is missing or did not finish, the run is incomplete, and cannot exit 0.
    """
    from .._run.merge import merge as run

    shared.run(lambda settings: run(runs, settings), shared.spec("onnxruntime"))
