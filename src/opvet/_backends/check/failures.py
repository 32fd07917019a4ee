"""A failure of opvet's own is no finding. It leaves one case undecided."""

from __future__ import annotations

from ..._errors import NoReference, first_line
from ..._judge import Outcome
from ..._judge.outcome import Doubt, undecided


def after_error(error: Exception) -> Outcome:
    """The outcome of a case on which the reference or opvet raised `error`."""
    if isinstance(error, NoReference):
        return undecided(Doubt.NO_REFERENCE, f"no reference: {error}")
    return undecided(Doubt.OWN_ERROR, f"an error in opvet: {type(error).__name__}: {first_line(error)}")


def after_adapter_error(text: str) -> Outcome:
    """The outcome of a case on which the worker or its adapter failed."""
    return undecided(Doubt.OWN_ERROR, "an error in the adapter: " + " ".join(text.split())[:300])


def is_own_failure(outcome: Outcome) -> bool:
    """Whether a case is undecided because opvet or the adapter failed on it."""
    return outcome.doubt is Doubt.OWN_ERROR
