"""Checks, before a command starts, that none of its outputs would replace a file of the user's."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from .._errors import UsageError

_SUMMARY_SUFFIXES = ("", ".xml", ".md", ".markdown", ".txt", ".log")
_SUMMARY_OPENINGS = (b"<?xml version='1.0' encoding='utf-8'?>\n<testsuites>", b"## opvet ")


@dataclass(frozen=True)
class Output:
    """A file that a command may create, replace or remove."""

    option: str  # that leads to it
    path: Path
    may_replace: Callable[[Path], bool] = lambda _: True  # asked of a file that is there, and is no input


def summary_file(option: str, path: Path) -> Output:
    """The output for JUnit XML or Markdown. It may replace only a file that looks like such a summary."""
    require_writable(option, path)
    return Output(option, path, _is_a_summary)


def require_nothing_lost(outputs: Sequence[Output], inputs: Iterable[Path]) -> None:
    """Raises UsageError if an output would take the place of an input, another output or a foreign file.

    Links are seen through. `inputs` is gone through only if some output exists already.
    """
    outputs = [each for each in outputs if not is_stream(each.path)]
    there = {key: each for each in outputs if (key := _identity(each.path))}
    for path in inputs if there else ():
        if (key := _identity(path)) in there:
            raise UsageError(
                f"Writing {there[key].path} would replace the input {path}. "
                f"Choose another {there[key].option}."
            )
    places = [(each, Path(os.path.realpath(each.path)), _identity(each.path)) for each in outputs]
    for (one, place, key), (other, other_place, other_key) in combinations(places, 2):
        if one.option != other.option and (
            (key and key == other_key)
            or place.is_relative_to(other_place)
            or other_place.is_relative_to(place)
        ):
            raise UsageError(
                f"{one.option} writes {one.path}, and {other.option} writes {other.path}, "
                "so one would replace the other. Give each a place of its own."
            )
    for each in there.values():
        if each.path.is_file() and each.path.stat().st_size and not each.may_replace(each.path):
            raise UsageError(
                f"{each.path} exists, and opvet did not write it for this purpose. "
                f"Move it away, or choose another {each.option}."
            )


def require_writable(option: str, path: Path) -> None:
    """Raise UsageError if the file cannot be written, so that a long run does not fail at its end."""
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.exists(place))
    if nearest.is_dir() == (nearest == path) or not os.access(nearest, os.W_OK):
        raise UsageError(f"{option} {path} is no file that you may write. Name another.")


def require_writable_folder(folder: Path, what: object, cure: str) -> None:
    """The same for a folder that need not exist yet. `what` is to be written there."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"Cannot write {what}: {nearest} is no folder that you may write to. {cure}")


def starts_with(path: Path, *openings: bytes) -> bool:
    """Whether a file can be read, and begins with one of these marks."""
    try:
        with path.open("rb") as file:
            return file.read(max(map(len, openings))).startswith(openings)
    except OSError:
        return False


def _is_a_summary(path: Path) -> bool:
    return path.resolve().suffix.lower() in _SUMMARY_SUFFIXES or starts_with(path, *_SUMMARY_OPENINGS)


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a terminal or the like, where writing replaces nothing."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _identity(path: Path) -> tuple[int, int] | None:
    """The same under every name and link of a file. None if there is no such file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_dev, found.st_ino
