"""The `Editor` with which `repair` rewrites .onnx files."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from ..._dialects import Model
from ..._dialects.onnx.building import Extents
from ..._dialects.onnx.editing import ModelFile
from ..._dialects.onnx.shapes import TensorType, types_from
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

    def shapes(self, part: Program) -> Mapping[str, Extents]:
        return {name: self._types[name].shape for name in part.inputs}

    def replace(self, before: Program, after: Program) -> None:
        self._file.splice(before, after)

    def save(self, path: Path) -> None:
        self._file.save(path, self.targets(path)[0].name)
