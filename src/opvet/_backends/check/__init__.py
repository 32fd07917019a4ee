"""Program × backend → Outcome: the one question that every feature asks."""

from ..._errors import Lost, OutOfTime
from .checker import Checker
from .failures import is_own_failure

__all__ = ["Checker", "Lost", "OutOfTime", "is_own_failure"]
