"""`opvet verify`."""

from pathlib import Path
from typing import Annotated

import typer

from .._api import default_backend
from .._errors import UsageError
from .options import Shared, pairs, with_shared_options

Model = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL", help="An .onnx or .pt2 file, or a .py file that defines `model` and `inputs`."
    ),
]
Inputs = Annotated[
    Path | None,
    typer.Option("--inputs", metavar="FILE.npz", help="Inputs by name. Default: valid ones are made."),
]
Dim = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=N", help="The extent of a dynamic axis. Repeatable."),
]


def extents(dim: list[str] | None) -> dict[str, int]:
    given = pairs("--dim", dim, "NAME=N")
    for name, text in given.items():
        if not (text.isascii() and text.isdigit() and len(text) < 19):
            raise UsageError(f"--dim {name}={text} is no extent. Give a whole number, as in --dim batch=2.")
    return {name: int(text) for name, text in given.items()}


@with_shared_options
def verify(shared: Shared, model: Model, inputs: Inputs = None, dim: Dim = None) -> None:
    """Check a model on a backend, and name every faulty operator.

    Without --backend, an ONNX model runs on onnxruntime and a PyTorch model on torch:cpu.
    """
    dims, backend = extents(dim), shared.spec(default_backend(model))
    from .._run.verify import verify as run

    shared.run(lambda settings: run(model, inputs, dims, settings), backend)
