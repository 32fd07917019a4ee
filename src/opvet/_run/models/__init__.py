"""A user's model and inputs, in whatever form they come, as a Model of the backend's dialect."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..._dialects import Model
from ..._errors import UsageError
from .files import check_readable, read_inputs
from .kinds import is_pytorch

__all__ = ["is_pytorch", "load"]

_SUFFIXES = (".onnx", ".pt2", ".py")


def is_onnx(model: Any) -> bool:
    return isinstance(model, (str, os.PathLike)) and Path(model).suffix.lower() == ".onnx"


def load(
    model: Any, inputs: Any, dims: Mapping[str, int], seed: int, dialect: str | Callable[[], str]
) -> Model:
    """`model` is a path, a module or a function; `inputs` a path, a tuple, a dict or None.

    `dialect` may be a function that waits for the backend to start, so that loading need not.
    """
    wanted = (lambda: dialect) if isinstance(dialect, str) else dialect
    if isinstance(model, (str, os.PathLike)):
        model = Path(os.path.abspath(Path(model).expanduser()))
        check_readable(model, "model")
        if model.suffix.lower() not in _SUFFIXES:
            raise UsageError(
                f"{model} is no kind of model that opvet reads. Give an .onnx file, a .pt2 file from "
                "torch.export.save, or a .py file that defines `model` and `inputs`."
            )
    elif not callable(model):
        raise UsageError(f"The model is a {type(model).__name__}. Give a path, an nn.Module or a function.")
    if isinstance(inputs, (str, os.PathLike)):
        inputs = read_inputs(Path(inputs).expanduser())
    for name, extent in dims.items():
        if extent < 0:
            raise UsageError(f"--dim {name}={extent} is negative. Give an extent from 0.")

    if is_onnx(model):
        if wanted() != "onnx":
            raise UsageError(
                f"{model.name} is an ONNX model, and this backend runs PyTorch operators. opvet does "
                "not translate it, as that would test the translator. "
                "Choose an ONNX backend, such as -b onnxruntime."
            )
        from ..._dialects.onnx import load_model

        return load_model(model, _by_name(inputs), dims, seed)

    from . import pytorch

    opened = pytorch.open_model(model, inputs, dims, seed)
    if wanted() == "aten":
        return pytorch.as_program(opened)
    from .export import as_onnx

    exported = as_onnx(opened, seed)
    return replace(exported, notes=(*opened.notes, *exported.notes))


def _by_name(inputs: Any) -> dict[str, Any] | None:
    """Inputs given by position get the names that `numpy.savez` gives them."""
    if inputs is None:
        return None
    if not isinstance(inputs, Mapping):
        given = inputs if isinstance(inputs, (tuple, list)) else (inputs,)
        inputs = {f"arr_{place}": value for place, value in enumerate(given)}
    return {
        name: value.numpy(force=True) if hasattr(value, "requires_grad") else np.asarray(value)
        for name, value in inputs.items()
    }
