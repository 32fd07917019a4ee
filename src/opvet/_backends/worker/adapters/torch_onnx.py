"""PyTorch's ONNX exporters. A case is only exported here; opvet runs the graph in its own reference."""

from __future__ import annotations

import contextlib
import inspect
import io
import logging
import warnings
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from .. import aten_case, user_model
from ..cases import AtenCase
from ..contract import Facts

_EXPORTERS = ("dynamo", "torchscript")
_RUN = """\
def exported(function, constants=(), dynamic={{}}):
    def call(*tensors):
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        graph = export(function, tensors, constants, dynamic, **{settings!r})
        runtime = onnxruntime.InferenceSession(graph, settings)
        given = {{f"input_{{place}}": tensor.numpy() for place, tensor in enumerate(tensors)}}
        outputs = runtime.run(None, {{each.name: given[each.name] for each in runtime.get_inputs()}})
        return [torch.from_numpy(output) for output in outputs]

    return call"""


def export(function, tensors, constants, dynamic, **settings):  # type: ignore[no-untyped-def]
    """The function as a serialised ONNX model. `constants` and `dynamic` give inputs by their places."""
    fed = [place for place in range(len(tensors)) if place not in constants]

    class Module(torch.nn.Module):
        def forward(self, *given):  # type: ignore[no-untyped-def]
            inputs = {place: getattr(self, f"constant_{place}") for place in constants}
            inputs.update(zip(fed, given))
            return function(*(inputs[place] for place in sorted(inputs)))

    module, arguments = Module().eval(), tuple(tensors[place].clone() for place in fed)
    for place in constants:
        module.register_buffer(f"constant_{place}", tensors[place].clone())
    settings["input_names"] = [f"input_{place}" for place in fed]
    if not settings["dynamo"]:
        axes = {f"input_{place}": list(dynamic[place]) for place in fed if place in dynamic}
        torch.onnx.export(module, arguments, file := io.BytesIO(), dynamic_axes=axes, **settings)
        return file.getvalue()
    shapes = tuple(dict.fromkeys(dynamic.get(place, ()), torch.export.Dim.AUTO) for place in fed)
    settings["dynamic_shapes"] = (shapes,) if any(shapes) else None
    return torch.onnx.export(module, arguments, verbose=False, **settings).model_proto.SerializeToString()


class Backend:
    def __init__(self, device: str, options: Mapping[str, str]) -> None:
        self.exporter = device.lower() or _EXPORTERS[0]
        if self.exporter not in _EXPORTERS:
            raise ValueError(f"PyTorch has no exporter {device!r}. Choose from {', '.join(_EXPORTERS)}.")
        if self._settings(options)["dynamo"]:
            import onnxscript  # noqa: F401
        warnings.simplefilter("ignore")
        logging.disable(logging.ERROR)

    def _settings(self, options: Mapping[str, str]) -> dict[str, Any]:
        dynamo = self.exporter == "dynamo"
        optimiser = "optimize" if dynamo else "do_constant_folding"
        settings: dict[str, Any] = {"dynamo": dynamo}
        for key, text in options.items():
            if not (
                text.isdigit() if key == "opset_version" else key == optimiser and text in ("True", "False")
            ):
                raise ValueError(f"it has no option {key}={text}. Give opset_version=N or {optimiser}=False.")
            settings[key] = int(text) if text.isdigit() else text == "True"
        return settings

    def describe(self) -> Facts:
        dynamo = self.exporter == "dynamo"
        return {
            "dialect": "aten",
            "device": self.exporter,
            "versions": {
                "torch": torch.__version__,
                **({"onnxscript": version("onnxscript")} if dynamo else {}),
            },
            "exports": True,
            "lowers": True,
            "fuses": True,
            "pack": 8 if dynamo else 1,
            "patience": 120 if dynamo else 20,
            "switches": [{"options": {"optimize" if dynamo else "do_constant_folding": "False"}}],
        }

    def load(self, case: AtenCase, options: Mapping[str, str]) -> list[np.ndarray]:
        entries = case["inputs"]
        if case["backward"] or "giant" in case or case.get("survey"):
            raise NotImplementedError("an exporter is checked for inference, on tensors that fit the host")
        if any("strides" in entry for entry in entries) and any("as_strided" in op for op in case["ops"]):
            raise NotImplementedError("it addresses the storage of a view, and ONNX has no views")
        tensors = [aten_case.to_torch(entry["values"].copy()) for entry in entries]
        if "file" in case:
            model, own = user_model.open_file(case["file"])
            aten_case.restore(user_model.state_of(model), case["state"])
            function: Any = user_model.FlatModel(model, user_model.arguments_for(case, own, tensors))
            function.requires_grad_(False)
        else:
            exec(case["source"], scope := {"torch": torch, "device": "cpu"})
            function = scope["model"]

        def with_written_inputs(*given: torch.Tensor) -> list[torch.Tensor]:
            everything = [*function(*given), *given]
            if any(tensor.is_complex() for tensor in everything):
                raise NotImplementedError("ONNX holds complex numbers as pairs")
            return [everything[place] for place in case["results"]]

        constants = [
            at for at, entry in enumerate(entries) if entry.get("constant") and not entry.get("written")
        ]
        dynamic = {at: entry["dynamic"] for at, entry in enumerate(entries) if entry.get("dynamic")}
        try:
            with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
                graph = export(with_written_inputs, tensors, constants, dynamic, **self._settings(options))
        except Exception as error:
            raise NotImplementedError(f"it does not export: {error.__cause__ or error}") from None
        return [np.frombuffer(graph, np.uint8), *(entry["values"] for entry in entries)]

    def run(self, loaded: list[np.ndarray]) -> list[np.ndarray]:
        return loaded

    def damage(self, loaded: object) -> None:
        """None can be seen, as nothing is run here."""

    def script(self, options: Mapping[str, str]) -> dict[str, str]:
        source = inspect.getsource(export).replace("  # type: ignore[no-untyped-def]", "")
        return {
            "imports": 'import torch\nimport io, onnxruntime\ndevice = "cpu"',
            "definitions": f"{source}\n\n{_RUN.format(settings=self._settings(options))}",
            "run": "exported(model, CONSTANTS, DYNAMIC)",
        }
