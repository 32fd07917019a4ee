"""`opvet repair`."""

from pathlib import Path
from typing import Annotated

import typer

from .._api import default_backend
from .options import Shared, names, with_shared_options_but_known
from .verify import AllowUnchecked, Dim, Inputs, MinCosine, Source, calls, extents

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx or .pt2 file. It is never changed.")]
Output = Annotated[
    Path, typer.Option("-o", "--output", metavar="FIXED", help="Where to write the repaired model.")
]


@with_shared_options_but_known
def repair(
    shared: Shared,
    model: Model,
    output: Output,
    source: Source = None,
    inputs: Inputs = None,
    dim: Dim = None,
    allow_unchecked: AllowUnchecked = None,
    min_cosine: MinCosine = None,
) -> None:
    """Rewrite a model's faulty nodes, so that it is right on a backend.

    Exits 0 only if the written model passes `verify` there, with the same inputs and settings.
    """
    dims, backend = extents(dim), shared.spec(default_backend(model))
    allowed = names("--allow-unchecked", allow_unchecked)
    from .._commands.repair import repair as run

    shared.run(
        lambda settings: run(model, output, calls(inputs), dims, settings, allowed, source, min_cosine),
        backend,
    )
