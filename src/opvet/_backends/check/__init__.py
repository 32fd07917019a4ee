"""Runs a Program on a backend and gives an Outcome. Every command checks its cases through this."""

from ..._errors import Lost, OutOfTime
from .checker import Checker
from .failures import is_own_failure

__all__ = ["Checker", "Lost", "OutOfTime", "is_own_failure"]
