"""PyTorch's own settings: as `--option` sets them, as they bear on precision, and as a report states them.

An option is a path under `torch.backends`, such as `cudnn.allow_tf32=False`.
"""

from __future__ import annotations

import ast
import contextlib
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

_CONVOLVES = re.compile(r"conv(\dd|_|olution)|lstm|gru|rnn")  # cuDNN's share of the work


def parse(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text


def owner_of(root: Any, key: str) -> tuple[Any, str] | None:
    """The object that holds the setting at a dotted path, and the setting's name in it."""
    *path, name = key.split(".")
    if not all(part.isidentifier() for part in (*path, name)):
        return None
    try:
        for part in path:
            root = getattr(root, part)
        return None if callable(getattr(root, name)) else (root, name)
    except (AttributeError, AssertionError):
        return None


def _path(key: str) -> str:
    return re.sub(r"^(torch\.)?backends\.", "", key)


def knows(key: str) -> bool:
    return owner_of(torch.backends, _path(key)) is not None


@contextlib.contextmanager
def _applied(options: Mapping[str, str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for key, text in options.items():
            found = owner_of(torch.backends, _path(key))
            if found is None:
                raise ValueError(
                    f"PyTorch has no setting {key!r}. Name one under torch.backends, "
                    "such as cudnn.allow_tf32=False."
                )
            stack.callback(setattr, *found, getattr(*found))
            setattr(*found, parse(text))
        yield


def applied(options: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    return _applied(options) if options else contextlib.nullcontext()


def statements(options: Mapping[str, str]) -> list[str]:
    return [f"torch.backends.{_path(key)} = {parse(text)!r}" for key, text in options.items() if knows(key)]


def _float32_mode(*path: str) -> str:
    """ "tf32", "bf16" or "" for a kind of kernel, such as ("cudnn", "conv")."""
    holder: Any = torch.backends
    for part in path:
        holder = getattr(holder, part, None)
    mode = getattr(holder, "fp32_precision", None)
    if mode is None:  # before PyTorch 2.9
        legacy = {"cuda": torch.backends.cuda.matmul, "cudnn": torch.backends.cudnn}.get(path[0])
        return "tf32" if getattr(legacy, "allow_tf32", False) else ""
    return str(mode) if mode in ("tf32", "bf16") else ""


def precision(device: torch.device, ops: Sequence[str]) -> dict[str, Any]:
    """The narrower type that float32 products and convolutions are allowed to use."""
    convolves = any(map(_CONVOLVES.search, ops))
    if device.type == "cuda":
        modes = [_float32_mode("cuda", "matmul")]
        if convolves and torch.backends.cudnn.enabled:
            modes.append(_float32_mode("cudnn", "conv"))
    elif device.type in ("cpu", "xpu"):
        modes = [_float32_mode("mkldnn", kind) for kind in ("matmul", "conv")[: 1 + convolves]]
    else:  # torch_musa's muDNN has a flag like cuDNN's
        modes = ["tf32" if getattr(getattr(torch.backends, "mudnn", None), "allow_tf32", False) else ""]
    if not any(modes):
        return {}
    return {"matrix": dict.fromkeys(("float32", "complex64"), "bfloat16" if "bf16" in modes else "tfloat32")}


def switches(device: torch.device) -> list[dict[str, Any]]:
    keys = {
        "cpu": ["mkldnn.enabled"],
        "cuda": [
            "cudnn.allow_tf32",
            "cuda.matmul.allow_tf32",
            "cuda.matmul.allow_fp16_reduced_precision_reduction",
            "cuda.matmul.allow_bf16_reduced_precision_reduction",
            "cudnn.enabled",
        ],
        "musa": ["mudnn.allow_tf32"],
    }
    return [{"options": {key: "False"}} for key in keys.get(device.type, ()) if knows(key)]


def environment(device: torch.device) -> dict[str, str]:
    facts = {"cpu": f"{_processor()} ({torch.backends.cpu.get_cpu_capability()})"}
    module: Any = getattr(torch, device.type, None)
    if device.type != "cpu":
        with contextlib.suppress(Exception):
            facts["device"] = str(module.get_device_name(device))
    if device.type == "cuda":
        facts["toolkit"] = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        facts["cudnn"] = str(torch.backends.cudnn.version())
        with contextlib.suppress(OSError, IndexError), open("/proc/driver/nvidia/version") as file:
            facts["driver"] = re.findall(r"\d+\.\d+(?:\.\d+)?", file.readline())[0]
    return facts


def _processor() -> str:
    with contextlib.suppress(OSError, IndexError), open("/proc/cpuinfo") as file:
        return str(re.findall(r"model name\s*:\s*(.*)", file.read())[0])
    return platform.processor() or platform.machine()
