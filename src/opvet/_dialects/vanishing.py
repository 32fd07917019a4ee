"""A sum that nearly cancels may come out as exactly 0, which noise never hits and a cast to bool shows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .._program import Node, Program
from .contract import Trait


def tested_for_zero(
    program: Program, is_test: Callable[[Node], bool], traits: Callable[[Node], Trait]
) -> set[str]:
    """The values that such a test reads, as they are or through exact nodes."""
    tested: set[str] = set()
    for node in reversed(program.nodes):
        if is_test(node) or (not tested.isdisjoint(node.outputs) and Trait.EXACT in traits(node)):
            tested.update(node.reads)
    return tested


def vanishes(noisy: np.ndarray, plain: np.ndarray) -> np.ndarray:
    """Where noise moves a value by as much as its size. One that is 0 already must be free to move."""
    return np.asarray((plain != 0) & np.isfinite(noisy) & (np.abs(noisy - plain) >= np.abs(plain)))
