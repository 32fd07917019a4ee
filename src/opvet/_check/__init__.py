"""Program × backend → Outcome: the one question that every feature asks."""

from .checker import Checker, OutOfTime

__all__ = ["Checker", "OutOfTime"]
