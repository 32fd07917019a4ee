"""OpenVINO, reading ONNX through its own front end."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .. import wire
from ..cases import OnnxCase
from ..contract import Facts, StatedPrecision
from . import onnx_case

_HINT, _GROUP_SIZE = "INFERENCE_PRECISION_HINT", "DYNAMIC_QUANTIZATION_GROUP_SIZE"
_NARROW = {  # the types that NumPy lacks, by OpenVINO's name
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "f8e8m0": "float8_e8m0fnu",
    "f4e2m1": "float4_e2m1fn",
    "i4": "int4",
    "u4": "uint4",
    "u2": "uint2",
}
_COMPRESSED = ("i8", "u8", "i4", "u4", "u2", "nf4")
_SWITCHES = (
    {_HINT: "f32"},
    {"SNIPPETS_MODE": "DISABLE"},
    {"LP_TRANSFORMS_MODE": "NO"},
    {_GROUP_SIZE: "0"},
    {"EXECUTION_MODE_HINT": "ACCURACY"},
    {"INFERENCE_NUM_THREADS": "1"},
    {"GPU_DISABLE_WINOGRAD_CONVOLUTION": "YES"},
)


@dataclass
class _Loaded:
    model: Any
    compiled: Any
    case: OnnxCase


class Backend:
    def __init__(self, device: str, options: Mapping[str, str]) -> None:
        import openvino

        self.ov: Any = openvino
        self.core = self.ov.Core()
        self.device = device.upper() or "CPU"
        present = self.core.available_devices
        if not any(self.device in (name, name.partition(".")[0]) for name in present):
            raise RuntimeError(
                f"OpenVINO finds no device {self.device} here, only {', '.join(present) or 'none'}. "
                "Name one of those, or install the device's driver."
            )
        # Some releases take any word for a precision, and then choose one themselves.
        precisions = ("f32", "f16", "bf16", "i8", "dynamic", "undefined")
        if options.get(_HINT, "f32") not in precisions:
            raise ValueError(f"--option {_HINT}={options[_HINT]}: choose from {', '.join(precisions[:3])}.")
        for key, value in options.items():
            if refusal := self._refusal({key: value}):
                guess = onnx_case.suggestion(key, set(self._properties(self.device)) - {key})
                cure = "Check its value." if key in self._properties(self.device) else guess.strip()
                raise ValueError(f"--option {key}={value}: {refusal}. {cure or 'Leave it out.'}")
        self.options = options

    def describe(self) -> Facts:
        hint = self.options.get(_HINT) or self.core.get_property(self.device, _HINT).get_type_name()
        offered = [
            switch
            for switch in _SWITCHES
            if not switch.items() <= {**self.options, _HINT: hint}.items() and not self._refusal(switch)
        ]
        return {
            "dialect": "onnx",
            "device": self.device.lower(),
            "versions": {"openvino": self.ov.__version__.partition("-")[0]},
            "environment": {
                "device": self.core.get_property(self.device, "FULL_DEVICE_NAME").strip(),
                "build": self.ov.__version__,
                _HINT: hint,
            },
            "fuses": True,
            "pack": 24,
            "patience": 30.0 if self.device == "CPU" else 120.0,
            "switches": [{"options": switch} for switch in offered],
        }

    def load(self, case: OnnxCase, options: Mapping[str, str]) -> _Loaded:
        if self.device != "CPU" and not case["inputs"]:
            raise NotImplementedError("a graph of constants is folded on the CPU")
        # Pinned, the threads of several workers would all sit on the first cores.
        calm = {"ENABLE_CPU_PINNING": "NO"} if self.device == "CPU" else {}
        try:
            model = self.core.read_model(case["model"])
            return _Loaded(model, self.core.compile_model(model, self.device, {**calm, **options}), case)
        except RuntimeError as error:
            raise NotImplementedError(_gist(error)) from error

    def feed(self, loaded: _Loaded, case: OnnxCase) -> _Loaded:
        return replace(loaded, case=case)

    def run(self, loaded: _Loaded) -> list[np.ndarray]:
        compiled, names = loaded.compiled, loaded.case["outputs"]
        arrays = dict(loaded.case["inputs"])
        feed = {}
        for index, port in enumerate(compiled.inputs):
            # The front end drops unused inputs, and may give an input the name of an output that copies it.
            name = next((name for name in port.get_names() if name in arrays), None)
            if name is None and len(compiled.inputs) != len(arrays):
                raise NotImplementedError("OpenVINO renamed an input")
            feed[index] = self._operand(arrays[name or list(arrays)[index]], port)
        with onnx_case.declining():
            try:
                results = compiled(feed)
            except RuntimeError as error:
                raise RuntimeError(_gist(error)) from error
        ports = compiled.outputs if len(compiled.outputs) == len(names) else map(compiled.output, names)
        return [_result(results[port], port) for port in ports]

    def precision(self, loaded: _Loaded) -> StatedPrecision:
        hint = loaded.compiled.get_property(_HINT).get_type_name()
        held = {"bf16": "bfloat16", "f16": "float16"}.get(hint, "float32")
        everywhere = {"float64": held}  # no device computes in double
        if held != "float32":
            everywhere["float32"] = held
        if held == "bfloat16":
            everywhere["float16"] = held
        quantises = self._quantises_activations(loaded)
        return {
            "everywhere": everywhere,
            "matrix": dict.fromkeys(("float32", "float16"), "scaled int8") if quantises else {},
            "flushes_subnormals": True,
            "rounds_partial_sums": not self.device.startswith("CPU"),
        }

    def script(self, options: Mapping[str, str]) -> dict[str, str]:
        settings = f", {dict(options)!r}" if options else ""
        return {
            "imports": "import openvino as ov",
            "run": f"compiled = ov.Core().compile_model(model, {self.device!r}{settings})\n"
            "used = {name for port in compiled.inputs for name in port.get_names()}\n"
            "outputs = list(compiled({name: inputs[name] for name in used & set(inputs)}).to_tuple())",
        }

    def _properties(self, device: str) -> list[str]:
        return list(self.core.get_property(device, "SUPPORTED_PROPERTIES"))

    def _refusal(self, settings: Mapping[str, str]) -> str:
        """Why the device refuses these properties, or "". Another Core is asked, since it keeps them."""
        try:
            core = self.ov.Core()
            core.get_property(self.device, "FULL_DEVICE_NAME")  # only a loaded plug-in checks them
            core.set_property(self.device, dict(settings))
        except RuntimeError as error:
            return _gist(error).rstrip(".")
        return ""

    def _quantises_activations(self, loaded: _Loaded) -> bool:
        """Whether dynamic quantisation is on, and a layer multiplies floats by compressed weights."""
        constants = (op for op in loaded.model.get_ops() if op.get_type_name() == "Constant")
        if not any(op.get_element_type().get_type_name() in _COMPRESSED for op in constants):
            return False
        compiled = loaded.compiled
        if _GROUP_SIZE not in compiled.get_property("SUPPORTED_PROPERTIES"):
            return False
        return int(compiled.get_property(_GROUP_SIZE)) != 0 and any(
            op.get_rt_info()["layerType"].astype(str) == "FullyConnected"
            and op.get_input_size() > 1
            and op.get_input_element_type(0).is_real()
            and op.get_input_element_type(1).get_type_name() in _COMPRESSED
            for op in compiled.get_runtime_model().get_ops()
        )

    def _operand(self, array: np.ndarray, port: Any) -> Any:
        if array.dtype.kind == "O":
            return array.astype(str)
        if not array.dtype.names:
            return array
        name = wire.dtype_name(array.dtype)
        if _NARROW.get(port.get_element_type().get_type_name()) != name:
            raise NotImplementedError(f"OpenVINO takes no {name}")
        tensor = self.ov.Tensor(port.get_element_type(), list(array.shape))
        tensor.data.reshape(-1).view(np.uint8)[:] = onnx_case.to_bytes(array)
        return tensor


def _result(array: np.ndarray, port: Any) -> np.ndarray:
    name = _NARROW.get(port.get_element_type().get_type_name())
    if name is None:
        return array
    shape = array.shape
    if onnx_case.bits_of(name) < 8:  # these come as a flat run of bytes
        if port.get_partial_shape().is_dynamic:
            raise NotImplementedError(f"OpenVINO does not tell the shape of a dynamic {name} result")
        shape = tuple(port.get_shape())
    return onnx_case.from_bytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8), name, shape)


def _gist(error: Exception) -> str:
    """The message without the trail of source files that it was passed through."""
    return " ".join(re.sub(r"Exception from \S+", "", str(error)).split())
