"""Checks the model and inputs that a user names, and has the loader of the backend's dialect load them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._dialects import Model
from .._dialects.loading import (
    DoesNotRun,
    DriverOptions,
    MigraphxModel,
    ModelKind,
    ModelSource,
    Recorded,
    loader,
)
from .._errors import UsageError
from .calls import Dims, each_call, with_calls
from .files import check_pretrained, check_readable, read_inputs
from .kinds import is_pytorch, kind_of
from .sources import files_of, other_outputs

__all__ = [
    "Dims",
    "DriverOptions",
    "MigraphxModel",
    "Recorded",
    "files_of",
    "is_pytorch",
    "load",
    "other_outputs",
    "with_gradients",
]

_SUFFIXES = (".onnx", ".pt2", ".py", ".mxr")


def load(
    model: Any,
    inputs: Any,
    dims: Dims,
    seed: int,
    dialect: str | Callable[[], str],
    driver: DriverOptions | None = None,
) -> Model:
    """A user's model as a Model of this dialect. Raises UsageError.

    `model` is a path, a module or a function; `inputs` a path, a tuple, a dict or None. `dialect` may be
    a function that waits for the backend to start. It is called as late as possible.
    Several inputs or sizes give a Model with `later` calls.
    """

    def load_one(given: Any, sizes: Mapping[str, int]) -> Model:
        return _load(model, given, sizes, seed, dialect, driver)

    first, *later = each_call(inputs, dims)
    return with_calls(load_one(*first), later, load_one)


def _load(
    model: Any,
    inputs: Any,
    dims: Mapping[str, int],
    seed: int,
    dialect: str | Callable[[], str],
    driver: DriverOptions | None,
) -> Model:
    wanted = (lambda: dialect) if isinstance(dialect, str) else dialect
    if isinstance(model, (str, os.PathLike)):
        model = Path(os.path.abspath(Path(model).expanduser()))
        if model.is_dir():
            check_pretrained(model)
        else:
            check_readable(model, "model")
        if model.suffix.lower() not in _SUFFIXES and not model.is_dir():
            raise UsageError(
                f"{model} is no kind of model that opvet reads. Give an .onnx file, a .pt2 file from "
                "torch.export.save, a .py file that defines `model` and `inputs`, a Hugging Face folder, "
                "or a MIGraphX program in a .py or .mxr file."
            )
    elif not callable(model):
        raise UsageError(f"The model is a {type(model).__name__}. Give a path, an nn.Module or a function.")
    if isinstance(inputs, (str, os.PathLike)):
        inputs = read_inputs(Path(inputs).expanduser())
    for name, extent in dims.items():
        if extent < 0:
            raise UsageError(f"--dim {name}={extent} is negative. Give an extent from 0.")

    kind = kind_of(model) if isinstance(model, Path) else ModelKind.PYTORCH
    source = ModelSource(kind, model, inputs, dims, seed, driver or DriverOptions())
    if kind is not ModelKind.PYTORCH:
        return loader(wanted()).load_file(source)
    from .._dialects.aten.loading import open_model

    opened = open_model(source)  # meanwhile the backend starts
    try:
        return replace(loader(wanted()).load_pytorch(opened, source), opened=opened)
    except DoesNotRun as error:
        error.model = replace(error.model, opened=opened)
        raise


def with_gradients(model: Model, asked: bool, possible: bool) -> Model:
    """Add the backward pass, if it is `asked` for or the inputs require it. Raises UsageError.

    It is not `possible` on a backend that only runs inference.
    """
    if isinstance(model, Recorded) and possible:
        from .._dialects.aten.loading import gradients

        later = tuple(with_gradients(call, asked, possible) for call in model.later)
        return gradients.with_gradients(replace(model, later=later), asked)
    if asked:
        raise UsageError("--gradients needs a backend that trains. Choose -b torch or -b inductor.")
    return model
