"""What a worker's reply means."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..._dialects import Evaluation, Noise, Precision, try_evaluate
from ..._judge import Outcome, Symptom, Verdict, judge
from ..._program import Program


def outcome_of(
    program: Program,
    expected: Evaluation,
    reply: Mapping[str, Any],
    witness: Callable[[], Mapping[str, np.ndarray] | None] | None = None,
) -> Outcome:
    if "declined" in reply:
        return Outcome(Verdict.UNSUPPORTED, _one_line(reply["declined"]), expected=expected)
    precision = Precision(**reply.get("precision") or {})
    if "threw" in reply and not spoils_process(reply["threw"]) and _rounding_invalidates(program, precision):
        return Outcome(Verdict.UNDECIDED, "rounding errors alone make the program invalid", expected=expected)
    for symptom in (Symptom.THREW, Symptom.DIED, Symptom.HUNG):
        if symptom.value in reply:
            return Outcome(Verdict.CRASH, _one_line(reply[symptom.value]), symptom, expected=expected)
    if len(reply["results"]) != len(expected.values):
        reason = f"{len(reply['results'])} results came, where {len(expected.values)} should have"
        return Outcome(Verdict.WRONG, reason, Symptom.SHAPE, expected=expected)
    actual = dict(zip(expected.values, reply["results"], strict=True))
    damage = (Symptom(reply["damage"][0]), reply["damage"][1]) if reply.get("damage") else None
    outcome = judge(program, expected, actual, precision, witness, damage)
    outcome = _unless_left_out(outcome, next((why for _, why in reply.get("left_out") or ()), None))
    return replace(outcome, seconds=reply["seconds"])


def _rounding_invalidates(program: Program, precision: Precision) -> bool:
    """As where a length is a sum of rounded durations, and must match that of an input."""
    noises = (Noise(seed, gain, precision) for seed, gain in enumerate((2, -2)))
    return len(program.nodes) > 1 and any(try_evaluate(program, noise) is None for noise in noises)


def _unless_left_out(outcome: Outcome, reason: str | None) -> Outcome:
    """What ran partly on the host can be wrong, but it cannot pass for the delegate."""
    if reason is None or outcome.verdict.faulty:
        return outcome
    return Outcome(Verdict.UNSUPPORTED, _one_line(reason), expected=outcome.expected)


def spoils_process(error: str) -> bool:
    """After a device error, such as an illegal memory access, every later call fails too."""
    return (
        re.search(r"(?i)accelerator|(cuda|hip|musa|device)[ _-]?(error|lost|side)|_STATUS_|illegal", error)
        is not None
    )


def _one_line(text: str) -> str:
    """A runtime's error often ends with its reason, after a long C++ signature."""
    line = " ".join(text.split())
    return line if len(line) <= 400 else f"{line[:200]} ... {line[-195:]}"
