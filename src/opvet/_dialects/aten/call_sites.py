"""The Python functions through which a model makes a call. A backend may have patched some of them."""

from __future__ import annotations

import linecache
import os
import re
import traceback
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

DIRECT = "torch.ops"
"""The `Node.via` of a call that goes through no function."""
FUNCTIONAL = "torch.nn.functional"
METHOD = "torch.Tensor"
# For each operator that has a sign in Python: the sign, and the method behind it.
SIGNS = {
    "add": ("+", "__add__"),
    "sub": ("-", "__sub__"),
    "mul": ("*", "__mul__"),
    "div": ("/", "__truediv__"),
    "floor_divide": ("//", "__floordiv__"),
    "remainder": ("%", "__mod__"),
    "pow": ("**", "__pow__"),
    "matmul": ("@", "__matmul__"),
    "lt": ("<", "__lt__"),
    "le": ("<=", "__le__"),
    "gt": (">", "__gt__"),
    "ge": (">=", "__ge__"),
    "eq": ("==", "__eq__"),
    "ne": ("!=", "__ne__"),
    "__and__": ("&", "__and__"),
    "__or__": ("|", "__or__"),
    "__xor__": ("^", "__xor__"),
    "__lshift__": ("<<", "__lshift__"),
    "__rshift__": (">>", "__rshift__"),
    "neg": ("-", "__neg__"),
    "bitwise_not": ("~", "__invert__"),
}
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OPVET = str(Path(__file__).parents[2]) + os.sep
_CALL = re.compile(r"(\.?)\b([A-Za-z_][\w.]*)\(")


def live_via(op: str) -> str:
    """The `Node.via` of the call that is being recorded. It is read from the lines that are running."""
    found: list[str] = []
    for frame, number in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if file == torch._ops.__file__:
            return DIRECT
        if file == torch.nn.functional.__file__:
            found.append(f"{FUNCTIONAL}.{frame.f_code.co_name.lstrip('_')}")
        if not file.startswith(_OPVET):
            found += _named_in(linecache.getline(file, number), op.partition(".")[2], frame.f_globals)
            if not file.startswith(_TORCH):
                break
    return " ".join(sorted(set(found)))


def _named_in(line: str, name: str, scope: Mapping[str, Any]) -> Iterator[str]:
    """The functions for the operator `name` that a line of code calls."""
    if name in SIGNS and re.search(rf"[\w\s)\]]{re.escape(SIGNS[name][0])}[\w\s(]", line):
        yield f"{METHOD}.{SIGNS[name][1]}"
    for dot, callee in _CALL.findall(line) if name.rpartition("_")[2] in line else ():
        *path, last = callee.split(".")
        if name != last and not name.endswith(f"_{last}"):
            continue
        owner = scope.get(path[0]) if path and not dot else None
        for part in path[1:]:
            owner = vars(owner).get(part) if isinstance(owner, types.ModuleType) else None
        if isinstance(owner, types.ModuleType):
            if owner.__name__.partition(".")[0] == "torch":  # the names of a user's modules are not stored
                yield f"{owner.__name__}.{last}"
        elif (path or dot) and path != ["self"] and hasattr(torch.Tensor, last):
            yield f"{METHOD}.{last}"
