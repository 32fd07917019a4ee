"""Proof that this user, on this machine, chose the code that a stored run names.

A run's host, interpreter, preloads and options are code, and a run's folder may come from a stranger. So they
are stored with a keyed digest, whose key never leaves the user's own state folder.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import secrets
import tempfile
from pathlib import Path

from .target import Target

_KEY_BYTES = 32


def seal_of(target: Target) -> str:
    """The digest to store with a backend's settings. Empty if they name no code, or no key can be kept."""
    key = _key(create=True) if target.python or target.preloads or target.options else b""
    return _digest(key, target) if key else ""


def is_own(target: Target) -> bool:
    """Whether this user stored this backend's settings on this machine."""
    key = _key(create=False)
    return bool(key) and hmac.compare_digest(
        _digest(key, target).encode(), target.seal.encode(errors="replace")
    )


def _digest(key: bytes, target: Target) -> str:
    named = [target.name, target.python, target.preloads, sorted(target.options.items())]
    message = json.dumps([*named, target.ssh] if target.ssh else named)
    return hmac.new(key, message.encode(), "sha256").hexdigest()


def _key(create: bool) -> bytes:
    try:
        folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "opvet")
        if create and not (folder / "key").exists():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as draft:  # readable by its owner only
                draft.write(secrets.token_bytes(_KEY_BYTES))
                with contextlib.suppress(FileExistsError):  # another run was quicker
                    os.link(draft.name, folder / "key")
        key = (folder / "key").read_bytes()
    except (OSError, RuntimeError):
        return b""
    return key if len(key) == _KEY_BYTES else b""
