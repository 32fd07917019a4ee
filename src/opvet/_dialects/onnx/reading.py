"""Reading ONNX's protobuf messages as Nodes and Programs.

This does not use onnx-ir, whose import would add half a second to loading every model, and which cannot read
sparse tensors or maps. To change a user's file, see `editing`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    inliner,
)

from ..._errors import InvalidProgram, first_line
from ..._program import Arg, Blob, Node, Program, Ref, Tensor
from ..._program.tensor import PLAINLY, Storage
from . import elements, schema
from .building import Names

_FEW = 16
_CONSTANT_LISTS = {"value_int": np.int64, "value_float": np.float32, "value_string": object}


@dataclass(frozen=True, eq=False)
class Graph:
    """An ONNX graph as Nodes and arrays. It becomes a Program once its inputs have values."""

    inputs: tuple[str, ...]  # without those that have an initializer
    constants: Mapping[str, np.ndarray]  # the initializers, and the values of Constant nodes
    weights: frozenset[str]  # the constants to keep private: all but Constant nodes of a few numbers
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    storage: Mapping[str, Storage] = field(default_factory=dict)  # of the constants


def domain_of(spelling: str) -> str:
    """A domain's name, with "" for both spellings of the standard one."""
    return "" if spelling == "ai.onnx" else spelling


def opsets_of(model: ModelProto) -> dict[str, int]:
    """The opset version that a model imports for each domain."""
    return {domain_of(entry.domain): entry.version for entry in model.opset_import}


def subgraphs(attribute: AttributeProto) -> Sequence[GraphProto]:
    """The graphs that an attribute holds directly, such as a branch of an If."""
    return [attribute.g] if attribute.HasField("g") else list(attribute.graphs)


def graphs_in(*roots: GraphProto | FunctionProto) -> Iterator[Any]:
    """These graphs or functions, and all their subgraphs at any depth."""
    for root in roots:
        yield root
        for node in root.node:
            yield from graphs_in(*(graph for attribute in node.attribute for graph in subgraphs(attribute)))


def tensors_in(attribute: AttributeProto) -> Iterator[TensorProto]:
    """Every tensor in an attribute, however deep in subgraphs."""
    sparse = [attribute.sparse_tensor, *attribute.sparse_tensors]
    yield from (attribute.t, *attribute.tensors)
    for graph in subgraphs(attribute):
        sparse += graph.sparse_initializer
        yield from graph.initializer
        yield from (tensor for node in graph.node for inner in node.attribute for tensor in tensors_in(inner))
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def defined_names(graph: GraphProto) -> set[str]:
    """The names of the values that a graph defines, without those of its subgraphs."""
    return {
        *(value.name for value in graph.input),
        *(tensor.name for tensor in graph.initializer),
        *(tensor.values.name for tensor in graph.sparse_initializer),
        *(name for node in graph.node for name in node.output),
    }


def names_read(node: NodeProto) -> list[str]:
    """The names of a node's inputs, and of the outer values that its subgraphs read."""
    inner = (graph for attribute in node.attribute for graph in subgraphs(attribute))
    return [*node.input, *(name for graph in inner for name in _free_names(graph))]


def _free_names(graph: GraphProto) -> Iterator[str]:
    """The names of the values that a subgraph reads from enclosing graphs."""
    defined = defined_names(graph) | {""}
    used = [value.name for value in graph.output]
    used += (name for node in graph.node for name in names_read(node))
    return (name for name in used if name not in defined)


def _read_attribute(attribute: AttributeProto, standard: bool) -> Arg:
    value = schema.plain_value(attribute, attribute.name if standard else "")
    if value is not None and (standard or value != ()):  # an empty list needs a schema for its type
        return value
    free = dict.fromkeys(name for graph in subgraphs(attribute) for name in _free_names(graph))
    return Blob(attribute.SerializeToString(), tuple((name, Ref(name)) for name in free))


def read_node(proto: NodeProto, opsets: Mapping[str, int]) -> Node:
    """A node, with its inputs under the names that its schema gives them."""
    domain = domain_of(proto.domain)
    found = schema.signature_of(Node(proto.op_type, {}, (), domain), opsets)
    args = schema.name_inputs(found, proto.input)
    for attribute in proto.attribute:
        args[attribute.name] = _read_attribute(attribute, found is not None)
    return Node(proto.op_type, args, tuple(proto.output), domain, proto.name)


def _read_sparse(proto: SparseTensorProto) -> np.ndarray:
    values, indices = elements.read_tensor(proto.values), elements.read_tensor(proto.indices)
    if not 0 <= math.prod(proto.dims) <= elements.MOST_ELEMENTS:
        raise InvalidProgram(f"sparse tensor {proto.values.name!r} declares the shape {list(proto.dims)}")
    try:
        dense = np.zeros(tuple(proto.dims), values.dtype)
        if values.dtype == object:
            dense[...] = ""
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
        dense.reshape(-1)[flat] = values
    except (ValueError, IndexError, TypeError) as error:
        raise InvalidProgram(f"sparse tensor {proto.values.name!r}: {first_line(error)}") from error
    return dense


