"""What is asked of `watch`, checked before anything starts."""

from __future__ import annotations

import shutil
import tempfile
from typing import Any

from ..._errors import UsageError
from ..._session.session import Settings


def plan_for(settings: Settings, every: int | None) -> dict[str, Any]:
    """What the program's side needs to know. Its "spool" is a new folder, for `discard`."""
    spec = settings.backend
    if spec.name != "torch":
        raise UsageError(
            f"watch checks PyTorch's eager calls, so --backend {spec} does not fit. "
            "Name torch:DEVICE, or use `opvet verify` on the model."
        )
    if every is not None and every < 1:
        raise UsageError(f"--every {every} is out of range. Give a number from 1.")
    return {
        "device": spec.device.partition(":")[0],
        "preloads": spec.preloads,
        "options": dict(spec.options),
        "seed": settings.seed,
        "every": every,
        "spool": tempfile.mkdtemp(prefix="opvet-watch-"),
    }


def discard(spool: str) -> None:
    """A program that still runs takes this as its sign to go on unwatched."""
    for _ in range(2):  # it may have been writing
        shutil.rmtree(spool, ignore_errors=True)
