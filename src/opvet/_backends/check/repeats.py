"""Saves judging the same results twice, when one Program is run again and again, as under each switch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from ..._dialects import Evaluation, dialect
from ..._judge import Outcome
from ..._program import Program
from ..._program.sequence import same_bits
from .. import Reply
from .replies import overlaps_of

_KEPT = 3  # with the fault, without it, and one more


class Repeats:
    """One Program, with the reference's results and the outcomes of its latest distinct replies."""

    def __init__(self, program: Program, expected: Evaluation) -> None:
        self.program, self.expected = program, expected
        self._judged: deque[tuple[Reply, Outcome]] = deque(maxlen=_KEPT)

    def outcome(self, reply: Reply, judge: Callable[[], Outcome]) -> Outcome:
        """The outcome of an earlier reply with the same results, or else what `judge` gives."""
        if not reply.ran:
            return judge()
        for earlier, outcome in self._judged:
            if _alike(earlier, reply):
                return replace(outcome, seconds=reply.seconds)
        self._judged.append((reply, judge()))
        return self._judged[-1][1]


def repeats_results(known: Outcome, reply: Reply) -> bool:
    """Whether a reply has the very results of an earlier outcome, and nothing else to report."""
    clean = reply.ran and not (reply.damage or reply.overwrote) and len(reply.results) == len(known.actual)
    return clean and all(map(same_bits, reply.results, known.actual.values()))


def passes_as(known: Outcome, program: Program, reply: Reply) -> bool:
    """Whether a reply to another Program has the results of an outcome, in memory where they may be."""
    if reply.left_out or not (known.expected and repeats_results(known, reply)):
        return False
    overlaps = overlaps_of(reply, known.expected)
    return not (overlaps and dialect(program.dialect).wrong_alias(program, overlaps))


def _alike(first: Reply, second: Reply) -> bool:
    ignored = {"results": (), "seconds": 0}
    return (
        vars(first) | ignored == vars(second) | ignored
        and len(first.results) == len(second.results)
        and all(map(same_bits, first.results, second.results))
    )
