"""Errors of opvet's own that concern one case. They are counted and logged, and the run goes on."""

from __future__ import annotations

import contextlib
import enum
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from .._backends.check import OutOfTime, is_own_failure
from .._errors import UsageError, first_line
from .._judge import Outcome
from .._report.text import counted


class Activity(str, enum.Enum):
    """What opvet was doing when it failed."""

    MAKING = "making a case"
    CHECKING = "checking a case"
    DIAGNOSING = "diagnosing a case"
    REPORTING = "reporting a case"


class OwnErrors:
    """Collects such errors for the report. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[tuple[Activity, str], dict[str, Any]] = {}  # by activity and kind of error

    @property
    def entries(self) -> list[dict[str, Any]]:
        """`errors` of `report.json`."""
        with self._lock:
            return [dict(entry) for entry in self._entries.values()]

    @property
    def notes(self) -> list[str]:
        """A sentence for each kind of error."""
        return [
            f"opvet itself failed {counted(each['count'], 'time')} while {each['stage']}: {each['error']}. "
            "This says nothing about the backend."
            for each in self.entries
        ]

    @property
    def unchecked(self) -> int:
        """How many checks they have cost."""
        return sum(
            each["count"] for each in self.entries if each["stage"] in (Activity.MAKING, Activity.CHECKING)
        )

    @contextlib.contextmanager
    def contained(self, activity: Activity) -> Iterator[None]:
        """An error in the block is counted, and the run goes on. Bad input and lack of time still end it."""
        try:
            yield
        except (OutOfTime, UsageError):
            raise
        except Exception as error:
            lines = "".join(traceback.format_exception(error)).splitlines()
            self._enter(activity, f"{type(error).__name__}: {first_line(error)}", lines)

    def note(self, outcome: Outcome) -> None:
        """Count the error that a checker caught, if that is why this case is undecided."""
        if is_own_failure(outcome):
            self._enter(Activity.CHECKING, outcome.reason.partition(": ")[2], [])

    def _enter(self, activity: Activity, error: str, lines: list[str]) -> None:
        with self._lock:
            first = {"stage": activity.value, "error": error, "count": 0, "traceback": lines}
            self._entries.setdefault((activity, error.partition(":")[0]), first)["count"] += 1
