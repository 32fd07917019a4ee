"""Remedies that reach the same result through other kernels."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from .._operator import Args, OperatorHandle, call_with, siblings, tensors_in
from ._operands import HALVES
from ._ranks import ranked


@ranked(2)
def out_of_place(op: OperatorHandle, **args: Any) -> Any:
    """Compute it out of place, and copy the result"""
    return op(**args) if op.stands_in else NotImplemented


@ranked(18)
def through_out(op: OperatorHandle, **args: Any) -> Any:
    """Call the form that takes out="""
    other = next((other for other in siblings(op, op.name) if other.targets), None)
    tensors = tensors_in(args)
    # A generated form only calls the functional one again.
    if other is None or op.targets or not tensors or "generated" in other.tags:
        return NotImplemented
    placed = next((item for item in tensors if item.device.type != "cpu"), tensors[0])
    try:
        described = tensors_in(op.on_meta(args))
    except NotImplementedError:
        return NotImplemented
    outs = [placed.new_empty(item.shape, dtype=item.dtype) for item in described]
    return (
        other(**args, **dict(zip(other.targets, outs))) if len(outs) == len(other.targets) else NotImplemented
    )


@ranked(2)
def subtract_maximum(op: OperatorHandle, **args: Any) -> Any:
    """Subtract each row's maximum first"""
    if op.name not in ("_softmax", "_log_softmax") or not args["self"].numel():
        return NotImplemented
    scores = args["self"]
    dtype = torch.float32 if args["half_to_float"] else scores.dtype
    if scores.dtype in HALVES:  # the difference would be rounded
        scores = scores.float()
    shifted = scores - scores.amax(args["dim"], keepdim=True)
    return op(self=shifted, dim=args["dim"], half_to_float=False).to(dtype)


@ranked(12)
def decompose(op: OperatorHandle, **args: Any) -> Any:
    """Use PyTorch's decomposition"""
    from torch._decomp import decomposition_table

    if op.overload.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        positional, keywords = op.spread(args)
        return op.overload.decompose(*positional, **keywords)
    parts = decomposition_table.get(op.overload)
    # That of attention serves export only, and returns other things than the kernel does.
    if parts is None or op.random or "attention" in op.name:
        return NotImplemented
    positional, keywords = op.spread(args)
    keywords = {name: value for name, value in keywords.items() if value is not None}
    try:
        inspect.signature(parts).bind(*positional, **keywords)
    except TypeError:
        return NotImplemented
    return parts(*positional, **keywords)


def combine(first: Callable[..., Any], second: Callable[..., Any]) -> Callable[..., Any]:
    """`first`, with `second` applied to the calls of the operator that it makes. Either may decline."""

    def both(op: OperatorHandle, **args: Any) -> Any:
        def inner(args: Args) -> Any:
            result = call_with(second, op, args)
            return op(**args) if result is NotImplemented else result

        result = call_with(first, op.answered_by(inner), args)
        return call_with(second, op, args) if result is NotImplemented else result

    return both
