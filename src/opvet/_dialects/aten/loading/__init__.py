"""Loads a user's model for a backend that runs PyTorch operators. The package is a `Loader`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...._errors import UsageError
from ...contract import Model
from ...loading import Arrays, ModelSource
from ..arrays import to_numpy
from . import arguments
from .caller import with_caller
from .opening import OpenedModel, open_model
from .recording import record_model

__all__ = ["arrays_of", "called_on", "load_file", "load_pytorch", "open_model", "record_on"]


def load_file(source: ModelSource) -> Model:
    raise UsageError(
        f"{source.model.name} is {source.kind.value}, and this backend runs PyTorch operators. opvet does "
        "not translate it, as that would test the translator. Choose an ONNX backend, such as -b onnxruntime."
    )


def load_pytorch(opened: OpenedModel, source: ModelSource) -> Model:
    if flags := source.driver.flags:
        raise UsageError(
            f"{flags[0]} is for ONNX backends, and this one runs PyTorch operators. "
            "Convert the model or set its inputs in its own file, or choose -b onnxruntime."
        )
    return with_caller(record_model(opened), opened.later)


def arrays_of(opened: OpenedModel) -> dict[str, np.ndarray]:
    """The tensors that the model is called on, by name, in the order of its parameters."""
    return {name: to_numpy(tensor) for name, tensor in arguments.in_order(opened.model, opened.call)}


def called_on(opened: OpenedModel, arrays: Arrays) -> OpenedModel:
    """The model with these arrays in place of its inputs of the same names. Raises UsageError."""
    own = opened.call if opened.call.tensors() else None
    return replace(opened, call=arguments.from_arrays(opened.model, own, arrays))


def record_on(opened: OpenedModel, arrays: Arrays) -> Model:
    """Record the model on other inputs. Raises UsageError."""
    opened = called_on(opened, arrays)
    return replace(record_model(opened), opened=opened)
