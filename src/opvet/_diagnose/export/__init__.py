"""Compares a deployed graph with its source, both in the reference, and finds where their meanings part.

`Comparison(source, deployed).differences()` gives those places. Afterwards `pairs` holds the matched tensors.
"""

from .comparison import Cause, Comparison, Difference
from .parts import compare_parts

__all__ = ["Cause", "Comparison", "Difference", "compare_parts"]
