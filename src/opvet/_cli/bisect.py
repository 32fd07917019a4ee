"""`opvet bisect`."""

from typing import Annotated

import typer

from .options import Shared, with_shared_options_but_known
from .replay import Finding

Package = Annotated[
    str, typer.Option("--package", metavar="NAME", help="As pip names it: onnxruntime, torch, a plug-in.")
]
Releases = Annotated[
    str,
    typer.Option(
        "--releases", metavar="RANGE", help="Try only these, such as '>=1.18,<1.25'.", show_default=False
    ),
]


@with_shared_options_but_known
def bisect(shared: Shared, finding: Finding, package: Package, releases: Releases = "") -> None:
    """Name the releases of a package that brought and fixed a fault, and store them with the finding.

    Each release that is tried is installed by pip into a cached environment, on top of --python. Exits 0 if
    a release fixes the fault, 1 if the newest still has it, and 3 if none shows it.
    """
    from .._commands.bisect import bisect as run
    from .._report.saved import load_saved

    saved = load_saved(finding)
    shared.run(lambda settings: run(saved, package, releases, settings), shared.spec(saved.target.name))
