"""Values that a backend cannot even copy. They spoil every operator that gets them, and are one fault."""

from __future__ import annotations

from collections.abc import Iterator

from .._program import Node, Program, Ref

_COPY = "Identity"


def copies(program: Program) -> Iterator[Program]:
    """A bare copy of each operand that arrives at run time. PyTorch's are read back in every case."""
    for tensor in program.inputs.values() if program.dialect == "onnx" and not is_copy(program) else ():
        if not tensor.constant:
            node = Node(_COPY, {"input": Ref("x")}, ("y",))
            yield Program("onnx", {"x": tensor}, (node,), ("y",), {"": program.opsets[""]})


def is_copy(program: Program) -> bool:
    return [node.op for node in program.nodes] == [_COPY]
