"""Calls that a fork has survived. Sending a model's weights there again would take a third more time."""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

from .._program import Node, Program
from .._program.cut import Trace

_T = TypeVar("_T")

_operands: weakref.WeakKeyDictionary[Node, dict[str, tuple[weakref.ref[Any], object]]] = (
    weakref.WeakKeyDictionary()
)


def noted(result: _T) -> _T:
    """Takes what a fork gave back. A Trace says on which operands each node ran."""
    if isinstance(result, Trace):
        for node, operands in zip(result.program.nodes, result.operands, strict=True):
            if len(operands) == len(node.reads):
                _operands[node] = {
                    name: (weakref.ref(tensor.data), (tensor.shape, tensor.dtype, tensor.layout))
                    for name, tensor in operands.items()
                }
    return result


def has_run(program: Program) -> bool:
    """Whether it is a part of a traced Program, on the very operands of the trace."""
    made = {name for node in program.nodes for name in node.outputs}
    for node in program.nodes:
        known = _operands.get(node)
        if known is None:
            return False
        for name in known.keys() - made:
            data, form = known[name]
            tensor = program.inputs.get(name)
            if (
                tensor is None
                or tensor.data is not data()
                or (tensor.shape, tensor.dtype, tensor.layout) != form
            ):
                return False
    return True
