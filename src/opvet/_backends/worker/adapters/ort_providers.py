"""What differs between ONNX Runtime's providers: their packages, devices, precision and refusals."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ..contract import StatedPrecision

SUFFIX = "ExecutionProvider"
# Each of these builds writes the same folder `onnxruntime`, so an environment can hold only one.
BUILDS = {
    "cuda": "onnxruntime-gpu",
    "tensorrt": "onnxruntime-gpu",
    "dml": "onnxruntime-directml",
    "openvino": "onnxruntime-openvino",
}
PLUG_INS = {"qnn": "onnxruntime-qnn", "webgpu": "onnxruntime-ep-webgpu"}  # these go beside a build
# The providers whose results lie in memory of the device, with the name that an OrtValue has for it.
MEMORIES = {"Dml": "dml", **dict.fromkeys(("CUDA", "Tensorrt", "NvTensorRTRTX", "ROCM", "MIGraphX"), "cuda")}

# Provider, its option and the value of that, then where float32 is narrowed and to what.
_NARROWING: Sequence[tuple[str, str, str, Literal["matrix", "everywhere"], str]] = (
    ("CUDA", "use_tf32", "1|true", "matrix", "tfloat32"),
    ("NvTensorRTRTX", "", "", "matrix", "tfloat32"),
    ("Tensorrt", "", "", "matrix", "tfloat32"),
    ("Tensorrt", "trt_fp16_enable", "1|true", "everywhere", "float16"),
    ("Tensorrt", "trt_bf16_enable", "1|true", "everywhere", "bfloat16"),
    ("Tensorrt", "trt_int8_enable", "1|true", "matrix", "scaled int8"),
    ("MIGraphX", "migraphx_fp16_enable", "1|true", "everywhere", "float16"),
    ("MIGraphX", "migraphx_bf16_enable", "1|true", "everywhere", "bfloat16"),
    ("MIGraphX", "migraphx_int8_enable", "1|true", "matrix", "scaled int8"),
    ("CPU", "mlas.enable_gemm_fastmath_arm64_bfloat16", "1", "matrix", "bfloat16"),
)
# TensorRT builds the engine for a dynamic shape, and DirectML makes many a kernel, only when the model runs.
# 80070057 is Windows's E_INVALIDARG, and 80004001 its E_NOTIMPL.
LATE_REFUSAL = re.compile(
    r"(?i)EP failed to (create engine from network|build engine)|\b(80070057|80004001)\b"
)
NO_DEVICE_MEMORY = re.compile(r"(?i)\b8007000E\b")  # Windows's E_OUTOFMEMORY


def short_name(device: str) -> str:
    """A provider's name in lower case and without its suffix, however the user spelt it."""
    return device.lower().removesuffix(SUFFIX.lower())


def packages(device: str) -> str:
    """What pip must install for this provider, in an environment without ONNX Runtime."""
    name = short_name(device)
    return BUILDS.get(name) or f"onnxruntime {PLUG_INS.get(name, '')}".strip()


def plug_in_module(name: str) -> str:
    """The module that brings a provider as a plug-in."""
    return PLUG_INS.get(name, f"onnxruntime_ep_{name}").replace("-", "_")


def narrowing(name: str, options: Mapping[str, str], build: str) -> StatedPrecision:
    """The narrower types that a provider computes in. `build` is what `onnxruntime.get_device` gives."""
    everywhere: dict[str, str] = {}
    matrix: dict[str, str] = {}
    for provider, key, value, where, dtype in _NARROWING:
        if provider == name and re.fullmatch(value, options.get(key, "").lower()):
            (matrix if where == "matrix" else everywhere)["float32"] = dtype
    if name == "QNN" and qnn_backend(options) == "htp":
        everywhere["float32"] = "bfloat16" if options.get("htp_bf16_enable") == "1" else "float16"
    elif name == "OpenVINO":
        everywhere["float32"] = _openvino_type(options, build)
    elif name == "CoreML" and coreml_may_use_half(options):
        everywhere["float32"] = "float16"
    held = everywhere.get("float32", "float32")
    if name in ("OpenVINO", "MIGraphX"):  # neither computes in double
        everywhere["float64"] = held
    if held == "bfloat16":
        everywhere["float16"] = held
    if matrix.get("float32") == "scaled int8":
        matrix["float16"] = "scaled int8"
    elif held != "float32":  # TF32 would allow a product less than the narrower type does
        matrix.clear()
    return {"everywhere": {k: v for k, v in everywhere.items() if k != v}, "matrix": matrix}


def coreml_may_use_half(options: Mapping[str, str]) -> bool:
    """An ML program keeps its types. A neural network, the default, is in float16 on all but the CPU unit."""
    return options.get("ModelFormat") != "MLProgram" and options.get("MLComputeUnits") != "CPUOnly"


def _openvino_type(options: Mapping[str, str], build: str) -> str:
    device = options.get("device_type") or build.partition("OPENVINO_")[2] or "CPU"
    if "NPU" in device:  # it has no float32
        return "float16"
    config = options.get("load_config", "")
    if os.path.isfile(config):
        with open(config) as file:
            config = file.read()
    if hints := re.findall(r'"INFERENCE_PRECISION_HINT"\s*:\s*"(\w+)"', config):
        return "bfloat16" if "bf16" in hints else "float16" if "f16" in hints else "float32"
    # Older releases took the precision after the device, as in GPU_FP32.
    precision = options.get("precision") or device.partition("_")[2]
    if not precision and re.search(r'"EXECUTION_MODE_HINT"\s*:\s*"ACCURACY"', config):
        return "float32"
    if not precision and ":" in device and "CPU" in device:  # under AUTO or HETERO, each device chooses
        return "bfloat16"
    half = precision == "FP16" or (not precision and not device.startswith("CPU"))
    return "float16" if half else "float32"


def qnn_backend(options: Mapping[str, str]) -> str:
    """Which of QNN's backends the options choose, such as "htp" for the NPU or "gpu"."""
    library = re.search(r"(?i)qnn(\w+)\.(dll|so)$", options.get("backend_path", ""))
    return (library[1] if library else options.get("backend_type", "htp")).lower()


def chosen_device(name: str, devices: Sequence[Any], options: Mapping[str, str]) -> Any:
    """The device to run on, among those of a plug-in. Raises RuntimeError if none fits."""
    if not devices:
        raise RuntimeError(f"{name} found no device")
    if name != "QNN":
        return devices[0]
    if fitting := _real(devices, {"htp": "NPU", "gpu": "GPU"}.get(qnn_backend(options), "CPU")):
        return fitting[0]
    if not options.keys() & {"backend_type", "backend_path"}:
        emulator = ". --option backend_type=htp runs its emulator of one" if _is_x86() else ""
        raise RuntimeError(f"QNN found no NPU{emulator}")
    return devices[0]


def qnn_is_emulated(devices: Sequence[Any], options: Mapping[str, str]) -> bool:
    """Whether cases run on the emulator that the plug-in's library for the NPU holds on x86-64."""
    return bool(devices) and _is_x86() and qnn_backend(options) == "htp" and not _real(devices, "NPU")


def _real(devices: Sequence[Any], kind: str) -> list[Any]:
    """The devices of this kind, less the virtual ones, for which the provider can only compile."""
    found = [each for each in devices if each.device.type.name == kind]
    return [each for each in found if each.device.metadata.get("is_virtual") != "1"]


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")
