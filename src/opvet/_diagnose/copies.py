"""Finding values that a backend cannot even copy. They spoil every operator, and count as one fault."""

from __future__ import annotations

from collections.abc import Iterator

from .._dialects import FEATURES, dialect
from .._program import Program


def copies(program: Program) -> Iterator[Program]:
    """A Program that only copies it, for each input that is no constant.

    There are none in a dialect with mutation, whose inputs are read back in every check anyway.
    """
    if FEATURES[program.dialect].has_mutation or is_copy(program):
        return
    node = dialect(program.dialect).copy_node("x", "y")
    for tensor in program.inputs.values():
        if not tensor.constant:
            yield Program(program.dialect, {"x": tensor}, (node,), ("y",), {"": program.opsets[""]})


def is_copy(program: Program) -> bool:
    """Whether it is a Program like those that `copies` gives."""
    if FEATURES[program.dialect].has_mutation:
        return False
    return [node.op for node in program.nodes] == [dialect(program.dialect).copy_node("x", "y").op]
