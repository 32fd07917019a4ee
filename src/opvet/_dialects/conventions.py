"""Results that no specification states, but on which the usual implementations agree."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from .._errors import InvalidProgram, NoReference
from .._program import Node, Program, Symbol, Tensor, dtypes
from .._program.graph import refs_in
from . import Tag, dialect, operator_of, try_evaluate

_WRAPS = (
    "The exact result does not fit {}. That it wraps round is a convention, which no specification states."
)
_TRUNCATES = "The cast rounds to nearest. That it truncates is a convention, which no specification states."
_POSITIONS = frozenset({"axes", "axis", "indices", "index"})  # operands that are not computed on


def broken_convention(
    program: Program, name: str, expected: np.ndarray, actual: np.ndarray, bad: np.ndarray
) -> str:
    """A note for the user if only a convention defines all the `bad` elements of this result, else ""."""
    dtype = dtypes.name_of(expected.dtype)
    if not dtypes.is_integer(dtype) or actual.shape != expected.shape or not bad.any():
        return ""
    index = _producer(program, name)
    if index is None or not operator_of(program.nodes[index]).tags & (Tag.CAST | Tag.WRAPS):
        return ""
    node = program.nodes[index]
    try:
        operands = dialect(program.dialect).trace(program).operands[index]
    except (InvalidProgram, NoReference):
        return ""
    if len(operands) < len(node.reads):
        return ""
    if Tag.CAST in operator_of(node).tags:
        source = operands[next(refs_in(node.args["src"])).name if "src" in node.args else node.reads[0]]
        if len(node.outputs) != 1:  # a list of tensors
            return ""
        values = np.broadcast_to(dtypes.widen(source.values), bad.shape)[bad]
        nearest = (
            dtypes.is_float(source.dtype) and (np.abs(actual[bad].astype(np.float64) - values) <= 0.5).all()
        )
        return _TRUNCATES if nearest else ""
    exact = _in_floats(program, node, operands, name)
    if exact is None or exact.shape != bad.shape:
        return ""
    least, most = dtypes.integer_range(dtype)
    return _WRAPS.format(dtype) if ((exact < float(least)) | (exact >= float(most + 1)))[bad].all() else ""


def _producer(program: Program, name: str) -> int | None:
    """The index of the node that gives a result. For an input, that is the last node to use it."""
    among = [
        index
        for index, node in enumerate(program.nodes)
        if name in (node.reads if name in program.inputs else node.outputs)
    ]
    return among[-1] if among else None


def _in_floats(program: Program, node: Node, operands: Mapping[str, Tensor], name: str) -> np.ndarray | None:
    """The node's result if its integers were floats, which do not overflow."""
    terms = {ref.name for key, arg in node.args.items() if key not in _POSITIONS for ref in refs_in(arg)}
    inputs = {
        key: Tensor.of(tensor.values.astype(np.float64)) if key in terms else tensor
        for key, tensor in operands.items()
    }
    wide = Symbol("dtype", "float64")
    args = {
        key: wide if isinstance(arg, Symbol) and arg.kind == "dtype" else arg
        for key, arg in node.args.items()
    }
    outputs = tuple(filter(None, node.outputs))
    found = try_evaluate(replace(program, inputs=inputs, nodes=(replace(node, args=args),), outputs=outputs))
    return found.values[name].data if found and name in found.values else None
