"""Whether a backend's results are within what correct arithmetic allows."""

from .outcome import Mismatch, Outcome, Symptom, Verdict
from .verdict import judge

__all__ = ["Mismatch", "Outcome", "Symptom", "Verdict", "judge"]
