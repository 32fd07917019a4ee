"""What the conversions to floats and to integers have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from onnx import version_converter

from ...._errors import InvalidProgram
from ...._program import Program
from .. import reading
from ..building import GraphBuilder, Names
from ..writing import to_proto, without_weights

Accepts = Callable[[Program], bool]
"""Asks the backend whether it supports a Program."""

_SMALL = 1024  # a constant of up to so many elements may be a shape, an axis or a scale


def upgraded(program: Program, opset: int) -> Program:
    """The Program in at least this opset. Raises InvalidProgram."""
    if program.opsets.get("", opset) >= opset:
        return program
    light = without_weights(program, _SMALL)  # the version converter takes no more than 2 GiB
    feeds = {name: tensor.values for name, tensor in light.inputs.items() if not tensor.constant}
    try:
        proto = version_converter.convert_version(to_proto(light), opset)
    except Exception as error:  # it raises whatever its C++ does
        raise InvalidProgram(f"it cannot be brought from opset {program.opsets['']} to {opset}") from error
    newer = reading.from_proto(proto, feeds)
    return replace(newer, inputs={name: program.inputs.get(name, new) for name, new in newer.inputs.items()})


class Converter(GraphBuilder):
    """Writes a Program anew, node by node. Each node is either converted or appended to `nodes` as it is."""

    def __init__(self, program: Program, accepts: Accepts) -> None:
        super().__init__(program.opsets.get("", 0), Names.outside(program))
        self.program, self.accepts = program, accepts

    def converted(self) -> Program:
        """The new Program, without the nodes and constants that its outputs do not need."""
        program = self.rebuilt(self.program)
        return replace(program, nodes=reading.uniquely_named(program.nodes))
