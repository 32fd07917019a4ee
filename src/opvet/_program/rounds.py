"""Programs that differ only in the values fed to them can share one compiled graph."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from .graph import Program
from .recipes import Recipe
from .tensor import Tensor

ROUNDS = 4  # sets of values that a sweep feeds to each graph, where compiling is dear

T = TypeVar("T")


def in_rounds(members: Sequence[T], program_of: Callable[[T], Program]) -> list[list[T]]:
    """Group members into packs that all compile to the same graph, and together hold every member.

    A graph that has fewer members than there are packs repeats its last one.
    """
    alike: dict[Hashable, list[T]] = {}
    for member in members:
        alike.setdefault(graph_of(program_of(member)), []).append(member)
    count = max(map(len, alike.values()), default=0)
    return [[same[min(turn, len(same) - 1)] for same in alike.values()] for turn in range(count)]


def graph_of(program: Program) -> Hashable:
    """A key that is equal for Programs that differ only in the values of inputs that are no constants."""
    nodes = repr([(node.op, node.variant, node.args, node.outputs) for node in program.nodes])
    return nodes, program.outputs, tuple((name, _form(tensor)) for name, tensor in program.inputs.items())


def _form(tensor: Tensor) -> Hashable:
    held: Hashable = None
    if tensor.constant:
        data = tensor.data
        held = repr(data) if isinstance(data, Recipe) else hashlib.sha1(data.tobytes()).digest()
    return tensor.shape, tensor.dtype, tensor.layout, tensor.dynamic, held
