"""Editing a user's .onnx file: subgraphs are spliced in, and everything else stays as it was.

onnx-ir holds the graph's wiring: which node computes each value, and which nodes read it. Each node carries
its own protobuf message, and the rest of the model stays in the file's message, because onnx-ir cannot
represent sparse tensors or maps. Importing onnx-ir takes half a second, so only `repair` imports this module.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import onnx_ir as ir
from onnx import NodeProto, helper, numpy_helper

from ..._program import Node, Program
from . import elements, files, reading, writing
from .building import Names

_PAGE = 1 << 16  # runtimes map external data into memory from offsets that are multiples of this


class ModelFile:
    """An .onnx file, open for editing. Call `splice` any number of times, and then `save`."""

    def __init__(self, path: Path) -> None:
        self._path, self._proto = path, files.read_model(path)
        self._wire()

    def splice(self, before: Program, after: Program) -> None:
        """Replace the nodes of `before`, which is a part of the model as `Trace.cut` gives it, by `after`.

        `after` reads the inputs of `before` and any new constants, and computes the same outputs under the
        same names. Between those it may have any nodes and types. A node that is in both stays as it is.
        The last new node with the name of an old one takes over its documentation and metadata.
        Raises ValueError if `after` lacks a value that the rest of the model reads.
        """
        removed = [node for node in before.nodes if node not in after.nodes]
        if not all(map(self._find, removed)):  # some are in a local function
            self._write_nodes()
            self._proto = reading.inlined(self._proto)
            self._wire()
        old = {node.name: found for node in removed if (found := self._find(node))}
        old_values = {value.name or "": value for node in old.values() for value in node.outputs}
        protos = list(self._new_nodes(before, after, old))
        made = {name: ir.Value(name=name) for proto in protos for name in proto.output if name}
        self._values.update(made)
        kept = [name for name in old_values if name in made]
        ir.convenience.replace_nodes_and_values(
            self._graph,
            insertion_point=old[removed[-1].name],
            old_nodes=list(old.values()),
            new_nodes=[self._wired(proto) for proto in protos],
            old_values=[old_values[name] for name in kept],
            new_values=[made[name] for name in kept],
        )
        inner, stated = old_values.keys() - set(before.outputs), self._proto.graph.value_info
        for stale in [value for value in stated if value.name in inner]:  # its type may have changed
            stated.remove(stale)

    def drop_unread(self, constants: Collection[str]) -> None:
        """Remove those of these constants that no node reads any longer."""
        values = [self._values[name] for name in constants if name in self._values]
        unread = {value.name for value in values if not value.uses() and not value.is_graph_output()}
        self._graph.remove([node for value in values if value.name in unread and (node := value.producer())])
        graph = self._proto.graph
        for listed in (graph.initializer, graph.input, graph.value_info):
            for place in reversed([at for at, entry in enumerate(listed) if entry.name in unread]):
                del listed[place]

    def retype_outputs(self, names: Collection[str], dtype: str) -> None:
        """Declare this type for those of the model's outputs that have one of these names."""
        for value in (*self._proto.graph.output, *self._proto.graph.value_info):
            if value.name in names:
                value.type.tensor_type.elem_type = elements.code_of(dtype)

    def save(self, path: Path, data_name: str) -> None:
        """Write the model. External weights are copied, file to file, into `data_name` beside it."""
        self._write_nodes()
        if external := files.external_initializers(self._proto, self._path):
            # With no base folder, onnx-ir accepts the links of a Hugging Face cache, which `files` checked.
            sources = [
                ir.ExternalTensor(
                    at.file, at.offset, at.size, ir.DataType(x.data_type), shape=ir.Shape(x.dims), name=x.name
                )
                for x, at in external
            ]
            copies = ir.external_data.convert_tensors_to_external(
                sources, path.parent, data_name, alignment=_PAGE, align_threshold=_PAGE
            )
            for (tensor, _), copy in zip(external, copies, strict=True):
                del tensor.external_data[:]
                tensor.external_data.extend(ir.to_proto(copy).external_data)
        path.write_bytes(self._proto.SerializeToString())

    def _wire(self) -> None:
        graph = self._proto.graph
        self._values = {name: ir.Value(name=name) for name in reading.defined_names(graph)}
        outputs = [self._values[value.name] for value in graph.output]
        self._graph = ir.Graph([], outputs, nodes=[self._wired(proto) for proto in graph.node])
        taken = (name for inner in reading.graphs_in(graph) for name in reading.defined_names(inner))
        self._names = Names([*taken, *(node.name for node in graph.node)])

    def _wired(self, proto: NodeProto) -> ir.Node:
        """A node whose inputs include the values that its subgraphs read."""
        inputs = [self._values[name] for name in reading.names_read(proto) if name]
        outputs = [self._values[name] for name in proto.output if name]
        node = ir.Node(proto.domain, proto.op_type, inputs, outputs=outputs)
        node.meta["proto"] = proto
        return node

    def _write_nodes(self) -> None:
        self._graph.sort()
        del self._proto.graph.node[:]
        self._proto.graph.node.extend(node.meta["proto"] for node in self._graph)

    def _find(self, node: Node) -> ir.Node | None:
        """The main graph's node for a node of the model's Program."""
        value = self._values.get(next(filter(None, node.outputs), ""))
        found = value.producer() if value else None
        return found if found and (found.op_type, found.domain) == (node.op, node.variant) else None

    def _new_nodes(self, before: Program, after: Program, old: Mapping[str, ir.Node]) -> Iterator[NodeProto]:
        """The nodes that only `after` has. What they add is named after the node that they replace."""
        added = [node for node in after.nodes if node not in before.nodes]
        last = {node.name: node for node in added}
        kept = {name for name, x in after.inputs.items() if not x.constant or x is before.inputs.get(name)}
        kept.update(name for node in before.nodes for name in node.outputs)
        names = {name: name for name in kept}
        for node in added:
            original = old[node.name].meta["proto"] if node.name in old else None
            stem = (original.name or original.op_type) if original else node.name or node.op
            for name in (name for name in node.reads if name not in names):
                # A Constant node, because before IR version 4 an initializer has to be an input too.
                names[name] = new = self._names.fresh(f"{stem}/constant")
                value = numpy_helper.from_array(after.inputs[name].values)
                yield helper.make_node("Constant", [], [new], new, value=value)
            for name in (name for name in node.outputs if name and name not in names):
                names[name] = self._names.fresh(f"{stem}/{node.op}")
            proto = NodeProto()
            writing.write_node(proto, node.renamed(names.__getitem__), before.opsets)
            if original and node is last[node.name]:
                proto.name, proto.doc_string = original.name, original.doc_string
                proto.metadata_props.extend(original.metadata_props)
            else:
                proto.name = proto.output[0] if proto.output[0] not in kept else self._names.fresh(stem)
            yield proto
