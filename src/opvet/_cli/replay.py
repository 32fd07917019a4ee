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
    from .._run import replay as replaying

    saved = replaying.load(finding)
    shared.run(lambda settings: replaying.replay(saved, settings), shared.spec(saved.target.name))
