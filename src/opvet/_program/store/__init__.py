"""Programs on disk: a JSON file, and an `.npz` file of the same name with the tensors' values.

A stored Program may come from a stranger. Loading unpickles nothing, checks every field, compares each
array's header with what the JSON declares before it allocates, and opens only those two files.
"""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from typing import Any

from ..graph import Program
from .arrays import MOST_ARRAY_BYTES, Archived, Inline, inlined, portable, write_arrays
from .documents import all_typed, plain_file, read_document, reading, typed
from .entries import LITERAL_ELEMENTS, read_arg, read_program, write_program

__all__ = [
    "MOST_ARRAY_BYTES",
    "all_typed",
    "from_text",
    "load",
    "portable",
    "read_arg",
    "read_document",
    "reading",
    "save",
    "to_text",
    "typed",
    "write_arrays",
]

FORMAT = 1


def save(program: Program, path: Path) -> None:
    """Write `path`, a `.json` file, and the `.npz` file beside it."""
    arrays: dict[str, Any] = {}
    document = {"format": FORMAT, **write_program(program, arrays)}
    write_arrays(path.with_suffix(".npz"), arrays)
    path.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def load(path: Path) -> Program:
    """Raises UsageError if the files are missing, damaged, too large or from a later opvet."""
    with reading(path):
        document = read_document(path, FORMAT)
        with zipfile.ZipFile(plain_file(path.with_suffix(".npz"))) as archive:
            return read_program(document, Archived(archive))


def to_text(program: Program, recipes_alone: bool = False) -> str:
    """A small Program as one JSON text. With `recipes_alone`, values that a recipe gives are left out."""
    arrays: dict[str, Any] = {}
    entry = write_program(program, arrays, -1 if recipes_alone else LITERAL_ELEMENTS)
    return json.dumps([entry, inlined(arrays)], allow_nan=False)


def from_text(text: str) -> Program:
    """The inverse of `to_text`. Call it inside `reading`."""
    entry, packed = json.loads(text)
    return read_program(entry, Inline(packed))
