"""Exports a PyTorch model, so that an ONNX backend can run it."""

from __future__ import annotations

import contextlib
import io
import logging
import tempfile
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch

from ...._backends.worker.user_model import FlatModel
from ...._errors import UsageError, first_line
from ...aten.arrays import to_numpy
from ...aten.loading import arguments
from ...aten.loading.opening import OpenedModel, run_or_refuse
from ...contract import Model
from ...loading import DriverOptions
from ..model import Feeding, open_model

_OPSET = 18  # the exporter's own, which every supported runtime reads


def export_model(opened: OpenedModel, seed: int, driver: DriverOptions) -> Model:
    """Export to a temporary file that lasts as long as the Program. Raises UsageError."""
    named = dict(arguments.named_tensors(opened.model, opened.call))
    flat = FlatModel(opened.model, opened.call)

    def copies() -> tuple[Any, ...]:
        return tuple(tensor.detach().clone() for tensor in opened.call.tensors())

    run_or_refuse(opened, lambda: flat(*copies()))
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        path = Path(folder, "exported.onnx")
        failures = []
        # The older exporter traces, and so takes TorchScript and control flow that depends on data.
        for dynamo in (True, False):
            try:
                with _silenced(), torch.no_grad():
                    module = opened.model if isinstance(opened.model, torch.jit.ScriptModule) else flat
                    settings: dict[str, Any] = {"opset_version": _OPSET, "dynamo": dynamo, "verbose": False}
                    torch.onnx.export(module, copies(), str(path), input_names=list(named), **settings)
                break
            except Exception as error:
                failures.append(first_line(error.__cause__ or error))
        else:
            raise UsageError(
                f"{opened.label} could not be exported to ONNX for this backend: {failures[0]} Export it "
                "yourself and verify the .onnx file, or choose a PyTorch backend, such as -b torch:cpu."
            )
        used = {value.name for value in onnx.load(path, load_external_data=False).graph.input}
        given = {
            name: to_numpy(tensor)
            for name, tensor in named.items()
            if name in used and driver.shapes.get(name, tensor.shape) == tensor.shape
        }
        model = open_model(path, Feeding(given, {}, seed, driver.fills, driver.shapes))
        # The backend reads the file itself, which saves several copies of the weights.
        weakref.finalize(model.program, stack.pop_all().close)
    note = f"{opened.label} was exported to ONNX first (torch.onnx.export, opset {_OPSET})."
    return replace(model, notes=(*opened.notes, note, *model.notes))


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
