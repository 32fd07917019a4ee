"""A case that is run again and again, as under each switch, need not be judged again for the same results."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..._dialects import Evaluation
from ..._judge import Outcome
from ..._program import Program

_KEPT = 3  # with the fault, without it, and one more


class Repeats:
    """One Program, with the reference's results and the outcomes of its latest unlike replies."""

    def __init__(self, program: Program, expected: Evaluation) -> None:
        self.program, self.expected = program, expected
        self._judged: deque[tuple[Mapping[str, Any], Outcome]] = deque(maxlen=_KEPT)

    def outcome(self, reply: Mapping[str, Any], judge: Callable[[], Outcome]) -> Outcome:
        if "results" not in reply:
            return judge()
        for earlier, outcome in self._judged:
            if _alike(earlier, reply):
                return replace(outcome, seconds=reply["seconds"])
        self._judged.append((reply, judge()))
        return self._judged[-1][1]


def _alike(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    rest = (first.keys() | second.keys()) - {"results", "seconds"}
    return (
        all(first.get(key) == second.get(key) for key in rest)
        and len(first["results"]) == len(second["results"])
        and all(map(_same_bits, first["results"], second["results"]))
    )


def _same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return first.tolist() == second.tolist() if first.dtype.hasobject else first.tobytes() == second.tobytes()
