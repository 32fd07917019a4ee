"""tinygrad's devices: what each needs, where its libraries lie, and what hardware is behind it."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import importlib.util
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

NEEDS = {
    "CPU": "Install clang",
    "CL": "It needs an OpenCL driver, such as pocl-opencl-icd where there is no GPU",
    "CUDA": "It needs an NVIDIA GPU and its driver",
    "METAL": "It needs a Mac with a Metal GPU",
    "WEBGPU": "It needs `pip install dawn-python`, and on Linux a Vulkan driver, such as mesa-vulkan-drivers",
}
SUFFIXES = {"CPU": "c", "CL": "cl", "GPU": "cl", "METAL": "metal", "CUDA": "cu", "WEBGPU": "wgsl"}
# What `variables` does, as lines of a repro that goes to another machine.
PREAMBLES = {
    "CL": """\
if os.path.exists(importlib.util.find_spec("tinygrad").submodule_search_locations[0] + "/runtime/ops_gpu.py"):
    os.environ["DEV"] = "GPU"  # OpenCL's name up to tinygrad 0.11
""",
    "WEBGPU": """\
if importlib.util.find_spec("pydawn"):  # pip install dawn-python
    dawn = importlib.util.find_spec("pydawn").submodule_search_locations[0] + "/lib/libwebgpu_dawn_"
    dawn += platform.machine() + (".dylib" if sys.platform == "darwin" else ".so")
    os.environ.setdefault("WEBGPU_PATH", dawn)
""",
}


def _folder_of(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return Path(folders[0]) if folders else None


def current_name(device: str) -> str:
    """The name that findings keep, so that they replay on every release."""
    kind, colon, rest = device.partition(":")
    return f"CL{colon}{rest}" if kind.upper() == "GPU" else device


def variables(device: str) -> dict[str, str]:
    """The environment that selects a device. It is found without importing tinygrad, which reads it once."""
    found = {"DEV": device.upper()} if device else {}
    root = _folder_of("tinygrad")
    if found.get("DEV") == "CL" and root and (root / "runtime" / "ops_gpu.py").exists():
        found["DEV"] = "GPU"  # its name up to 0.11
    dawn = _folder_of("pydawn")
    if found.get("DEV", os.environ.get("DEV")) == "WEBGPU" and dawn and not os.environ.get("WEBGPU_PATH"):
        # tinygrad looks into that package only on Windows.
        suffix = "dylib" if sys.platform == "darwin" else "so"
        library = dawn / "lib" / f"libwebgpu_dawn_{platform.machine()}.{suffix}"
        if library.exists():
            found["WEBGPU_PATH"] = str(library)
    return found


def hardware(kind: str, device: Any) -> dict[str, str]:
    """The device's name and driver, as far as this release of tinygrad tells them."""
    facts = {"architecture": arch} if 0 < len(arch := str(getattr(device, "arch", None) or "")) < 80 else {}
    with contextlib.suppress(Exception):
        facts.update(_HARDWARE[kind](device, importlib.import_module(type(device).__module__)))
    return facts


def _opencl(device: Any, runtime: Any) -> dict[str, str]:
    return {"device": device.device_name, "driver": device.driver_version}


def _metal(device: Any, runtime: Any) -> dict[str, str]:
    return {"device": runtime.from_ns_str(device.sysdevice.name()), "macos": platform.mac_ver()[0]}


def _cuda(device: Any, runtime: Any) -> dict[str, str]:
    name, version = ctypes.create_string_buffer(256), ctypes.c_int()
    runtime.check(runtime.cuda.cuDeviceGetName(name, len(name), device.cu_device))
    runtime.check(runtime.cuda.cuDriverGetVersion(ctypes.byref(version)))
    return {
        "device": name.value.decode(),
        "driver": f"for CUDA {version.value // 1000}.{version.value % 1000 // 10}",
    }


def _webgpu(device: Any, runtime: Any) -> dict[str, str]:
    info = runtime.webgpu.WGPUAdapterInfo()
    runtime.webgpu.wgpuDeviceGetAdapterInfo(device.device_res, info)
    return {"device": runtime.from_wgpu_str(info.device), "driver": runtime.from_wgpu_str(info.description)}


_HARDWARE: dict[str, Callable[[Any, Any], dict[str, str]]] = {
    "CL": _opencl,
    "GPU": _opencl,
    "METAL": _metal,
    "CUDA": _cuda,
    "WEBGPU": _webgpu,
}
