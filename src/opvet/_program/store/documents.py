"""Reading JSON that may come from a stranger: whatever is amiss with it becomes one UsageError."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from ..._errors import UsageError, first_line

MOST_JSON_BYTES = 1 << 28

T = TypeVar("T")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever is amiss with a stored file into one UsageError."""
    cure = "Copy the whole folder again, or repeat the run that made it."
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename or path}: {error.strerror or error}. {cure}"
        ) from error
    except KeyError as error:
        raise UsageError(f"Cannot load {path}: {first_line(error)} is missing. {cure}") from error
    except (
        *(ValueError, TypeError, AttributeError, IndexError, OverflowError, EOFError, MemoryError),
        *(RuntimeError, zipfile.BadZipFile, zlib.error),
    ) as error:
        raise UsageError(f"Cannot load {path}: {first_line(error).rstrip('.')}. {cure}") from error


def read_document(path: Path, newest: int) -> dict[str, Any]:
    """A JSON object whose "format" is at most `newest`. Call it inside `reading`."""
    require(plain_file(path).stat().st_size <= MOST_JSON_BYTES, "it is too large")
    document = typed(json.loads(path.read_text(encoding="utf-8-sig")), dict)
    version = typed(document["format"], int)
    if version > newest:
        raise UsageError(
            f"{path} is in format {version}, and this opvet reads up to {newest}. Upgrade opvet."
        )
    return document


def typed(value: object, kind: type[T]) -> T:
    """`value`, if it is exactly of this type."""
    if type(value) is not kind:
        raise TypeError(f"{str(value)[:40]!r} stands where a value of type {kind.__name__} belongs")
    return value


def all_typed(values: object, kind: type[T]) -> tuple[T, ...]:
    """The items of a list, if each is exactly of this type."""
    return tuple(typed(value, kind) for value in typed(values, list))


def plain_file(path: Path) -> Path:
    """`path`, unless it is a link, a folder or a device."""
    require(not path.is_symlink(), f"{path.name} is a link, which could lead out of the folder")
    require(path.is_file() or not path.exists(), f"{path.name} is not a plain file")
    return path


def require(condition: object, otherwise: str) -> None:
    """Raises ValueError with the text `otherwise`, which `reading` shows to the user."""
    if not condition:
        raise ValueError(otherwise)
