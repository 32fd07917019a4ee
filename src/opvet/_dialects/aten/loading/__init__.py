"""Loads a user's model for a backend that runs PyTorch operators. The package is a `Loader`."""

from __future__ import annotations

from ...._errors import UsageError
from ...contract import Model
from ...loading import ModelSource
from .opening import OpenedModel, open_model
from .recording import record_model

__all__ = ["load_file", "load_pytorch", "open_model"]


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
    return record_model(opened)
