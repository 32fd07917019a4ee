"""`opvet replay`."""

from pathlib import Path
from typing import Annotated

import typer

from .options import Shared, with_shared_options

Finding = Annotated[
    Path,
    typer.Argument(metavar="FINDING", help="A finding's folder, or a run's folder for all its findings."),
]


@with_shared_options
def replay(shared: Shared, finding: Finding) -> None:
    """Run saved findings again, on any backend of their dialect.

    The backend and its options default to the stored ones. A stored preload or interpreter is code, so
    it is used only if you name it again.
    """
    from .._commands.replay import replay as run
    from .._report.saved import load_saved

    saved = load_saved(finding)
    shared.run(lambda settings: run(saved, settings), shared.spec(saved.target.name))
