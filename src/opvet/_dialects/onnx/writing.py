"""Writing a Program as an ONNX model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ..._errors import InvalidProgram, NoReference
from ..._program import Blob, Node, Program, Tensor, dtypes, edits
from ..._program.sequence import extents_by_call
from ..._program.tensor import PLAINLY, Storage
from ..contract import Evaluation
from . import elements, reading, schema
from .building import Names

_MOST_BYTES = (1 << 31) - (1 << 26)  # protobuf cannot serialise 2 GiB
LEAST_IR = 4  # from this IR version on, an initializer need not be an input, and so is a constant
_NUMBER_ATTRIBUTES = {"float32": "value_float", "int64": "value_int", "string": "value_string"}
_IR_BY_OPSET = {row[2]: row[1] for row in reversed(helper.VERSION_TABLE)}


def _rename(graph: GraphProto, outer: Mapping[str, str], prefix: str) -> None:
    """Point a subgraph at the current names of outer values, and prefix its own so that none clashes."""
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
    """Fill an empty NodeProto with everything of `node` but its name."""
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
        else:
            proto.attribute.append(helper.make_attribute(name, value, attr_type=kind))


def _write_outputs(graph: GraphProto, program: Program, expected: Evaluation | None) -> None:
    """Declare the type and rank of each output. The runtime has to work out the extents."""
    for name in expected.values if expected else dict.fromkeys(program.outputs):
        output = name
        if name in program.inputs:
            output = Names(reading.defined_names(graph)).fresh(f"{name}_out")
            graph.node.add(op_type="Identity", input=[name], output=[output])
        if expected:
            code, rank = elements.code_of(expected.values[name].dtype), expected.values[name].data.ndim
            graph.output.append(helper.make_tensor_value_info(output, code, [None] * rank))
        else:
            graph.output.add(name=output)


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


def _declared(calls: Sequence[Program], name: str) -> list[int | str]:
    """An input's shape. Equal dynamic extents share a symbol, as they do in an exported model."""
    return [
        f"n{'_'.join(map(str, sizes))}"
        if axis in calls[-1].inputs[name].dynamic or len(set(sizes)) > 1
        else int(sizes[0])
        for axis, sizes in enumerate(extents_by_call(calls, name))
    ]


def _tensor_proto(name: str, values: np.ndarray, storage: Storage) -> TensorProto:
    proto = numpy_helper.from_array(values, name)
    if Storage.TYPED_FIELDS in storage and proto.HasField("raw_data"):
        held = values.real.dtype
        if held.isbuiltin != 1 or held in (np.float16, np.bool_):  # these go as their bits
            held = np.dtype(f"u{held.itemsize}")
        numbers = np.frombuffer(proto.raw_data, held.newbyteorder("<"))
        proto.ClearField("raw_data")
        getattr(proto, helper.tensor_dtype_to_field(proto.data_type)).extend(numbers.tolist())
    return proto


def _write_constant(graph: GraphProto, name: str, tensor: Tensor, storage: Storage) -> None:
    values, sparse = tensor.values, Storage.SPARSE in storage and tensor.shape
    if storage == PLAINLY and values.dtype.kind in "fiu" and values.dtype.isbuiltin == 1:
        data = values.astype(
            values.dtype.newbyteorder("<"), copy=False
        ).tobytes()  # appending would copy it twice
        graph.initializer.add(
            name=name, data_type=elements.code_of(tensor.dtype), dims=values.shape, raw_data=data
        )
        return
    value: Any
    if sparse:
        places = np.flatnonzero(values.astype(bool))
        parts = _tensor_proto(name, values.flat[places], storage), _tensor_proto("", places, storage)
        value = helper.make_sparse_tensor(*parts, values.shape)
    else:
        value = _tensor_proto(name, values, storage)
    if Storage.CONSTANT_NODE in storage:
        key = "sparse_value" if sparse else "value"
        listable = tensor.dtype in _NUMBER_ATTRIBUTES and values.ndim < 2 and values.size
        if Storage.NUMBER_ATTRIBUTE in storage and listable:
            key, value = _NUMBER_ATTRIBUTES[tensor.dtype] + "s" * values.ndim, values.tolist()
        graph.node.add(op_type="Constant", output=[name], attribute=[helper.make_attribute(key, value)])
        return
    (graph.sparse_initializer if sparse else graph.initializer).append(value)
    if Storage.OVERRIDABLE in storage:
        graph.input.append(helper.make_tensor_value_info(name, elements.code_of(tensor.dtype), values.shape))


def _build(
    program: Program,
    expected: Evaluation | None,
    embedded: set[str],
    earlier: Sequence[Program] = (),
    as_stored: bool = False,
) -> ModelProto:
    if expected is None:
        from . import evaluate  # imported late, because some of its kernels import this module

        with suppress(InvalidProgram, NoReference):
            expected = evaluate(program)
    opset = program.opsets.get("", 0)
    model = ModelProto(ir_version=max(_IR_BY_OPSET.get(opset, LEAST_IR), LEAST_IR))
    for domain, version in program.opsets.items():
        model.opset_import.add(domain=domain, version=version)
    graph = model.graph
    graph.name = "case"
    for name, tensor in program.inputs.items():
        if name in embedded:
            _write_constant(graph, name, tensor, tensor.storage if as_stored else PLAINLY)
        else:
            shape = _declared([*earlier, program], name)
            graph.input.append(helper.make_tensor_value_info(name, elements.code_of(tensor.dtype), shape))
    named = {""}
    for node in program.nodes:
        proto = graph.node.add()
        write_node(proto, node, program.opsets)
        if node.name not in named:  # packed Programs may repeat a name, which runtimes refuse
            named.add(node.name)
            proto.name = node.name
    _write_outputs(graph, program, expected)
    return model


def to_proto(program: Program, expected: Evaluation | None = None) -> ModelProto:
    """The Program as a model of the lowest IR version that suits its opset.

    The outputs' types come from `expected`, or else from a run of the reference.
    """
    return _build(program, expected, {name for name, tensor in program.inputs.items() if tensor.constant})


def without_weights(program: Program, most: int) -> Program:
    """Make each constant of over `most` elements an input, for tools that need only its shape."""
    large = [name for name, tensor in program.inputs.items() if tensor.size > most]
    return edits.with_fields(program, large, constant=False)


def encode_calls(calls: Sequence[Program], expected: Sequence[Evaluation]) -> list[dict[str, Any]]:
    """See `Dialect.encode_calls`. Attributes, types and ranks are part of a model."""

    def fixed(call: Program) -> object:
        return [node.args for node in call.nodes], [(x.dtype, len(x.shape)) for x in call.inputs.values()]

    if any(fixed(call) != fixed(calls[-1]) for call in calls):
        return list(map(encode, calls, expected))
    last = encode(calls[-1], expected[-1], calls[:-1])
    return [last | {"inputs": [(n, call.inputs[n].values) for n, _ in last["inputs"]]} for call in calls]


def encode(program: Program, expected: Evaluation | None, earlier: Sequence[Program] = ()) -> dict[str, Any]:
    """The request that makes a worker run a Program.

    Constants are stored as the user's file had them. Those that do not fit in a model go as inputs.
    """
    embedded = _embedded(program)
    model = _build(program, expected, embedded, earlier, as_stored=True)
    return {
        "model": model.SerializeToString(),
        "inputs": [(name, tensor.values) for name, tensor in program.inputs.items() if name not in embedded],
        "outputs": [output.name for output in model.graph.output],
    }
