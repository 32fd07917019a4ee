"""What differs from one PyTorch device to the next: finding it, waiting for it, describing it."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import platform
import re
import sys
from collections.abc import Sequence
from typing import Any

import torch

from .host import processor

IN_TREE = ("cpu", "cuda", "mps", "xpu", "meta")
_DIRECTML = ("dml", "directml", "privateuseone")  # torch_directml gives its device no name of its own
# The other plug-ins are called torch_<device>.
_PLUG_INS = {"hpu": "habana_frameworks.torch", **dict.fromkeys(_DIRECTML, "torch_directml")}
_NEEDS = {
    "cuda": "an NVIDIA or AMD GPU, its driver, and a PyTorch built for CUDA or ROCm",
    "mps": "a Mac with a Metal GPU, and PyTorch's wheel for macOS",
    "xpu": "an Intel GPU, its driver, and a PyTorch built for XPU",
    "musa": "a Moore Threads GPU, the MUSA toolkit, and the plug-in torch_musa",
    "npu": "an Ascend NPU, the CANN toolkit, and the plug-in torch_npu",
    **dict.fromkeys(_DIRECTML, "a DirectX 12 GPU on Windows or WSL, and the plug-in torch_directml"),
}
# MPS refuses doubles, and torch_npu makes floats of them with a warning that Python never sees.
_WITHOUT_DOUBLES = ("mps", "npu")
_DOUBLES = re.compile(r"\btorch\.(float64|complex128)\b")


def import_plug_in(kind: str) -> str:
    """The name of the module that brings a device from outside PyTorch's tree, or ""."""
    name = _PLUG_INS.get(kind, f"torch_{kind}")
    if kind not in IN_TREE and kind.isidentifier():
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:  # torch_npu exits if its toolkit is missing
            if not (isinstance(error, ModuleNotFoundError) and error.name in (name, name.partition(".")[0])):
                cure = f"It needs {_NEEDS[kind]}" if kind in _NEEDS else "Check its toolkit and driver"
                raise RuntimeError(f"{name} does not import ({_said(error)}). {cure}.") from None
    return name if name in sys.modules else ""


def version_of(plug_in: str) -> str:
    """The release of an imported plug-in, or "unknown"."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return str(getattr(sys.modules[plug_in], "__version__", "") or importlib.metadata.version(plug_in))
    return "unknown"


def torch_name(name: str) -> str:
    """What `torch.device` takes for a device that the user has named."""
    kind, _, index = name.partition(":")
    return f"privateuseone:{index or 0}" if kind in _DIRECTML else name


def find(name: str) -> torch.device:
    """The device of this name, if it works. Raises RuntimeError with what is missing."""
    kind, release = name.partition(":")[0], f"PyTorch {torch.__version__}"
    needs = _NEEDS.get(kind, "that hardware, and a PyTorch or a plug-in built for it")
    cure = f"It needs {needs}. --python can name an interpreter that has them."
    try:
        device = torch.device(torch_name(name))
    except RuntimeError:
        if name not in _NEEDS:
            cure = (
                f"Check the spelling, install the vendor's plug-in (such as torch_{kind}), "
                "or name its module with --preload."
            )
        raise RuntimeError(f"{release} knows no device {name!r}. {cure}") from None
    available = getattr(getattr(torch, kind, None), "is_available", None)
    if available is not None and not available():
        raise RuntimeError(f"{release} finds no {kind} device on this machine. {cure}")
    try:
        torch.zeros(1).to(device).cpu()
    except Exception as error:
        raise RuntimeError(f"{release} cannot use the device {name}: {_said(error)}. {cure}") from None
    return device


def _said(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def refuse_doubles(device: torch.device, dtypes: list[str], source: str) -> None:
    """Decline a case that uses float64 on a device that has none."""
    if device.type in _WITHOUT_DOUBLES and (_DOUBLES.search(source) or {"float64", "complex128"} & {*dtypes}):
        raise NotImplementedError(f"{device.type} has no float64")


def synchronise(device: torch.device) -> None:
    """Wait for the device, so that an error of a queued kernel is raised in the case that queued it."""
    wait = getattr(getattr(torch, device.type, None), "synchronize", None)
    if wait is not None and device.type != "cpu":
        wait() if device.type == "mps" or device.index is None else wait(device)


def poison_cache(device: torch.device, sizes: Sequence[int], byte: int) -> None:
    """Fill blocks of these sizes and free them. A block that is reused could hold the last right answer."""
    if device.type != "cpu":
        blocks = [torch.full((size,), byte, dtype=torch.uint8, device=device) for size in [*sizes, *sizes]]
        synchronise(device)  # MPS would not hand out a block that is still in use
        del blocks


def empty_cache(device: torch.device) -> None:
    """Give back the memory that the device's allocator has cached."""
    release = getattr(getattr(torch, device.type, None), "empty_cache", None)
    if release is not None:
        release()


def environment(device: torch.device) -> dict[str, str]:
    """Hardware, driver and toolkit, as far as the device tells."""
    module: Any = getattr(torch, device.type, None)
    backends: Any = torch.backends
    questions: dict[str, dict[str, Any]] = {
        "cuda": {
            "toolkit": _cuda_toolkit,
            "cudnn": lambda: backends.cudnn.version(),
            "driver": _nvidia_driver,
        },
        "mps": {"device": _apple_gpu, "macos": lambda: platform.mac_ver()[0]},
        "xpu": {"driver": lambda: module.get_device_properties(device).driver_version},
        "musa": {
            "toolkit": lambda: f"MUSA {vars(torch.version)['musa']}",
            "mudnn": lambda: backends.mudnn.version(),
        },
        "privateuseone": {"device": lambda: _directml_gpu(device)},
        "npu": {"toolkit": lambda: f"CANN {vars(torch.version)['cann']}"},
    }
    facts = {"cpu": f"{processor()} ({backends.cpu.get_cpu_capability()})"}
    for key, ask in {
        "device": lambda: module.get_device_name(device),
        **questions.get(device.type, {}),
    }.items():
        with contextlib.suppress(Exception):
            facts[key] = str(ask())
    return facts


def _cuda_toolkit() -> str:
    return f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"


def _nvidia_driver() -> str:
    with open("/proc/driver/nvidia/version") as file:
        return str(re.findall(r"\d+\.\d+(?:\.\d+)?", file.readline())[0])


def _directml_gpu(device: torch.device) -> str:
    return str(sys.modules["torch_directml"].device_name(device.index)).strip("\0 ")


def _apple_gpu() -> str:
    """Older releases do not name it; on Apple silicon it is part of the processor."""
    return str(getattr(torch.backends.mps, "get_name", processor)())
