"""Loads a user's model for an ONNX backend. The package is a `Loader`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...contract import Model
from ...loading import Arrays, InputForm, ModelKind, ModelSource, itemised
from .. import files
from ..inputs import declared
from ..model import Feeding, open_model

if TYPE_CHECKING:
    from ...aten.loading.opening import OpenedModel


def load_file(source: ModelSource) -> Model:
    ordered, driver = isinstance(source.inputs, Arrays) and source.inputs.ordered, source.driver
    feeding = Feeding(_by_name(source.inputs), source.dims, source.seed, driver.fills, driver.shapes, ordered)
    if source.kind is ModelKind.ONNX:
        return open_model(source.model, feeding)
    from .migraphx import open_program

    return open_program(source.model, feeding)


def load_pytorch(opened: OpenedModel, source: ModelSource) -> Model:
    from .export import export_model  # which imports PyTorch

    first, *later = (export_model(each, source.seed, source.driver) for each in (opened, *opened.later))
    return replace(first, later=later) if later else first


def input_forms(path: Path) -> list[InputForm]:
    """The inputs that a file needs values for. Raises UsageError."""
    graph = files.read_model(path).graph
    stored = {tensor.name for tensor in graph.initializer}
    needed = [declared(value) for value in graph.input if value.name not in stored]
    return [
        InputForm(each.name, each.dtype, None if each.shape is None else len(each.shape)) for each in needed
    ]


def _by_name(inputs: Any) -> dict[str, Any]:
    """Inputs given by position get the names that `numpy.savez` gives them."""
    if inputs is None:
        return {}
    if not isinstance(inputs, Mapping):
        given = inputs if isinstance(inputs, (tuple, list)) else (inputs,)
        inputs = {f"arr_{place}": value for place, value in enumerate(given)}
    return {
        name: value.numpy(force=True) if hasattr(value, "requires_grad") else np.asarray(value)
        for given in inputs.items()
        for name, value in itemised(*given).items()
    }
