"""What a repair costs at run time."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from ..._backends import Died, Hung
from ..._backends.check import Checker
from .rounds import CheckedModel

_SECONDS = 1.0  # for each turn
_MOST_REPEATS = 30


def latencies(
    checker: Checker, original: Mapping[str, Any], repaired: CheckedModel
) -> tuple[float, float] | None:
    """The best time of each model over some warm runs, taken in turns. None unless both models run.

    `original` is the request that runs the model as it was given.
    """
    if not (once := repaired.whole.seconds):
        return None
    repeats = max(1, min(int(_SECONDS / once), _MOST_REPEATS))
    best = [float("inf")] * 2
    for index in (0, 1, 1, 0):
        case = (original, repaired.request)[index]
        seconds = min(
            checker.backend.patience * 10 + 10 * once * repeats, checker.deadline - time.monotonic()
        )
        try:
            reply = checker.worker.ask({"do": "run", "case": case, "repeats": repeats}, seconds)
        except (Died, Hung):
            return None
        if not reply.ran:
            return None
        best[index] = min(best[index], reply.seconds)
    return best[0], best[1]
