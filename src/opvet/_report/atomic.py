"""Writing a file so that a full disk, or a kill, leaves the old one."""

from __future__ import annotations

import contextlib
import secrets
import shutil
from pathlib import Path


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
