"""How long `verify` goes on without `--time`, once a fault has settled its exit status."""

from __future__ import annotations

import math
import time

from ..._diagnose.budget import default_seconds
from ..._diagnose.locate import Locator
from ..._judge import Verdict
from ..._session.session import Session

# These are shares of `default_seconds`, which is 90 s on most backends. The first two count from the start.
_CHECKS_END, _RUN_END, _FOR_A_FINDING, _LEAST_DIAGNOSIS = 0.8, 1.15, 0.1, 0.3
_FURTHER = 0.3  # of the time that the needed checks took: for further checks, and again for diagnosis


class Schedule:
    """Make it when the nodes and the whole have been checked. Those are never cut short.

    Nothing else is either while the run could still exit 0.
    """

    def __init__(self, session: Session, search: Locator, began: float) -> None:
        self._session, self._search, self._began = session, search, began
        self._unit, now = default_seconds(session.checker.backend), time.monotonic()
        self._further = _FURTHER * (now - began)
        self._checks_end = max(began + _CHECKS_END * self._unit, now + self._further)

    @property
    def _is_settled(self) -> bool:
        settings = self._session.settings
        if settings.seconds or settings.known or settings.write_known:  # a known failure settles nothing
            return False
        return any(site.outcome.verdict is not Verdict.IMPRECISE for site in self._search.sites)

    def left(self) -> float:
        """The seconds that remain for looking for further faults."""
        return self._checks_end - time.monotonic() if self._is_settled else math.inf

    def for_diagnosis(self) -> float:
        """The seconds for shrinking and explaining all findings, if there is no `--time`."""
        shares = _FOR_A_FINDING * len(self._session.finding_set.findings), _LEAST_DIAGNOSIS
        rest = self._began + _RUN_END * self._unit - time.monotonic()
        return min(max(max(shares) * self._unit, self._further, rest), self._unit)
