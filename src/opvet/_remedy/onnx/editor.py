"""The `Editor` with which `repair` rewrites .onnx files."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path

from ..._dialects import Model
from ..._dialects.onnx.editing import ModelFile
from ..._dialects.onnx.shapes import TensorType, types_from
from ..._dialects.onnx.unquantising import unquantised
from ..._dialects.onnx.widening import with_wide_values
from ..._dialects.roundings import Roundings
from ..._program import Program
from ..._program.cut import Trace
from . import REMEDIES


class OnnxEditor:
    """An .onnx file, with the remedies for it and the shapes that they may rely on."""

    remedies = REMEDIES

    def __init__(self, path: Path, model: Model, trace: Trace) -> None:
        self._file, self._trace = ModelFile(path), trace
        self.inputs = dict(model.original["inputs"]) if model.original else None

    @staticmethod
    def targets(path: Path) -> list[Path]:
        return [path.with_name(f"{path.name}.data"), path]

    @cached_property
    def _types(self) -> Mapping[str, TensorType]:
        return types_from(self._trace)

    def in_context(self, part: Program) -> Program:
        inputs = {}
        for name, tensor in part.inputs.items():
            stated = self._types[name]
            dynamic = tuple(axis for axis, extent in enumerate(stated.shape) if extent is None)
            inputs[name] = dataclasses.replace(tensor, dynamic=dynamic, constant=stated.constant)
        return dataclasses.replace(part, inputs=inputs)

    def replace(self, before: Program, after: Program) -> None:
        self._file.splice(before, after)

    def keep_exact(self, roundings: Roundings, values: Collection[str]) -> list[str]:
        program, types = self._trace.program, roundings.types
        unread = (name for name in self._trace.writer if name not in self._trace.readers)
        before = after = dataclasses.replace(program, outputs=tuple({*program.outputs, *unread}))
        constants = {name: x for name, x in roundings.originals.items() if name in values}
        wide = {name for name in values if name in roundings.floats}
        if quantised := set(values) - wide:
            exact = {name: roundings.activation(name) for name in quantised & roundings.grids.keys()}
            weights = {name: constants[name] for name in quantised & constants.keys()}
            after = unquantised(Trace(before, self._trace.operands), exact, weights)
        after = with_wide_values(
            after, types, wide, {name: constants[name] for name in wide & constants.keys()}
        )
        changed = set(before.nodes).difference(after.nodes)
        if changed:
            self._file.splice(before, after)
            self._file.drop_unread(before.inputs.keys() - after.inputs.keys())
            self._file.retype_outputs(wide, "float32")
        places = sorted(set(map(roundings.index_of, values))) if changed else []
        return [roundings.program.nodes[index].name for index in places]

    def save(self, path: Path) -> None:
        self._file.save(path, self.targets(path)[0].name)
