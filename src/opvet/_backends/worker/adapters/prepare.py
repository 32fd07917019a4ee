"""Sets up the environment for a runtime before the preloads run, since one of those may import it.

Most backends need no step here: what an adapter sets in its constructor is early enough.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping

from . import tinygrad_devices

TORCH_VARIABLES = ("PYTORCH_MPS_FAST_MATH", "PYTORCH_MPS_PREFER_METAL")


def _torch(device: str, options: Mapping[str, str]) -> None:
    # With these on, an operator that the device lacks would pass on the CPU.
    os.environ.update(PYTORCH_ENABLE_MPS_FALLBACK="0", PYTORCH_ENABLE_XPU_FALLBACK="0")
    os.environ["TORCH_NPU_FALLBACK_CPU_DISABLE"] = "1"
    os.environ.pop("PYTORCH_XPU_FALLBACK_OP", None)
    os.environ.update({key: text for key, text in options.items() if key in TORCH_VARIABLES})


def _onnxruntime(device: str, options: Mapping[str, str]) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def _openvino(device: str, options: Mapping[str, str]) -> None:
    # Importing openvino reports to Intel through this package, and does without it if it is missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


def _tinygrad(device: str, options: Mapping[str, str]) -> None:
    os.environ.setdefault("PARALLEL", "0")  # a pool of compilers costs more than a small case
    os.environ.update(tinygrad_devices.variables(device))
    os.environ.update(options)


STEPS: Mapping[str, Callable[[str, Mapping[str, str]], None]] = {
    ".adapters.torch": _torch,
    ".adapters.inductor": _torch,
    ".adapters.onnxruntime": _onnxruntime,
    ".adapters.openvino": _openvino,
    ".adapters.tinygrad": _tinygrad,
}