def parse_attribute(data: bytes) -> AttributeProto:
    """The attribute that a Blob holds. Raises InvalidProgram."""
    try:
        return AttributeProto.FromString(data)
    except DecodeError as error:
        raise InvalidProgram("an attribute is garbled") from error


def constant_value(name: str, arg: Arg) -> np.ndarray:
    """The tensor that an attribute of Constant or ConstantOfShape stands for."""
    if isinstance(arg, Blob):
        attribute = parse_attribute(arg.data)
        if attribute.HasField("sparse_tensor"):
            return _read_sparse(attribute.sparse_tensor)
        return elements.read_tensor(attribute.t)
    if name.removesuffix("s") not in _CONSTANT_LISTS:
        raise InvalidProgram(f"Constant has no attribute {name} of this type")
    return np.array(arg, _CONSTANT_LISTS[name.removesuffix("s")])


def _storage_of(tensor: TensorProto) -> Storage:
    plain = tensor.HasField("raw_data") or tensor.external_data or tensor.data_type == TensorProto.STRING
    return PLAINLY if plain else Storage.TYPED_FIELDS


def _storage_in(attribute: AttributeProto) -> Storage:
    """How a Constant node holds its value."""
    if attribute.HasField("sparse_tensor"):
        return Storage.SPARSE | _storage_of(attribute.sparse_tensor.values)
    return _storage_of(attribute.t) if attribute.HasField("t") else Storage.NUMBER_ATTRIBUTE


def read_graph(
    graph: GraphProto, opsets: Mapping[str, int], loaded: Mapping[str, np.ndarray] | None = None
) -> Graph:
    """Read a graph. `loaded` has the values of the initializers whose data is external."""
    constants = dict(loaded or {})
    for tensor in graph.initializer:
        if tensor.name not in constants:
            constants[tensor.name] = elements.read_tensor(tensor)
    constants.update((tensor.values.name, _read_sparse(tensor)) for tensor in graph.sparse_initializer)
    storage = {tensor.name: _storage_of(tensor) for tensor in graph.initializer}
    storage |= {s.values.name: Storage.SPARSE | _storage_of(s.values) for s in graph.sparse_initializer}
    initializers = set(constants)
    nodes = []
    for proto in graph.node:
        node = read_node(proto, opsets)
        if (node.op, node.variant, len(proto.attribute), len(node.outputs)) == ("Constant", "", 1, 1):
            constants[node.outputs[0]] = constant_value(*list(node.args.items())[-1])
            storage[node.outputs[0]] = Storage.CONSTANT_NODE | _storage_in(proto.attribute[0])
        else:
            nodes.append(node)
    inputs = tuple(value.name for value in graph.input if value.name not in constants)
    weights = frozenset(
        name for name, values in constants.items() if name in initializers or values.size > _FEW
    )
    return Graph(
        inputs, constants, weights, tuple(nodes), tuple(value.name for value in graph.output), storage
    )


@lru_cache(maxsize=256)
def read_subgraph(data: bytes, opsets: tuple[tuple[str, int], ...]) -> Graph:
    """Read the graph that a Blob holds, such as the body of a Loop."""
    attribute = parse_attribute(data)
    if not attribute.HasField("g"):
        raise InvalidProgram(f"attribute {attribute.name} is no graph")
    return read_graph(attribute.g, dict(opsets))


def inlined(model: ModelProto) -> ModelProto:
    """The model with the calls of its local functions replaced by their bodies."""
    if not model.functions:
        return model
    try:
        return inliner.inline_local_functions(model)
    except Exception as error:  # the inliner raises whatever its C++ does
        raise InvalidProgram(f"its local functions cannot be inlined: {first_line(error)}") from error


def uniquely_named(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Name each node that has no name, or that of an earlier node, by its position: `Add#7`."""
    names, seen = Names(node.name for node in nodes), {""}
    named = []
    for index, node in enumerate(nodes):
        if node.name in seen:
            node = replace(node, name=names.fresh(f"{node.name or node.op}#{index}"))
        seen.add(node.name)
        named.append(node)
    return tuple(named)


def from_proto(model: ModelProto, inputs: Mapping[str, np.ndarray]) -> Program:
    """The Program for a model without external data, given a value for each input. Raises InvalidProgram."""
    model = inlined(model)
    opsets = opsets_of(model)
    graph = read_graph(model.graph, opsets)
    tensors = {}
    for name in graph.inputs:
        if not isinstance(inputs.get(name), (np.ndarray, np.generic)):
            raise InvalidProgram(f"no tensor was given for input {name!r}")
    for value in model.graph.input:
        if value.name in inputs:
            given = np.asarray(inputs[value.name])
            tensors[value.name] = Tensor.of(given.astype(object) if given.dtype.kind in "US" else given)
    for name, values in graph.constants.items():
        tensors.setdefault(name, Tensor.of(values, constant=True))
    return Program("onnx", tensors, uniquely_named(graph.nodes), graph.outputs, opsets)
