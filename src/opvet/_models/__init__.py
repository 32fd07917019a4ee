"""A user's model and inputs, in whatever form they come, as a Model of the backend's dialect."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .._dialects import Model
from .._errors import UsageError
from .driver import DriverOptions, MigraphxModel
from .files import Arrays, check_readable, itemised, read_inputs
from .kinds import is_migraphx, is_pytorch
from .recorded import Recorded
from .sources import files_of, other_outputs

__all__ = ["DriverOptions", "MigraphxModel", "Recorded", "files_of", "is_pytorch", "load", "other_outputs"]

_SUFFIXES = (".onnx", ".pt2", ".py", ".mxr")


def load(
    model: Any,
    inputs: Any,
    dims: Mapping[str, int],
    seed: int,
    dialect: str | Callable[[], str],
    driver: DriverOptions | None = None,
) -> Model:
    """`model` is a path, a module or a function; `inputs` a path, a tuple, a dict or None.

    `dialect` may be a function that waits for the backend to start, so that loading need not.
    """
    wanted = (lambda: dialect) if isinstance(dialect, str) else dialect
    driver = driver or DriverOptions()
    if isinstance(model, (str, os.PathLike)):
        model = Path(os.path.abspath(Path(model).expanduser()))
        check_readable(model, "model")
        if model.suffix.lower() not in _SUFFIXES:
            raise UsageError(
                f"{model} is no kind of model that opvet reads. Give an .onnx file, a .pt2 file from "
                "torch.export.save, a .py file that defines `model` and `inputs`, or a MIGraphX program "
                "in a .py or .mxr file."
            )
    elif not callable(model):
        raise UsageError(f"The model is a {type(model).__name__}. Give a path, an nn.Module or a function.")
    if isinstance(inputs, (str, os.PathLike)):
        inputs = read_inputs(Path(inputs).expanduser())
    for name, extent in dims.items():
        if extent < 0:
            raise UsageError(f"--dim {name}={extent} is negative. Give an extent from 0.")

    if isinstance(model, Path) and not is_pytorch(model):
        kind = "a MIGraphX program" if is_migraphx(model) else "an ONNX model"
        if wanted() != "onnx":
            raise UsageError(
                f"{model.name} is {kind}, and this backend runs PyTorch operators. opvet does "
                "not translate it, as that would test the translator. "
                "Choose an ONNX backend, such as -b onnxruntime."
            )
        from .._dialects.onnx.model import Feeding, open_model

        ordered = isinstance(inputs, Arrays) and inputs.ordered
        feeding = Feeding(_by_name(inputs), dims, seed, driver.fills, driver.shapes, ordered)
        if not is_migraphx(model):
            return open_model(model, feeding)
        from .migraphx import open_program

        return open_program(model, feeding)

    from . import pytorch

    opened = pytorch.open_model(model, inputs, dims, seed)
    if wanted() == "aten":
        if driver.flags:
            raise UsageError(
                f"{driver.flags[0]} is for ONNX backends, and this one runs PyTorch operators. "
                "Convert the model or set its inputs in its own file, or choose -b onnxruntime."
            )
        return pytorch.as_program(opened)
    from .export import as_onnx

    exported = as_onnx(opened, seed, driver)
    return replace(exported, notes=(*opened.notes, *exported.notes))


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
