"""Locating the faulty nodes of a model."""

from .reach import reaches_output
from .search import Search, Site

__all__ = ["Search", "Site", "reaches_output"]
