"""Writing a file so that a full disk, or a kill, leaves the old one."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from pathlib import Path

from .._errors import UsageError


def require_writable(option: str, path: Path) -> None:
    """Raises UsageError now, so that a long run does not end on it."""
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.exists(place))
    if nearest.is_dir() == (nearest == path) or not os.access(nearest, os.W_OK):
        raise UsageError(f"{option} {path} is no file that you may write. Name another.")


def require_writable_folder(folder: Path, what: object, cure: str) -> None:
    """The same for a folder that need not exist yet. `what` is to be written there."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"Cannot write {what}: {nearest} is no folder that you may write to. {cure}")


def replace_file(path: Path, contents: bytes) -> None:
    """A reader sees the old file or the new one, never a part. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        draft.write_bytes(contents)
        with contextlib.suppress(OSError):  # there may be no old one
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
