"""Writing the guards file, with a copy of `opvet.guard` if the backend's Python has no opvet."""

from __future__ import annotations

import shutil
import subprocess
import sys
from pathlib import Path

from ... import guard as runtime
from ..._errors import UsageError
from ..._report.atomic import replace_file
from ..._report.guards import COPY, FIRST_LINE
from ..._report.writable import Output, require_writable_folder, starts_with


def outputs(output: Path) -> list[Output]:
    """The files that `opvet guard` writes. Raises UsageError if the guards cannot go there."""
    if output.suffix != ".py" or output.is_dir():
        raise UsageError(f"-o {output} is no Python file. Name one, such as guards.py.")
    require_writable_folder(output.absolute().parent, output, "Change -o.")
    return [Output("-o", output, lambda path: starts_with(path, FIRST_LINE.encode()))]


def has_opvet(python: str) -> bool:
    """Whether this interpreter can import opvet."""
    asking = "import importlib.util, sys; sys.exit(importlib.util.find_spec('opvet') is None)"
    return (
        python == sys.executable or not subprocess.run([python, "-c", asking], capture_output=True).returncode
    )


def write(path: Path, source: str, standalone: bool) -> None:
    """Write the guards file; if it is `standalone`, also the copy of `opvet.guard` that it imports."""
    copy = path.with_name(COPY)
    try:
        if standalone:
            skipped = shutil.ignore_patterns("__pycache__")
            shutil.copytree(Path(runtime.__file__).parent, copy, ignore=skipped, dirs_exist_ok=True)
        replace_file(path.resolve(), source.encode())
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Name another file with -o.") from error
