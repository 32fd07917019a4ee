"""Exports a PyTorch model, so that an ONNX backend can run it."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch
from torch.onnx import TrainingMode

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
        module = opened.model if isinstance(opened.model, torch.jit.ScriptModule) else flat
        how = _export(opened, module, copies, path, list(named))
        used = {value.name for value in onnx.load(path, load_external_data=False).graph.input}
        given = {
            name: to_numpy(tensor)
            for name, tensor in named.items()
            if name in used and driver.shapes.get(name, tensor.shape) == tensor.shape
        }
        model = open_model(path, Feeding(given, {}, seed, driver.fills, driver.shapes))
        # The backend reads the file itself, which saves several copies of the weights.
        weakref.finalize(model.program, stack.pop_all().close)
    exporter = f"torch.onnx.export of opvet's own PyTorch {torch.__version__}, opset {_OPSET}"
    note = f"{opened.label} was exported to ONNX first ({exporter}).{how}"
    return replace(model, notes=(*opened.notes, note, *model.notes))


def _export(
    opened: OpenedModel, module: Any, copies: Callable[[], tuple[Any, ...]], path: Path, names: list[str]
) -> str:
    """Write the file. Gives a further sentence for the report if the default exporter did not make it."""

    def export(**settings: Any) -> None:
        with _silenced(), torch.no_grad():
            settings |= {"input_names": names, "opset_version": _OPSET, "verbose": False}
            torch.onnx.export(module, copies(), str(path), **settings)

    try:
        export(dynamo=True)
        return ""
    except Exception as error:
        cause = error.__cause__ or error
    if isinstance(cause, ImportError) and (cause.name or "").startswith("onnx"):
        raise UsageError(
            f"PyTorch {torch.__version__} cannot export with the onnxscript that is installed "
            f"({first_line(cause)}). To mend it: {sys.executable} -m pip install --upgrade onnxscript"
        ) from cause
    # The older exporter traces, and so takes TorchScript and control flow that depends on data. Unless it is
    # told to preserve them, it sets the modes of all modules by `train`, which an exported program refuses.
    modules = list(module.modules())
    keeps = any(each.training or isinstance(each, torch.fx.GraphModule) for each in modules)
    try:
        export(dynamo=False, training=TrainingMode.PRESERVE if keeps else TrainingMode.EVAL)
    except Exception:
        raise UsageError(
            f"{opened.label} could not be exported to ONNX for this backend: {first_line(cause)} Export it "
            "yourself and verify the .onnx file, or choose a PyTorch backend, such as -b torch:cpu."
        ) from None
    return f" That took the older exporter, dynamo=False, since the default failed: {first_line(cause)}"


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
