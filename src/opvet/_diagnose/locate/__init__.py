"""Locating the faulty nodes of a model."""

from .locator import Locator, Site
from .reach import reaches_output

__all__ = ["Locator", "Site", "reaches_output"]
