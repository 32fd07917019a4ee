"""PyTorch's own settings: as `--option` sets them, and as they bear on precision.

An option is a path under `torch.backends`, such as `cudnn.allow_tf32=False`, or under `torch.npu`, which
keeps its own. A few are environment variables, which `prepare` has set.
"""

from __future__ import annotations

import ast
import contextlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .adapters.prepare import TORCH_VARIABLES
from .contract import StatedPrecision, Switch

_CONVOLVES = re.compile(r"conv(\dd|_|olution)|lstm|gru|rnn")  # cuDNN's share of the work
_ON_CUBE = re.compile(r"conv(\dd|_|olution)|mm_?$|mv_?$|matmul|linear$|avg_pool|autograd")
_ASCEND_910B1 = 220  # in torch_npu's `SocVersion`
_IN_FLOAT8 = re.compile(r"_scaled_(grouped_)?mm")
# Each lets float32 products keep 11 digits or so. muDNN's, and the NPU's for convolutions, are on by default.
_NARROWING = {
    "xpu": ("mkldnn.allow_tf32",),
    "musa": ("mudnn.allow_tf32",),
    "npu": ("npu.conv.allow_hf32", "npu.matmul.allow_hf32"),
}


def parse(text: str) -> Any:
    """An option's value as a Python literal, or as text if it is none."""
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
    """The dotted path of an option, starting below `torch`."""
    key = re.sub(r"^torch\.", "", key)
    return key if key.startswith(("backends.", "npu.")) else f"backends.{key}"


def _value(key: str) -> Any:
    found = owner_of(torch, _path(key))
    return found and getattr(*found)


def knows(key: str) -> bool:
    """Whether an option is one of PyTorch's settings."""
    return key in TORCH_VARIABLES or owner_of(torch, _path(key)) is not None


@contextlib.contextmanager
def applied(options: Mapping[str, str]) -> Iterator[None]:
    """Set the options for the length of a block. Raises ValueError for one that PyTorch does not have."""
    with contextlib.ExitStack() as stack:
        for key, text in options.items():
            if key in TORCH_VARIABLES:
                continue
            found = owner_of(torch, _path(key))
            if found is None:
                raise ValueError(
                    f"PyTorch has no setting {key!r}. Name one under torch.backends, "
                    "such as cudnn.allow_tf32=False."
                )
            stack.callback(setattr, *found, getattr(*found))
            setattr(*found, parse(text))
        yield


def statements(options: Mapping[str, str]) -> list[str]:
    """The lines that set these options in a repro."""
    return [
        f"os.environ[{key!r}] = {text!r}"
        if key in TORCH_VARIABLES
        else f"torch.{_path(key)} = {parse(text)!r}"
        for key, text in options.items()
        if knows(key)
    ]


def _float32_mode(*path: str) -> str:
    """The mode of a kind of kernel, such as ("cudnn", "conv"): "tf32", "bf16" or the empty string."""
    holder: Any = torch.backends
    for part in path:
        holder = getattr(holder, part, None)
    mode = getattr(holder, "fp32_precision", None)
    if mode is None:  # before PyTorch 2.9
        legacy = {"cuda": torch.backends.cuda.matmul, "cudnn": torch.backends.cudnn}.get(path[0])
        return "tf32" if getattr(legacy, "allow_tf32", False) else ""
    return str(mode) if mode in ("tf32", "bf16") else ""


def precision(device: torch.device, ops: Sequence[str]) -> StatedPrecision:
    """What PyTorch's kernels may do on this device, with the settings as they are."""
    matmul = torch.backends.cuda.matmul
    reduces = matmul.allow_fp16_reduced_precision_reduction or matmul.allow_bf16_reduced_precision_reduction
    return {
        "matrix": _matrix_precision(device, ops),
        "adds_in_place": True,
        "rounds_partial_sums": device.type != "cpu" and (device.type != "cuda" or bool(reduces)),
        **(_npu_precision(ops) if device.type == "npu" else {}),
    }


def _npu_precision(ops: Sequence[str]) -> StatedPrecision:
    """An Ascend chip's matrix units, which also average pools, may take float32 operands as float16."""
    plug_in = sys.modules["torch_npu"]._C
    is_old = plug_in._npu_get_soc_version() < _ASCEND_910B1
    modes = {b"must_keep_origin_dtype": False, b"allow_fp32_to_fp16": True}
    by_default = modes.get(plug_in._npu_getOption("ACL_PRECISION_MODE"), is_old)
    held = {"float16"} if by_default else set()
    pools = any("avg_pool" in op for op in ops)
    if (chosen := _value("npu.matmul.cube_math_type")) is not None:  # it applies only to matrix products
        lower = "float16" if is_old else "tfloat32"
        held = held if pools or any(map(_CONVOLVES.search, ops)) else set()
        held.add({1: lower, 2: "float16", 3: "tfloat32"}.get(getattr(chosen, "value", chosen), ""))
    if "float16" not in held:
        return {"matrix": {"float32": "tfloat32"}} if "tfloat32" in held else {}
    # Only this statement allows for float16's range too. It would be too wide for any other operator.
    everywhere = all(_ON_CUBE.search(op) for op in ops)
    return {"matrix": {"float32": "float16"}, "everywhere": {"float32": "float16"} if everywhere else {}}


def _matrix_precision(device: torch.device, ops: Sequence[str]) -> dict[str, str]:
    """The narrower type that float32 products and convolutions are allowed to use."""
    convolves = any(map(_CONVOLVES.search, ops))
    if device.type == "cuda":
        modes = [_float32_mode("cuda", "matmul")]
        if any(map(_IN_FLOAT8.search, ops)):  # matrix units keep about 14 bits of a sum of such products
            modes.append("tf32")
        if convolves and torch.backends.cudnn.enabled:
            modes.append(_float32_mode("cudnn", "conv"))
    elif device.type in ("cpu", "xpu"):
        modes = [_float32_mode("mkldnn", kind) for kind in ("matmul", "conv")[: 1 + convolves]]
    else:
        modes = []
    flags = _NARROWING.get(device.type, ())
    modes += ["tf32" for key in flags if (convolves or ".conv." not in key) and _value(key)]
    if not any(modes):
        return {"float32": "tfloat32x3"} if _attends_in_thirds(device, ops) else {}
    return dict.fromkeys(("float32", "complex64"), "bfloat16" if "bf16" in modes else "tfloat32")


def _attends_in_thirds(device: torch.device, ops: Sequence[str]) -> bool:
    """From Ampere on, CUDA's memory-efficient attention makes a float32 product of three TF32 ones."""
    if device.type != "cuda" or torch.version.hip or not any("scaled_dot_product" in op for op in ops):
        return False
    return torch.cuda.get_device_capability(device)[0] >= 8


def switches(device: torch.device) -> list[Switch]:
    """The settings that choose other kernels on this device."""
    keys: dict[str, Sequence[str]] = {
        "cpu": ["mkldnn.enabled"],
        "cuda": [
            "cudnn.allow_tf32",
            "cuda.matmul.allow_tf32",
            "cuda.matmul.allow_fp16_reduced_precision_reduction",
            "cuda.matmul.allow_bf16_reduced_precision_reduction",
            "cudnn.enabled",
        ],
        **_NARROWING,
    }
    if device.type == "mps":  # Metal's own kernels for matrix products, in place of MPSGraph's
        return [{"options": {"PYTORCH_MPS_PREFER_METAL": "1"}, "restart": True}]
    return [{"options": {key: "False"}} for key in keys.get(device.type, ()) if knows(key)]
