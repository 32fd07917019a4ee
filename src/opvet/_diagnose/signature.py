"""The features of a failure that must stay the same while its case is shrunk or varied."""

from __future__ import annotations

import difflib
import enum
import re
from dataclasses import dataclass

import numpy as np

from .._judge import Mismatch, Outcome, Symptom, Verdict

_GROSS = 0.01  # an error of this share of the value is no rounding in any type
_CLEARLY_IMPRECISE = 2.0  # allowances
_SAME_MESSAGE = 0.75


class Sign(str, enum.Enum):
    """What a wrong element holds."""

    BLANK = "blank"  # zero, NaN or infinity, as memory that was never written does
    NUMBER = "number"  # any other number
    LOST = "lost"  # anything but the NaN or infinity that it should hold


@dataclass(frozen=True)
class FailureSignature:
    """Tells whether two outcomes may come from the same fault."""

    verdict: Verdict
    symptom: Symptom | None
    message: str = ""  # of a crash, without its numbers and names
    signs: frozenset[Sign] = frozenset()
    clear: bool = True  # well away from rounding noise

    @staticmethod
    def of(outcome: Outcome) -> FailureSignature:
        verdict, symptom, mismatch = outcome.verdict, outcome.symptom, outcome.mismatch
        if symptom is Symptom.THREW:
            return FailureSignature(
                verdict, symptom, re.sub(r"'[^']*'|\"[^\"]*\"|[\d\W]+", " ", outcome.reason)[:200]
            )
        if mismatch is None or mismatch.expected.dtype.kind in "OUS":
            return FailureSignature(verdict, symptom)
        if verdict is Verdict.IMPRECISE:
            return FailureSignature(verdict, symptom, clear=mismatch.excess >= _CLEARLY_IMPRECISE)
        return FailureSignature(verdict, symptom, "", _signs(mismatch), _is_gross(mismatch))

    def resembles(self, other: FailureSignature) -> bool:
        """Whether the same fault could show in both ways."""
        if (self.verdict, self.symptom) != (other.verdict, other.symptom):
            return False
        matcher = difflib.SequenceMatcher(None, self.message.split(), other.message.split())
        return matcher.ratio() >= _SAME_MESSAGE

    def is_kept_by(self, other: FailureSignature) -> bool:
        """Whether `other` shows nothing new, and is no nearer to noise."""
        return self.resembles(other) and other.signs <= self.signs and other.clear >= self.clear


def _signs(mismatch: Mismatch) -> frozenset[Sign]:
    expected, actual = mismatch.expected[mismatch.bad], mismatch.actual[mismatch.bad]
    if expected.dtype.kind not in "fc":
        return frozenset({Sign.NUMBER})
    lost = ~np.isfinite(expected)
    blank = ~lost & ((actual == 0) | ~np.isfinite(actual))
    found = {Sign.LOST: lost, Sign.BLANK: blank, Sign.NUMBER: ~lost & ~blank}
    return frozenset(sign for sign, where in found.items() if where.any())


def _is_gross(mismatch: Mismatch) -> bool:
    expected, actual = mismatch.expected[mismatch.bad], mismatch.actual[mismatch.bad]
    if expected.dtype.kind not in "fc":
        return True
    with np.errstate(all="ignore"):
        return not (abs(actual - expected) < _GROSS * abs(expected)).all()
