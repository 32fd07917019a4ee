"""Replacing one element type by another throughout a Program."""

from __future__ import annotations

from dataclasses import replace

from onnx import numpy_helper

from ..._program import Arg, Blob, Program, dtypes, edits
from . import elements, reading


def retyped(program: Program, old: str, new: str) -> Program:
    """See `Dialect.retyped`. It also reaches into subgraphs, and into tensors that are attributes."""
    before, after = elements.code_of(old), elements.code_of(new)

    def changed(arg: Arg) -> Arg:
        if not isinstance(arg, Blob):
            return arg
        attribute = reading.parse_attribute(arg.data)
        for tensor in (each for each in reading.tensors_in(attribute) if each.data_type == before):
            tensor.CopyFrom(
                numpy_helper.from_array(dtypes.convert(elements.read_tensor(tensor), new), tensor.name)
            )
        for graph in reading.graphs_in(*reading.subgraphs(attribute)):
            for inner in (each for node in graph.node for each in node.attribute):
                if inner.name in ("to", "dtype") and inner.i == before:
                    inner.i = after
            for value in (*graph.input, *graph.output, *graph.value_info):
                if value.type.tensor_type.elem_type == before:
                    value.type.tensor_type.elem_type = after
        return replace(arg, data=attribute.SerializeToString())

    program = edits.retyped(program, old, new, everywhere=True)
    nodes = (
        replace(node, args={key: changed(arg) for key, arg in node.args.items()}) for node in program.nodes
    )
    return replace(program, nodes=tuple(nodes))
