"""From a worker's reply to an Outcome."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ..._dialects import Evaluation, Noise, Precision, try_evaluate
from ..._judge import Outcome, Symptom, Verdict, judge
from ..._judge.outcome import Doubt, undecided
from ..._judge.subnormals import Judge
from ..._program import Program
from .. import Reply, ReplyStatus
from .failures import after_adapter_error

_CRASHES = {ReplyStatus.THREW: Symptom.THREW, ReplyStatus.DIED: Symptom.DIED, ReplyStatus.HUNG: Symptom.HUNG}


def judge_reply(
    program: Program,
    expected: Evaluation,
    reply: Reply,
    witness: Callable[[], Mapping[str, np.ndarray] | None] | None = None,
    review: Callable[[Outcome, Judge], Outcome] | None = None,
) -> Outcome:
    """The verdict on a reply to a case.

    `witness` gives another runtime's results, if the judge asks. `review` may have the results judged again.
    """
    unrun = partial(Outcome, reason=_one_line(reply.reason), expected=expected, retryable=reply.retryable)
    if reply.status is ReplyStatus.DECLINED:
        return unrun(Verdict.UNSUPPORTED)
    if reply.status is ReplyStatus.SPOILT:
        return unrun(Verdict.UNDECIDED, retryable=True)
    precision = Precision(**reply.precision)
    if reply.status is ReplyStatus.THREW and not reply.spoilt and _rounding_invalidates(program, precision):
        outcome = undecided(Doubt.ROUNDING, "rounding errors alone make the program invalid")
        return replace(outcome, expected=expected)
    if reply.status in _CRASHES:
        return unrun(Verdict.CRASH, symptom=_CRASHES[reply.status])
    if not reply.ran:
        return after_adapter_error(reply.reason)
    if len(reply.results) != len(expected.values):
        reason = f"{len(reply.results)} results came, where {len(expected.values)} should have"
        return Outcome(Verdict.WRONG, reason, Symptom.SHAPE, expected=expected)
    actual = dict(zip(expected.values, reply.results, strict=True))
    damage = (Symptom(reply.damage[0]), reply.damage[1]) if reply.damage else None
    overlaps = overlaps_of(reply, expected)
    judged = partial(judge, precision=precision, witness=witness, damage=damage, overlaps=overlaps)
    outcome = judged(program, expected, actual)
    outcome = review(outcome, judged) if review else outcome
    if reply.overwrote and outcome.verdict is not Verdict.WRONG:
        reason, symptom = "a result of an earlier call has changed", Symptom.RESULT_CHANGED
        outcome = Outcome(Verdict.WRONG, reason, symptom, expected=expected, actual=outcome.actual)
    return as_placed(outcome, reply)


def as_placed(outcome: Outcome, reply: Reply) -> Outcome:
    """The outcome with the reply's time. If a part of the case ran on the host, it may fail but not pass."""
    if reply.left_out and not outcome.verdict.faulty:
        outcome = Outcome(Verdict.UNSUPPORTED, _one_line(reply.left_out[0][1]), expected=outcome.expected)
    return outcome.changed(seconds=reply.seconds)


def overlaps_of(reply: Reply, expected: Evaluation) -> dict[str, list[str]]:
    """`Reply.overlaps`, with names in place of the results' places."""
    names = list(expected.values)
    found: dict[str, list[str]] = {}
    for tensor, places in reply.overlaps:
        found.setdefault(tensor if isinstance(tensor, str) else names[tensor], []).extend(
            names[place] for place in places
        )
    return found


def _rounding_invalidates(program: Program, precision: Precision) -> bool:
    """Whether rounding alone can make it throw, as where a computed length must match that of an input."""
    noises = (Noise(seed, gain, precision) for seed, gain in enumerate((2, -2)))
    return len(program.nodes) > 1 and any(try_evaluate(program, noise) is None for noise in noises)


def _one_line(text: str) -> str:
    """Keep both ends of a long error: the reason often follows a long C++ signature."""
    line = " ".join(text.split())
    return line if len(line) <= 400 else f"{line[:200]} ... {line[-195:]}"
