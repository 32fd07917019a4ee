"""Runs a Program on a backend and gives an Outcome. Every command checks its cases through this."""

from ..._errors import Lost, OutOfTime
from .checker import Checker
from .failures import after_error, is_own_failure
from .head_start import import_reference

__all__ = ["Checker", "Lost", "OutOfTime", "after_error", "import_reference", "is_own_failure"]
