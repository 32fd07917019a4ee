"""A user's .onnx file with some nodes replaced, and all else as it was."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, NodeProto

from ..._dialects import Model
from ..._dialects.onnx import elements, files, reading, writing
from ..._program import Node, Program
from ..._program.cut import Trace
from . import REMEDIES
from .shapes import Form, forms_from

_PAGE = 1 << 16  # runtimes map external data into memory from offsets that are multiples of this


class Editor:
    remedies = REMEDIES

    def __init__(self, path: Path, model: Model, trace: Trace) -> None:
        self._path, self._trace = path, trace
        self._proto = files.read_model(path)
        self._opsets = model.program.opsets
        self._inlined = False
        self.inputs = dict(model.original["inputs"]) if model.original else None

    @staticmethod
    def targets(path: Path) -> list[Path]:
        return [path.with_name(f"{path.name}.data"), path]

    @cached_property
    def _forms(self) -> Mapping[str, Form]:
        return forms_from(self._trace)

    def generalised(self, case: Program) -> Program:
        inputs = dict(case.inputs)
        for name, tensor in case.inputs.items():
            dynamic = tuple(axis for axis, extent in enumerate(self._forms[name].shape) if extent is None)
            inputs[name] = replace(tensor, dynamic=dynamic)
        return replace(case, inputs=inputs)

    def replace(self, before: Program, after: Program) -> None:
        changed = [node for node in before.nodes if node not in after.nodes]
        if not self._inlined and not all(map(self._find, changed)):  # they lie in a local function
            self._proto, self._inlined = reading.inlined(self._proto), True
        graph = self._proto.graph
        taken = {name for inner in _graphs(graph) for name in reading.defined_names(inner)}
        taken.update(node.name for node in graph.node)
        kept = {*before.inputs, *(name for node in before.nodes for name in node.outputs)}
        names = {name: name for name in kept}
        for old in changed:
            stock = self._find(old)
            assert stock
            stem, added = stock.name or old.op, []
            for node in (node for node in after.nodes if node.name == old.name):
                for name in (name for name in node.reads if name not in names):
                    names[name] = _unused(f"{stem}/constant", taken)
                    added.append(_constant(names[name], after.inputs[name].values))
                names.update(
                    (name, _unused(f"{stem}/{node.op}", taken)) for name in node.outputs if name not in names
                )
                proto = NodeProto()
                writing.write_node(proto, node.renamed(names.__getitem__), self._opsets)
                proto.name = proto.output[0] if proto.output[0] not in kept else _unused(stem, taken)
                added.append(proto)
            # The last of them gives the result, and so answers to the node's name.
            added[-1].name = stock.name
            if stock.doc_string:
                added[-1].doc_string = stock.doc_string
            added[-1].metadata_props.extend(stock.metadata_props)
            place = next(index for index, proto in enumerate(graph.node) if proto.output == stock.output)
            del graph.node[place]
            for proto in reversed(added):
                graph.node.insert(place, proto)

    def save(self, path: Path) -> None:
        data_path, _ = self.targets(path)
        if outside := files.load_external(self._proto, self._path):
            with data_path.open("wb") as data:
                for tensor in (each for each in self._proto.graph.initializer if each.name in outside):
                    values = outside[tensor.name].reshape(-1).view(np.uint8)
                    offset = data.seek(-data.tell() % (_PAGE if values.size > _PAGE else 64), 1)
                    data.write(values.data)
                    del tensor.external_data[:]
                    for key, value in (
                        ("location", data_path.name),
                        ("offset", offset),
                        ("length", values.size),
                    ):
                        tensor.external_data.add(key=key, value=str(value))
                data.truncate()
        path.write_bytes(self._proto.SerializeToString())

    def _find(self, node: Node) -> NodeProto | None:
        wanted = (node.op, node.variant, list(node.outputs))
        nodes = self._proto.graph.node
        return next((n for n in nodes if (n.op_type, reading.domain_of(n.domain), n.output) == wanted), None)


def _unused(stem: str, taken: set[str]) -> str:
    name, number = stem, 1
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    taken.add(name)
    return name


def _constant(name: str, values: np.ndarray) -> NodeProto:
    """A node, since before IR version 4 an initializer would have to be an input as well."""
    tensor = onnx.TensorProto()
    elements.write_tensor(tensor, "", values)
    return onnx.helper.make_node("Constant", [], [name], name, value=tensor)


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in reading.subgraphs(attribute):
            yield from _graphs(inner)
