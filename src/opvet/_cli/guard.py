"""`opvet guard`."""

from pathlib import Path
from typing import Annotated

import typer

from .options import Shared, with_shared_options_but_known

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or one finding's.")]
Output = Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The Python file to write.")]


@with_shared_options_but_known
def guard(shared: Shared, run: Run, output: Output = Path("guards.py")) -> None:
    """Write run-time workarounds for a run's PyTorch findings; importing the file installs them.

    Each is proved on the backend, which defaults to the run's. The run's preloads and interpreter are used
    again if you made the run on this machine; otherwise only if you name them. Exits 1 if a finding is
    left unguarded.
    """
    from .._commands.guard import guard as write_guards
    from .._report.saved import load_saved

    saved = load_saved(run)
    shared.run(lambda settings: write_guards(saved, output, settings), shared.spec(saved.target.name))
