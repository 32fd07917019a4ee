"""Editing a user's .onnx file: some nodes are replaced, and everything else stays as it was.

The nodes are replaced in the protobuf message itself. A round trip of the whole model through onnx-ir
would drop its sparse initializers, and fail on an output that is a map, as that of ZipMap is.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import onnx_ir as ir
from onnx import NodeProto, helper, numpy_helper

from ..._dialects import Model
from ..._dialects.onnx import files, reading, writing
from ..._dialects.onnx.building import Extents, Names
from ..._program import Node, Program
from ..._program.cut import Trace
from . import REMEDIES
from .shapes import TensorType, types_from

_PAGE = 1 << 16  # runtimes map external data into memory from offsets that are multiples of this


class OnnxEditor:
    """The `Editor` for .onnx files."""

    remedies = REMEDIES

    def __init__(self, path: Path, model: Model, trace: Trace) -> None:
        self._path, self._trace = path, trace
        self._proto = files.read_model(path)
        self.inputs = dict(model.original["inputs"]) if model.original else None

    @staticmethod
    def targets(path: Path) -> list[Path]:
        return [path.with_name(f"{path.name}.data"), path]

    @cached_property
    def _types(self) -> Mapping[str, TensorType]:
        return types_from(self._trace)

    def shapes(self, part: Program) -> Mapping[str, Extents]:
        return {name: self._types[name].shape for name in part.inputs}

    def replace(self, before: Program, after: Program) -> None:
        changed = [node for node in before.nodes if node not in after.nodes]
        if any(self._place_of(node) is None for node in changed):  # it is in a local function
            self._proto = reading.inlined(self._proto)
        graph = self._proto.graph
        values = (name for inner in reading.graphs_in(graph) for name in reading.defined_names(inner))
        unused = Names([*values, *(node.name for node in graph.node)])
        kept = {*before.inputs, *(name for node in before.nodes for name in node.outputs)}
        names = {name: name for name in kept}
        for old in changed:
            place = self._place_of(old)
            assert place is not None
            original = graph.node.pop(place)
            stem, added = original.name or old.op, []
            for node in (node for node in after.nodes if node.name == old.name):
                for name in (name for name in node.reads if name not in names):
                    # A Constant node, because before IR version 4 an initializer has to be an input too.
                    names[name] = new = unused.fresh(f"{stem}/constant")
                    value = numpy_helper.from_array(after.inputs[name].values)
                    added.append(helper.make_node("Constant", [], [new], new, value=value))
                names |= {
                    name: unused.fresh(f"{stem}/{node.op}") for name in node.outputs if name not in names
                }
                added.append(proto := NodeProto())
                writing.write_node(proto, node.renamed(names.__getitem__), before.opsets)
                proto.name = proto.output[0] if proto.output[0] not in kept else unused.fresh(stem)
            # The last node computes the result, so it takes over the name and the documentation.
            added[-1].name = original.name
            if original.doc_string:
                added[-1].doc_string = original.doc_string
            added[-1].metadata_props.extend(original.metadata_props)
            for proto in reversed(added):
                graph.node.insert(place, proto)

    def save(self, path: Path) -> None:
        """Write the model. External weights are copied from file to file, so their size does not matter."""
        if external := files.external_initializers(self._proto, self._path):
            # With no base folder, onnx-ir accepts the links of a Hugging Face cache, which `files` checked.
            sources = [
                ir.ExternalTensor(
                    at.file,
                    at.offset,
                    at.size,
                    ir.DataType(old.data_type),
                    shape=ir.Shape(old.dims),
                    name=old.name,
                )
                for old, at in external
            ]
            copies = ir.external_data.convert_tensors_to_external(
                sources, path.parent, self.targets(path)[0].name, alignment=_PAGE, align_threshold=_PAGE
            )
            for (tensor, _), copy in zip(external, copies, strict=True):
                del tensor.external_data[:]
                tensor.external_data.extend(ir.to_proto(copy).external_data)
        path.write_bytes(self._proto.SerializeToString())

    def _place_of(self, node: Node) -> int | None:
        wanted = (node.op, node.variant, list(node.outputs))
        for place, proto in enumerate(self._proto.graph.node):
            if (proto.op_type, reading.domain_of(proto.domain), proto.output) == wanted:
                return place
        return None
