"""Files that users name."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path

import numpy as np

from ..._errors import UsageError, first_line


class Arrays(dict[str, np.ndarray]):
    """Inputs read from a file, by name."""


def check_readable(path: Path, what: str) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(
            f"{path} is a Git LFS pointer, not the {what} itself. Run `git lfs pull` to fetch it."
        )
    if not start:
        raise UsageError(f"The {what} file {path} is empty. Save or download it again.")


def read_inputs(path: Path) -> Arrays:
    check_readable(path, "inputs")
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            loaded = {"arr_0": loaded}
        arrays = Arrays({name: np.asarray(values) for name, values in loaded.items()})
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        cause = (
            "it holds Python objects, or is no NumPy file" if "pickle" in str(error) else first_line(error)
        )
        raise UsageError(
            f"Cannot read the inputs {path}: {cause}. Write them with numpy.savez(file, name=array, ...)."
        ) from error
    return Arrays(
        {name: values.astype(values.dtype.newbyteorder("="), copy=False) for name, values in arrays.items()}
    )
