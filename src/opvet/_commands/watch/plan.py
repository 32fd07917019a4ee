"""What is asked of `watch`, checked before anything starts."""

from __future__ import annotations

import os
import shutil
import tempfile
from dataclasses import replace
from typing import Any

from ..._dialects.aten.registry import computed_by_opvet
from ..._errors import UsageError
from ..._session.session import Settings


def plan_for(settings: Settings, every: int | None) -> dict[str, Any]:
    """What the program's side needs to know. Its "spool" is a new folder, for `discard`."""
    spec = settings.backend
    if spec.name != "torch":
        raise UsageError(
            f"watch checks PyTorch's calls as they run, eager or compiled, so --backend {spec} does not fit. "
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
        "judge": os.getpid(),
        "meanings": computed_by_opvet(),
    }


def for_rank(settings: Settings) -> Settings:
    """Where `torchrun` has started a watch for each rank, each gets a folder inside `--out`."""
    rank = os.environ.get("RANK", "")
    if settings.out and rank.isdecimal() and os.environ.get("WORLD_SIZE", "1") != "1":
        return replace(settings, out=settings.out / f"rank-{rank}")
    return settings


def discard(spool: str) -> None:
    """A program that still runs takes this as its sign to go on unwatched."""
    for _ in range(2):  # it may have been writing
        shutil.rmtree(spool, ignore_errors=True)
