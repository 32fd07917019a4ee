"""A Program: a small graph of operator calls with its inputs. Every stage speaks it."""

from .graph import GRADIENT, Arg, Blob, Node, Program, Ref, Symbol
from .layout import Layout
from .recipes import Recipe
from .tensor import Tensor

__all__ = ["GRADIENT", "Arg", "Blob", "Layout", "Node", "Program", "Recipe", "Ref", "Symbol", "Tensor"]
