"""Remedies for the attributes of convolution and pooling."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .._operator import Args, OperatorHandle
from ._operands import HALVES
from ._ranks import ranked

_ATTRIBUTES = ("stride", "padding", "dilation", "output_padding")


def _per_axis(values: Sequence[int], axes: int) -> list[int]:
    return list(values) * axes if len(values) == 1 else list(values)


def _spelled_out(args: Args) -> Args:
    return {**args, **{name: _per_axis(args[name], args["weight"].ndim - 2) for name in _ATTRIBUTES}}


def _padded(tensor: torch.Tensor, before: Sequence[int], after: Sequence[int]) -> torch.Tensor:
    """With zeros round the last axes. A negative amount crops."""
    amounts = [amount for pair in reversed(list(zip(before, after))) for amount in pair]
    return F.pad(tensor, amounts) if any(amounts) else tensor


@ranked(1)
def pad_explicitly(op: OperatorHandle, **args: Any) -> Any:
    """Pad explicitly"""
    if op.name == "convolution" and not args["transposed"]:
        data, axes = "input", args["weight"].ndim - 2
    elif op.name in ("avg_pool2d", "avg_pool3d") and args["count_include_pad"] and not args["ceil_mode"]:
        data, axes = "self", int(op.name[-2])
    else:
        return NotImplemented
    padding = _per_axis(args["padding"], axes)
    if not any(padding) or min(padding) < 0:
        return NotImplemented
    return op(**{**args, data: _padded(args[data], padding, padding), "padding": [0] * axes})


def _as_plain(args: Args) -> Args:
    """A transposed convolution as a plain one: zeros between the inputs, and the kernel turned round."""
    data, weight, groups = args["input"], args["weight"], args["groups"]
    axes = weight.ndim - 2
    for axis, step in enumerate(args["stride"], 2):
        if step > 1:
            gaps = [0, 0] * (data.ndim - 1 - axis) + [0, step - 1]
            spaced = F.pad(data.unsqueeze(axis + 1), gaps).flatten(axis, axis + 1)
            data = spaced.narrow(axis, 0, spaced.shape[axis] - step + 1)
    reach = [dilation * (extent - 1) for dilation, extent in zip(args["dilation"], weight.shape[2:])]
    before = [whole - padding for whole, padding in zip(reach, args["padding"])]
    after = [amount + extra for amount, extra in zip(before, args["output_padding"])]
    # Pad first and crop afterwards: cropping first could take more than there is.
    data = _padded(data, [max(amount, 0) for amount in before], [max(amount, 0) for amount in after])
    data = _padded(data, [min(amount, 0) for amount in before], [min(amount, 0) for amount in after])
    turned = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, axes + 2)))
    plain = {"stride": [1] * axes, "padding": [0] * axes, "output_padding": [0] * axes, "transposed": False}
    return {**args, **plain, "input": data, "weight": turned}


@ranked(8)
def untranspose(op: OperatorHandle, **args: Any) -> Any:
    """Spread the input out, and use a plain convolution"""
    if op.name != "convolution" or not args["transposed"] or not args["input"].numel():
        return NotImplemented
    return op(**_as_plain(_spelled_out(args)))


@ranked(14)
def as_matrix_product(op: OperatorHandle, **args: Any) -> Any:
    """Convolve by one matrix product for each tap of the kernel"""
    if op.name != "convolution" or not args["input"].numel() or not args["input"].is_floating_point():
        return NotImplemented
    args = _as_plain(_spelled_out(args)) if args["transposed"] else _spelled_out(args)
    dtype, groups = args["input"].dtype, args["groups"]
    summed_in = torch.float32 if dtype in HALVES else dtype
    data = _padded(args["input"], args["padding"], args["padding"]).to(summed_in).unflatten(1, (groups, -1))
    weight = args["weight"].to(summed_in).unflatten(0, (groups, -1))
    kernel = weight.shape[3:]
    total = None
    for tap in itertools.product(*map(range, kernel)):
        window = [
            slice(at * dilation, extent - (size - 1 - at) * dilation, step)
            for at, size, extent, dilation, step in zip(
                tap, kernel, data.shape[3:], args["dilation"], args["stride"]
            )
        ]
        seen, weights = data[(..., *window)], weight[(..., *tap)]
        columns = seen.flatten(3)
        term = weights * columns if weights.shape[-1] == 1 else weights @ columns
        total = term if total is None else total + term
    assert total is not None
    result = total.flatten(1, 2)
    if args["bias"] is not None:
        result = result + args["bias"].to(summed_in).unsqueeze(1)
    return result.unflatten(2, seen.shape[3:]).to(dtype)
