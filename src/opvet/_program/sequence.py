"""Several calls of one loaded model: Programs that differ only in their inputs and in plain numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .graph import Arg, Program
from .tensor import Tensor


def calls_of(program: Program) -> list[Program]:
    """The calls that one loaded model is to make, the Program's own last. Empty unless it is `same_model`.

    A constant that differs between them becomes an input.
    """
    if not (program.same_model and program.earlier and all(same_graph(c, program) for c in program.earlier)):
        return []
    calls = [*program.earlier, program.without_earlier()]
    fixed = {
        name: tensor.constant and all(same_values(call.inputs[name], tensor) for call in program.earlier)
        for name, tensor in program.inputs.items()
    }

    def aligned(call: Program) -> Program:
        own = {name: call.inputs[name] for name in fixed}
        inputs = {n: x if x.constant == fixed[n] else replace(x, constant=fixed[n]) for n, x in own.items()}
        is_same = list(inputs.items()) == list(call.inputs.items()) and call.options == program.options
        return call if is_same else replace(call, inputs=inputs, options=program.options)

    return list(map(aligned, calls))


def same_graph(first: Program, second: Program) -> bool:
    """Whether they have the same operators, values and arguments, but for numbers."""

    def outline(program: Program) -> object:
        nodes = [
            (node.op, node.variant, node.outputs, {key: _outline(arg) for key, arg in node.args.items()})
            for node in program.nodes
        ]
        return nodes, program.outputs, set(program.inputs), program.opsets

    return outline(first) == outline(second)


def same_call(first: Program, second: Program) -> bool:
    """Whether they have the same numbers and values too."""
    return (
        same_graph(first, second)
        and [node.args for node in first.nodes] == [node.args for node in second.nodes]
        and all(
            x.layout == second.inputs[n].layout and same_values(x, second.inputs[n])
            for n, x in first.inputs.items()
        )
    )


def is_number(arg: Arg) -> bool:
    return type(arg) in (int, float)


def _outline(arg: Arg) -> object:
    return tuple(map(_outline, arg)) if isinstance(arg, tuple) else float if is_number(arg) else arg


def same_values(first: Tensor, second: Tensor) -> bool:
    """Whether they hold the same elements, bit for bit."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return first.data is second.data or same_bits(first.values, second.values)


def same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if first.strides == second.strides and first.ctypes.data == second.ctypes.data:
        return True  # two views of one weight
    return first.tolist() == second.tolist() if first.dtype.hasobject else first.tobytes() == second.tobytes()


def extents_by_call(calls: Sequence[Program], name: str) -> list[tuple[int, ...]]:
    """For each axis of an input, its extent in each call. Empty if its rank varies."""
    shapes = [call.inputs[name].shape for call in calls]
    return list(zip(*shapes, strict=True)) if len(set(map(len, shapes))) == 1 else []
