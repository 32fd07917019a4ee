"""The calls that a Program's nodes turn into: the kernels that the CPU picks, and the calls inside those."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from ..._errors import NoReference
from ..._program import Program
from .arrays import lay_out
from .interpreter import differentiated
from .mode import Mode
from .operators.convolution import endangers_onednn
from .record import record
from .source import function_of

_MOST_CALLS = 64


def leaves(program: Program) -> Program | None:
    """The Program in the operators that have kernels, as the CPU would pick them. None if it cannot run."""
    try:
        function = function_of(program)
        gradients = differentiated(program)
        inputs = {
            name: lay_out(tensor).requires_grad_(name in gradients) for name, tensor in program.inputs.items()
        }
        found = record(function, list(inputs.values()), names=list(inputs.items()), leaves=True).program
    except Exception:
        return None
    kept = {
        name: replace(program.inputs[name], requires_grad=False) if name in program.inputs else tensor
        for name, tensor in found.inputs.items()
    }
    return replace(found, inputs=kept, earlier=program.earlier) if found.nodes else None


def inner_calls(program: Program, ops: Collection[str], on_host: bool) -> list[Program]:
    """Each call of these operators that `leaves` does not show, such as the `eq` in a check of errors.

    Unless `on_host`, only the kernels that all devices share are looked into.
    """
    mode = _Inside(ops, on_host)
    try:
        function = function_of(program)
        gradients = differentiated(program)
        inputs = [
            lay_out(each).clone().requires_grad_(name in gradients) for name, each in program.inputs.items()
        ]
        with mode:
            function(*inputs)
    except Exception:
        return []
    return mode.calls


@cache
def _kernel_to_open(name: str, on_host: bool) -> Any:
    has, keys = torch._C._dispatch_has_kernel_for_dispatch_key, torch._C.DispatchKey
    if has(name, "CPU"):
        return keys.CPU if on_host else None
    shared = (keys.CompositeExplicitAutograd, keys.CompositeImplicitAutograd)
    return next((key for key in shared if has(name, key.name)), None)


class _Inside(Mode):
    def __init__(self, ops: Collection[str], on_host: bool) -> None:
        super().__init__()
        self.calls: list[Program] = []
        self._ops, self._on_host = ops, on_host
        self._depth = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        names = (declared.name for declared in func._schema.arguments)
        if endangers_onednn(func._opname, dict(zip(names, args, strict=False))):
            raise NoReference("it is not safe to run here")
        if self._depth and f"{func.namespace}.{func._opname}" in self._ops and len(self.calls) < _MOST_CALLS:
            self.calls.append(record(func, args, kwargs, leaves=True).program)
        key = _kernel_to_open(func.name(), self._on_host)
        # A Python number reaches a kernel as a tensor only by way of the dispatcher.
        numbers = any(
            str(declared.type) == "Tensor" and not isinstance(arg, torch.Tensor)
            for declared, arg in zip(func._schema.arguments, args, strict=False)
        )
        if key is None or func.is_view or numbers:
            return func(*args, **kwargs)
        self._depth += 1
        try:
            with self:
                return func._op_dk(key, *args, **kwargs)
        finally:
            self._depth -= 1
