"""The calls that a Program's nodes turn into: the kernels that the CPU picks, and the calls inside those."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from ..._errors import NoReference
from ..._program import Program, edits
from .arrays import lay_out
from .interpreter import differentiated
from .mode import Mode
from .operators.convolution import endangers_onednn
from .record import record
from .source import function_of

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_MOST_CALLS = 64
_MOST_ELEMENTS = 1 << 24  # of all the recorded calls together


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
    return _recorded(program, _Inside(on_host, lambda op, depth: depth > 0 and op in ops))


def kernel_calls(program: Program, on_host: bool) -> list[Program]:
    """See `Dialect.kernel_calls`."""
    program = replace(program, earlier=())
    outer = _recorded(program, _Inside(on_host, lambda op, depth: depth == 0, deepest=0))
    forms = [[(node.op, node.variant) for node in each.nodes] for each in (program, *outer)]
    if forms[1:] != forms[:1]:
        return outer
    return _recorded(program, _Inside(on_host, lambda op, depth: depth == 1, deepest=1))


def _recorded(program: Program, mode: _Inside) -> list[Program]:
    try:
        function = function_of(program)
        gradients = differentiated(program)
        inputs = [
            (lay_out(each).clone() if each.layout.plain else lay_out(each)).requires_grad_(name in gradients)
            for name, each in program.inputs.items()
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
    """Records the calls that are `wanted`, by their operator and by how many kernels lie round them."""

    def __init__(self, on_host: bool, wanted: Callable[[str, int], bool], deepest: float = math.inf) -> None:
        super().__init__()
        self.calls: list[Program] = []
        self._on_host, self._wanted, self._deepest = on_host, wanted, deepest
        self._depth = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        names = (declared.name for declared in func._schema.arguments)
        if endangers_onednn(func._opname, dict(zip(names, args, strict=False))):
            raise NoReference("it is not safe to run here")
        if func.is_view and self._depth and func.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:  # `to` and `contiguous` count as views, but may copy
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if self._wanted(f"{func.namespace}.{func._opname}", self._depth) and not is_view:
            self._record(func, args, kwargs)
        key = _kernel_to_open(func.name(), self._on_host) if self._depth < self._deepest else None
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

    def _record(self, func: Any, args: Any, kwargs: Any) -> None:
        if len(self.calls) < _MOST_CALLS and sum(call.elements for call in self.calls) < _MOST_ELEMENTS:
            call = record(func, args, kwargs, leaves=True).program
            # A later call may write to these operands.
            kept = {name: replace(each, data=np.array(each.values)) for name, each in call.inputs.items()}
            if len(call.nodes) == 1:
                self.calls.append(edits.with_inputs(call, kept))
