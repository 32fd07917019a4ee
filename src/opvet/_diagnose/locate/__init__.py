"""From a model to its faulty nodes."""

from .reach import reaches_output
from .search import Search, Site

__all__ = ["Search", "Site", "reaches_output"]
