"""A failure of opvet's own is no finding. It leaves one case undecided."""

from __future__ import annotations

from ..._errors import NoReference, first_line
from ..._judge import Outcome, Verdict

_OF_OPVET, _OF_ADAPTER = "an error in opvet: ", "an error in the adapter: "


def after_error(error: Exception) -> Outcome:
    if isinstance(error, NoReference):
        return Outcome(Verdict.UNDECIDED, f"no reference: {error}")
    return Outcome(Verdict.UNDECIDED, f"{_OF_OPVET}{type(error).__name__}: {first_line(error)}")


def after_adapter_error(text: str) -> Outcome:
    return Outcome(Verdict.UNDECIDED, _OF_ADAPTER + " ".join(text.split())[:300])


def is_own_failure(outcome: Outcome) -> bool:
    """Whether a case is undecided because opvet or the adapter failed on it."""
    return outcome.reason.startswith((_OF_OPVET, _OF_ADAPTER))
