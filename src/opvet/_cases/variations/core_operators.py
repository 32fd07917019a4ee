"""Guess whether a case decomposes into operators that a backend has. That is far cheaper than lowering it."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd

from ..._dialects.aten.arrays import torch_dtype
from ..._dialects.aten.mode import Mode
from ..._dialects.aten.source import function_of
from ..._program import Program

_decompositions = cache(_core_aten_decompositions_post_autograd)
# Export gives these other names, or drops them.
_RESPELT = frozenset({"_to_copy", "clone", "copy", "native_batch_norm", "_unsafe_view", "lift_fresh_copy"})


class _Lacking(Exception):
    """A call neither is one of the backend's operators nor has a decomposition."""


class _Lowering(Mode):
    def __init__(self, operators: Collection[str]) -> None:
        super().__init__()
        self._operators = operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func._opname.rstrip("_"), kwargs or {}
        if func.is_view or name in _RESPELT or "empty" in name or f"aten.{name}" in self._operators:
            return func(*args, **kwargs)
        with self:
            result = _decompositions().get(func, func.decompose)(*args, **kwargs)
        if result is NotImplemented:
            raise _Lacking
        return result


def comes_down_to(program: Program, operators: Collection[str]) -> bool:
    """Whether the case decomposes into `operators`; True if unsure. It runs on meta tensors."""
    if all(op in operators for op in program.ops):
        return True
    try:
        function = function_of(program, "meta")
        inputs = [
            torch.empty(x.shape, dtype=torch_dtype(x.dtype), device="meta") for x in program.inputs.values()
        ]
        with _Lowering(operators):
            function(*inputs)
    except Exception as error:
        return not isinstance(error, _Lacking)
    return True
