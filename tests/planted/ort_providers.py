"""Stand-ins for ONNX Runtime's providers, for `--preload`. Its CPU provider does the computing.

QNN       a plug-in `onnxruntime_qnn`, named as it is registered, with a CPU, a GPU and an NPU device.
          The NPU computes in float16; only under OLD_QAIRT=1 does enable_htp_fp16_precision=0 stop that
CoreML    takes its CPU unit for under 8 elements. Elsewhere a neural network is in float16.
          ProfileComputePlan=1 logs the units of an ML program
OpenVINO  float16 on an NPU, and on a GPU unless precision=FP32. Sin does not compile for the NPU
Tensorrt  trt_int8_enable=1 scales inputs to 8 bits; the engine for Sin fails to build, at the first run
Dml       refuses Sin when it is run, and Cos too, in Chinese; Tan fails in another way
CUDA      PLANTED: Relu writes nothing, into memory that holds the right answer
"""

import importlib.metadata
import os
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort

_BUILT_IN = [f"{name}ExecutionProvider" for name in ("CoreML", "OpenVINO", "Tensorrt", "Dml", "CUDA", "CPU")]
_ERRORS = {
    ("Tensorrt", "Sin"): RuntimeError("EP_FAIL : TensorRT EP failed to create engine from network."),
    ("Dml", "Sin"): RuntimeError("Exception(3) tid(1828) 80070057 The parameter is incorrect."),
    ("Dml", "Cos"): UnicodeDecodeError(
        "utf-8", "tid(1828) 80070057 参数错误。".encode("gbk"), 19, 20, "invalid"
    ),
    ("Dml", "Tan"): RuntimeError("Exception(3) tid(1828) 80004005 Unspecified error"),
}
_devices, _chosen = [], {}
_Session, _wrap, _version = ort.InferenceSession, ort.OrtValue.ortvalue_from_numpy, importlib.metadata.version


def _register(name, path):
    for kind in os.environ.get("QNN_DEVICES", "CPU GPU NPU").split():
        device = SimpleNamespace(type=SimpleNamespace(name=kind), metadata={})
        _devices.append(SimpleNamespace(ep_name=name, device=device))


def _add_provider(options, devices, settings):
    backend = {"NPU": "htp", "GPU": "gpu"}.get(devices[0].device.type.name)
    if not (backend := settings.get("backend_type", backend)):
        raise RuntimeError("Could not determine default backend path for device")
    _chosen[id(options)] = devices[0].ep_name, settings, backend


class Session(_Session):
    def __init__(self, model, options=None, providers=None, **keywords):
        if providers is None:
            self.provider, self.settings, self.backend = _chosen.pop(id(options))
        else:
            self.provider, self.settings = (
                (providers[0], {}) if isinstance(providers[0], str) else providers[0]
            )
        self.name = self.provider.removesuffix("ExecutionProvider")
        graph = (onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)).graph
        self.ops = [node.op_type for node in graph.node]
        own = options if self.name == "CPU" else None
        super().__init__(model, own, providers=["CPUExecutionProvider"], **keywords)
        self.on_cpu_unit = sum(np.prod(each.shape) for each in self.get_inputs()) < 8
        log = [f"All nodes placed on [{self.provider}]"]
        if self.settings.get("ProfileComputePlan") == "1" and self.settings["ModelFormat"] == "MLProgram":
            unit = "CPU" if self.on_cpu_unit else "GPU"
            log += [f"Operation: ios18.{op}, Device Usage: <ML{unit}ComputeDevice: 0x1>" for op in self.ops]
        if self.settings.get("device_type") == "NPU" and "Sin" in self.ops:
            log.append("Model compilation failed at OV NPU.Falling back to OV CPU for execution")
        os.write(2, "\n".join(log).encode())

    def get_providers(self):
        return [self.provider, "CPUExecutionProvider"]

    def _in_half(self):
        given = self.settings.get
        if self.name == "QNN":
            obeyed = given("enable_htp_fp16_precision") == "0" and "OLD_QAIRT" in os.environ
            return self.backend == "htp" and not obeyed
        if self.name == "CoreML":
            return not (self.on_cpu_unit or given("MLComputeUnits") == "CPUOnly" or given("ModelFormat"))
        return (
            self.name == "OpenVINO" and given("device_type", "CPU") != "CPU" and given("precision") != "FP32"
        )

    def _held(self, array):
        return array.astype(np.float16).astype(array.dtype) if self._in_half() else array

    def run(self, names, feed, *rest):
        if error := _ERRORS.get((self.name, self.ops[0])):
            raise error
        if self.settings.get("trt_int8_enable") == "1":
            steps = {name: abs(x).max() / 127 for name, x in feed.items()}
            feed = {name: np.rint(x / steps[name]) * steps[name] for name, x in feed.items()}
        results = super().run(names, {name: self._held(x) for name, x in feed.items()}, *rest)
        return [self._held(result) for result in results]

    def run_with_iobinding(self, binding, *rest):
        if (self.name, self.ops) != ("CUDA", ["Relu"]):
            super().run_with_iobinding(binding, *rest)


sys.modules["onnxruntime_qnn"] = SimpleNamespace(
    __name__="onnxruntime_qnn", get_library_path=lambda: __file__, get_ep_name=lambda: "QNNExecutionProvider"
)
importlib.metadata.version = lambda name: "2.7.0" if name == "onnxruntime_qnn" else _version(name)
ort.get_available_providers = lambda: _BUILT_IN
ort.register_execution_provider_library = _register
ort.get_ep_devices = lambda: _devices
ort.SessionOptions.add_provider_for_devices = _add_provider
ort.OrtValue.ortvalue_from_numpy = staticmethod(lambda array, *device: _wrap(array))
ort.InferenceSession = Session
