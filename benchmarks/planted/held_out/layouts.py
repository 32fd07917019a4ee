"""Held-out faults that depend on how an operand lies in memory."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import randn

from ..entry import Call, channels_last, entry, gradient, is_channels_last, is_transposed


def _in_memory_order(x: torch.Tensor) -> torch.Tensor:
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).reshape(x.shape)


@entry(
    "layout",
    "native_batch_norm_backward",
    when=lambda c: c.output_mask[1] and is_channels_last(c.input),
    conditions=2,
    witness=lambda: gradient(
        lambda weight: F.batch_norm(channels_last(2, 3, 4, 4), None, None, weight, training=True), randn(3)
    ),
)
def batch_norm_weight_gradient_channels_last(c: Call):
    grad_input, _, grad_bias = c.run()
    return grad_input, c.run(input=_in_memory_order(c.input))[1], grad_bias


@entry(
    "layout",
    "sigmoid_backward",
    when=lambda c: not c.output.is_contiguous() and c.x.stride() != c.output.stride(),
    conditions=2,
    witness=lambda: gradient(torch.sigmoid, randn(3, 4, 5).permute(2, 0, 1)),
)
def sigmoid_gradient_pairs_by_address(c: Call):
    return c.run(output=_in_memory_order(c.output))


@entry(
    "layout",
    "convolution",
    when=lambda c: c.weight.shape[-1] > 1 and c.weight.stride(-1) > 1 and not is_channels_last(c.weight),
    witness=lambda: F.conv2d(randn(1, 2, 5, 5), randn(3, 2, 3, 6)[..., ::2]),
)
def conv_ignores_step_of_weight(c: Call):
    return c.run(weight=c.weight.as_strided(c.weight.shape, (*c.weight.stride()[:-1], 1)))


@entry(
    "layout",
    "masked_fill_.Scalar",
    when=lambda c: is_transposed(c.mask),
    witness=lambda: randn(4, 5).masked_fill((randn(5, 4) > 0).T, 9),
)
def masked_fill_reads_mask_row_major(c: Call):
    return c.run(mask=_in_memory_order(c.mask))


@entry(
    "layout",
    "lerp_.Scalar",
    "lerp_.Tensor",
    when=lambda c: c.x.storage_offset() > 0,
    conditions=2,
    witness=lambda: randn(3, 4)[1:].lerp_(randn(2, 4), 0.5),
)
def lerp_in_place_reads_from_start_of_storage(c: Call):
    return c.x.copy_(c.run(x=c.x.as_strided(c.x.shape, c.x.stride(), 0).clone()))


@entry(
    "layout",
    "mm.out",
    when=lambda c: not c.out.is_contiguous() and not is_transposed(c.out),
    conditions=2,
    witness=lambda: torch.mm(randn(3, 4), randn(4, 2), out=torch.zeros(3, 5)[:, :2]),
)
def mm_out_with_gaps_never_written(c: Call):
    c.run(out=c.out.contiguous())
    return c.out


def _broadcast_axes(c: Call) -> list[int]:
    return [dim for dim in c.dim or () if c.x.shape[dim] > 1 and c.x.stride(dim) == 0]


@entry("layout", "sum.dim_IntList", when=_broadcast_axes, witness=lambda: randn(4).expand(3, 4).sum(0))
def sum_counts_broadcast_axis_once(c: Call):
    return c.run(x=c.x.narrow(_broadcast_axes(c)[0], 0, 1))
