"""Whether a backend's results are within what correct arithmetic allows."""

from .outcome import Doubt, Mismatch, Outcome, Symptom, Verdict, undecided
from .verdict import judge

__all__ = ["Doubt", "Mismatch", "Outcome", "Symptom", "Verdict", "judge", "undecided"]
