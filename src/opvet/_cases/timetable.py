"""How one worker's time is divided between new cases and the diagnosis of faulty ones."""

from __future__ import annotations

import math

_SERIOUS_SHARE = 0.35  # of the time so far, for `wrong` and `crash` findings
_IMPRECISE_SHARE = 0.05
_CLOSING_SHARE = 0.2  # the most, at the budget's end, that is kept for the serious ones that still wait
_LEAST_SECONDS, _MOST_SECONDS = 3.0, 30.0  # for one finding
_UNHURRIED_SECONDS = 300.0  # in a counted sweep: long enough that a busy machine gives the same finding
_BURST_SECONDS = 8.0  # past its share, once begun: findings of unrelated operators share one restart


class Timetable:
    """Times are on the clock of `time.monotonic`. The deadline may be infinite."""

    def __init__(self, started: float, deadline: float, slow: bool = False, counted: bool = False) -> None:
        self._counted = counted
        self._factor = 3 if slow else 1  # where each check lowers a graph
        self._started = started
        self._deadline = deadline
        self._spent = {True: 0.0, False: 0.0}  # on serious findings, and on the others
        self._serious_done = 0
        self._bursting = False

    def allowed(self, serious: bool) -> float:
        """The seconds that one diagnosis may take."""
        if self._counted:
            return min(
                max((self._deadline - self._started) / 4, _LEAST_SECONDS), _UNHURRIED_SECONDS * self._factor
            )
        share = (self._deadline - self._started) / (12 if serious else 40)
        return min(max(share, _LEAST_SECONDS), _MOST_SECONDS * self._factor)

    def charge(self, serious: bool, seconds: float) -> None:
        self._spent[serious] += seconds
        self._serious_done += serious

    def diagnosis_is_due(self, now: float, serious: int) -> bool:
        """Whether a waiting case comes before the next new one, given how many serious ones wait."""
        if self._deadline == math.inf:
            return True
        elapsed = now - self._started
        if not serious:
            return self._spent[False] <= _IMPRECISE_SHARE * elapsed
        usual = self._spent[True] / max(self._serious_done, 1)
        kept = min(2 * usual * serious, _CLOSING_SHARE * (self._deadline - self._started))
        burst = self._bursting * min(_BURST_SECONDS, (self._deadline - self._started) / 15)
        self._bursting = self._spent[True] <= _SERIOUS_SHARE * elapsed + burst
        return self._bursting or self._deadline - now < kept
