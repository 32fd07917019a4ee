"""Programs as ONNX models."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from ..._errors import InvalidProgram, NoReference
from ..._program import Blob, Node, Program, Tensor, dtypes
from ..contract import Evaluation
from . import elements, reading, schema

_MOST_BYTES = (1 << 31) - (1 << 26)  # protobuf cannot serialise 2 GiB
_FIELDS = {
    AttributeProto.INT: "i",
    AttributeProto.FLOAT: "f",
    AttributeProto.INTS: "ints",
    AttributeProto.FLOATS: "floats",
}
_LEAST_IR = 4  # the first in which an initializer need not be an input, and so is a constant
_IR_BY_OPSET = {row[2]: row[1] for row in reversed(helper.VERSION_TABLE)}


def _rename(graph: GraphProto, outer: Mapping[str, str], prefix: str) -> None:
    """Give a subgraph's captures their present names, and its own values names that shadow nothing."""
    names = {**outer, **{name: prefix + name for name in reading.defined_names(graph) if name}}
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for attribute in node.attribute:
            for inner in reading.subgraphs(attribute):
                _rename(inner, names, prefix + "/")


def write_node(proto: NodeProto, node: Node, opsets: Mapping[str, int]) -> None:
    found = schema.signature_of(node, opsets)
    inputs, attributes = schema.split_args(node, found)
    proto.op_type = node.op
    proto.input.extend(inputs)
    proto.output.extend(node.outputs)
    if node.variant:
        proto.domain = node.variant
    for name, value in attributes.items():
        kind: Any = found.attributes.get(name) if found else None
        if isinstance(value, Blob):
            attribute = reading.parse_attribute(value.data)
            attribute.name = name
            if any(tensor.data_location == tensor.EXTERNAL for tensor in reading.tensors_in(attribute)):
                raise InvalidProgram(f"attribute {name} refers to a file")
            captures = {inner: ref.name for inner, ref in value.captures}
            for graph in reading.subgraphs(attribute):
                _rename(graph, captures, f"{next(filter(None, node.outputs), '')}/{name}/")
            proto.attribute.append(attribute)
        elif kind in _FIELDS:
            proto.attribute.add(name=name, type=kind, **{_FIELDS[kind]: value})
        else:
            proto.attribute.append(helper.make_attribute(name, value, attr_type=kind))


def _write_input(proto: ValueInfoProto, name: str, tensor: Tensor) -> None:
    proto.name = name
    declared = proto.type.tensor_type
    declared.elem_type = elements.code_of(tensor.dtype)
    declared.shape.SetInParent()
    for axis, extent in enumerate(tensor.shape):
        if axis in tensor.dynamic:  # equal extents share a symbol, as they do in an exported model
            declared.shape.dim.add(dim_param=f"n{extent}")
        else:
            declared.shape.dim.add(dim_value=extent)


def _write_outputs(graph: GraphProto, program: Program, expected: Evaluation | None) -> None:
    """Outputs state their type and rank. Their extents are the runtime's to work out."""
    taken = set(program.inputs)
    for name in expected.values if expected else dict.fromkeys(program.outputs):
        output = graph.output.add(name=name)
        if name in program.inputs:
            taken.update(other for node in program.nodes for other in node.outputs)
            while output.name in taken:
                output.name += "_out"
            taken.add(output.name)
            graph.node.add(op_type="Identity", input=[name], output=[output.name])
        if expected:
            declared = output.type.tensor_type
            declared.elem_type = elements.code_of(expected.values[name].dtype)
            declared.shape.SetInParent()
            for _ in expected.values[name].data.shape:
                declared.shape.dim.add()


def _embedded(program: Program) -> set[str]:
    """The constants that become initializers: all, unless the model would be too large to serialise."""
    sizes = {
        name: tensor.size * dtypes.numpy_dtype(tensor.dtype).itemsize
        for name, tensor in program.inputs.items()
        if tensor.constant
    }
    while sum(sizes.values()) > _MOST_BYTES:
        del sizes[max(sizes, key=sizes.__getitem__)]
    return set(sizes)


def _build(program: Program, expected: Evaluation | None, embedded: set[str]) -> ModelProto:
    if expected is None:
        from . import evaluate  # whose borrowed kernels need `write_node`

        with suppress(InvalidProgram, NoReference):
            expected = evaluate(program)
    opset = program.opsets.get("", 0)
    model = ModelProto(ir_version=max(_IR_BY_OPSET.get(opset, _LEAST_IR), _LEAST_IR))
    for domain, version in program.opsets.items():
        model.opset_import.add(domain=domain, version=version)
    graph = model.graph
    graph.name = "case"
    for name, tensor in program.inputs.items():
        if name in embedded:
            elements.write_tensor(graph.initializer.add(), name, tensor.values)
        else:
            _write_input(graph.input.add(), name, tensor)
    named = {""}
    for node in program.nodes:
        proto = graph.node.add()
        write_node(proto, node, program.opsets)
        if node.name not in named:  # runtimes refuse a name that comes twice, as it may in a pack
            named.add(node.name)
            proto.name = node.name
    _write_outputs(graph, program, expected)
    return model


def to_proto(program: Program, expected: Evaluation | None = None) -> ModelProto:
    """The Program as a model of the lowest IR version that suits its opset.

    The outputs' types come from `expected`, or else from a run of the reference.
    """
    return _build(program, expected, {name for name, tensor in program.inputs.items() if tensor.constant})


def encode(program: Program, expected: Evaluation | None) -> dict[str, Any]:
    embedded = _embedded(program)
    model = _build(program, expected, embedded)
    return {
        "model": model.SerializeToString(),
        "inputs": [(name, tensor.values) for name, tensor in program.inputs.items() if name not in embedded],
        "outputs": [output.name for output in model.graph.output],
    }
