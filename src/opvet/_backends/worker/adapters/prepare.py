"""What must be set before a runtime is first imported, which a preload may do ahead of the adapter."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping


def _onnxruntime(device: str, options: Mapping[str, str]) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def _openvino(device: str, options: Mapping[str, str]) -> None:
    # Importing openvino reports to Intel through this package, and does without it if it is missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


def _tinygrad(device: str, options: Mapping[str, str]) -> None:
    os.environ.setdefault("PARALLEL", "0")  # a pool of compilers costs more than a small case
    if device:
        os.environ["DEV"] = device.upper()
    os.environ.update(options)


STEPS: Mapping[str, Callable[[str, Mapping[str, str]], None]] = {
    ".adapters.onnxruntime": _onnxruntime,
    ".adapters.openvino": _openvino,
    ".adapters.tinygrad": _tinygrad,
}
