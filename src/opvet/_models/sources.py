"""The files that a model and its inputs are read from, and the outputs that only such a file declares."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._errors import UsageError
from .._program import Program
from .calls import each_inputs


def files_of(model: Any, inputs: Any = None) -> Iterator[Path]:
    """The files that a run reads, and so must not overwrite. What a `.py` model opens is not known."""
    if isinstance(model, str | os.PathLike):
        yield (path := Path(model).expanduser())
        yield from external_data(path)
        yield from filter(Path.is_file, path.glob("*"))  # of a Hugging Face folder
    for given in (each for each in each_inputs(inputs) if isinstance(each, str | os.PathLike)):
        yield (path := Path(given).expanduser())
        for pattern in ("*.[pP][bB]", "*.[nN][pP][yY]", "test_data_set*/*"):
            yield from path.glob(pattern)


def external_data(model: Path) -> list[Path]:
    """Where an `.onnx` file may keep its weights. Nothing for any other file."""
    if model.suffix.lower() != ".onnx":
        return []
    from .._dialects.onnx import files

    try:
        names = files.outline(model).locations
    except UsageError:  # loading it will say so
        return []
    return [folder / name for folder in (model.parent, model.resolve().parent) for name in names]


def other_outputs(model: Any, program: Program) -> list[str]:
    """The outputs of an `.onnx` file that its Program lacks, as they are sequences, maps or optionals."""
    if not isinstance(model, str | os.PathLike) or Path(model).suffix.lower() != ".onnx":
        return []
    from .._dialects.onnx import files

    return [name for name in files.outline(Path(model).expanduser()).outputs if name not in program.outputs]
