"""Remedies only for exported graphs: forms of a call that a compiler or delegate gives to another kernel."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch

from ...guard._operator import OperatorHandle, map_tensors, tensors_in
from ...guard.remedies._operands import COMPARISONS
from ...guard.remedies._ranks import ranked

_PAST_TEXTURES = 5  # axes; a GPU's textures hold four


@ranked(4)
def opaque_operands(op: OperatorHandle, **args: Any) -> Any:
    """Read the operands through a copy that no compiler fuses"""

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.masked_scatter(tensor.new_zeros((), dtype=torch.bool), tensor.new_zeros(1))

    written = op.written(args)
    read = {name: map_tensors(copied, value) for name, value in args.items() if name not in written}
    return op(**{**args, **read})


@ranked(3)
def compare_difference(op: OperatorHandle, **args: Any) -> Any:
    """Compare the difference with zero"""
    if op.name not in COMPARISONS or op.written(args) or len(operands := tensors_in(args)) != 2:
        return NotImplemented
    left, right = operands
    if left.dtype != right.dtype or not left.is_floating_point():  # the difference of integers wraps round
        return NotImplemented
    result = getattr(operator, op.name)(left - right, 0)
    if op.name in ("lt", "gt"):
        return result
    # The difference of equal infinities is NaN.
    alike = ((left == math.inf) & (right == math.inf)) | ((left == -math.inf) & (right == -math.inf))
    return result & ~alike if op.name == "ne" else result | alike


@ranked(9)
def in_five_axes(op: OperatorHandle, **args: Any) -> Any:
    """Give the operands five axes"""
    rank = max((tensor.ndim for tensor in tensors_in(args)), default=0)
    if not op.pointwise or op.written(args) or not 0 < rank < _PAST_TEXTURES:
        return NotImplemented

    def lifted(tensor: torch.Tensor) -> torch.Tensor:
        """A scalar stays one, because with axes it would take part in type promotion."""
        return tensor.reshape(*[1] * (_PAST_TEXTURES - tensor.ndim), *tensor.shape) if tensor.ndim else tensor

    return map_tensors(lambda result: result.reshape(result.shape[-rank:]), op(**map_tensors(lifted, args)))
