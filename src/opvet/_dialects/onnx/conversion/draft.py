"""What the conversions build on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import version_converter

from ...._errors import InvalidProgram
from ...._program import Arg, Node, Program, Symbol, Tensor, edits
from .. import reading, schema
from ..writing import to_proto

Accepts = Callable[[Program], bool]
"""Whether the backend takes a Program."""

_SMALL = 1024  # a constant that may be a shape, an axis or a scale


def upgraded(program: Program, opset: int) -> Program:
    if program.opsets.get("", opset) >= opset:
        return program
    # Weights go in as inputs: the converter needs only their shapes, and takes no more than 2 GiB.
    light = {
        name: replace(tensor, constant=tensor.constant and tensor.size <= _SMALL)
        for name, tensor in program.inputs.items()
    }
    feeds = {name: tensor.values for name, tensor in light.items() if not tensor.constant}
    try:
        proto = version_converter.convert_version(to_proto(replace(program, inputs=light)), opset)
    except Exception as error:  # it raises whatever its C++ does
        raise InvalidProgram(f"it cannot be brought from opset {program.opsets['']} to {opset}") from error
    newer = reading.from_proto(proto, feeds)
    return replace(newer, inputs={name: program.inputs.get(name, new) for name, new in newer.inputs.items()})


class Draft:
    """A Program that is written anew, node by node."""

    def __init__(self, program: Program) -> None:
        self.program, self.opset = program, program.opsets.get("", 0)
        self.inputs = dict(program.inputs)
        self.nodes: list[Node] = []
        self._taken = {*program.inputs, *(name for node in program.nodes for name in node.outputs)}

    def fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def constant(self, name: str, values: np.ndarray, private: bool) -> str:
        name = self.fresh(name)
        self.inputs[name] = Tensor.of(values, constant=True, private=private)
        return name

    def add(self, op: str, result: str, *operands: str, **attributes: Arg) -> str:
        node = schema.call(op, self.opset, *operands, outputs=[result], **attributes)
        self.nodes.append(replace(node, name=result))
        return result

    def cast(self, name: str, dtype: str, result: str = "") -> str:
        return self.add("Cast", result or self.fresh(f"{name}.{dtype}"), name, to=Symbol("dtype", dtype))

    def finished(self) -> Program:
        live = edits.needed(self.nodes, self.program.outputs)
        read = {*self.program.outputs, *(name for node in live for name in node.reads)}
        inputs = {name: t for name, t in self.inputs.items() if name in read or not t.constant}
        return replace(self.program, inputs=inputs, nodes=reading.uniquely_named(live))
