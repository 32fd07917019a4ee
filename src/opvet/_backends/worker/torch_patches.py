"""Finds the functions of PyTorch's Python interface that other code has replaced, as torchada does."""

from __future__ import annotations

import functools
import inspect
import os
import re
from typing import Any

import torch

_OWNERS = {
    "torch": torch,
    "torch.Tensor": torch.Tensor,
    "torch.nn.functional": torch.nn.functional,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
    "torch.fft": torch.fft,
}
_TORCH = os.path.dirname(torch.__file__) + os.sep
# The functions whose operators have other names.
_OTHER_NAMES = re.compile(
    r"cross_entropy|interpolate|logsigmoid"
    r"|__(add|sub|mul|truediv|floordiv|mod|pow|matmul|lt|le|gt|ge|eq|ne|neg|invert)__"
)


@functools.cache
def patched() -> dict[str, Any]:
    """The functions that stand in the place of PyTorch's own, by full name, such as "torch.bmm"."""
    return {
        f"{prefix}.{name}": value
        for prefix, owner in _OWNERS.items()
        for name, value in list(vars(owner).items())
        if _is_foreign(name, value) and _computes(prefix, name)
    }


def source_files() -> set[str]:
    """The files in which the patches are defined."""
    return {value.__code__.co_filename for value in patched().values() if inspect.isfunction(value)}


def _is_foreign(name: str, value: Any) -> bool:
    if inspect.isfunction(value):  # `functools.wraps` copies a function's name and module, but not its code
        return not value.__code__.co_filename.startswith(_TORCH) and "__deprecated__" not in vars(value)
    if inspect.isbuiltin(value) or inspect.ismethoddescriptor(value):  # as after `torch.sin = torch.cos`
        own = getattr(value, "__name__", "")
        return not own.replace("_", "").endswith(name.replace("_", "")) and not name.startswith("_")
    return callable(value) and not inspect.isclass(value) and not type(value).__module__.startswith("torch")


def _computes(prefix: str, name: str) -> bool:
    """Whether a function is an operator's. Plug-ins also replace others, such as `torch.load`."""
    operators = (f"aten::{name}", f"aten::{prefix.rpartition('.')[2]}_{name}")
    return bool(_OTHER_NAMES.fullmatch(name)) or any(map(torch._C._jit_get_schemas_for_operator, operators))
