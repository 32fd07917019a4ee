"""Faults that depend on an attribute, or on which gradients are wanted."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import randn, tensor

from .entry import Call, entry, gradient


@entry(
    "attribute",
    "convolution",
    when=lambda c: c.groups > 1 and max(c.dilation) > 1 and not c.transposed,
    conditions=2,
    witness=lambda: F.conv1d(randn(1, 4, 8), randn(4, 2, 3), dilation=2, groups=2),
)
def grouped_conv_ignores_dilation(c: Call):
    return c.run(dilation=[1] * len(c.dilation))[tuple(map(slice, c.run().shape))].contiguous()


@entry(
    "attribute",
    "upsample_bicubic2d",
    when=lambda c: c.align_corners,
    witness=lambda: F.interpolate(randn(1, 1, 3, 3), size=5, mode="bicubic", align_corners=True),
)
def bicubic_ignores_align_corners(c: Call):
    return c.run(align_corners=False)


@entry(
    "attribute",
    "_scaled_dot_product_flash_attention_for_cpu",
    when=lambda c: c.is_causal and c.x.shape[2] < c.key.shape[2] and c.attn_mask is None,
    conditions=2,
    witness=lambda: F.scaled_dot_product_attention(
        randn(1, 1, 2, 8), randn(1, 1, 5, 8), randn(1, 1, 5, 8), is_causal=True
    ),
)
def causal_mask_aligned_to_last_key(c: Call):
    queries, keys = c.x.shape[2], c.key.shape[2]
    mask = torch.full((queries, keys), -torch.inf, dtype=c.x.dtype).triu(keys - queries + 1)
    return c.run(is_causal=False, attn_mask=mask)


@entry(
    "attribute",
    "native_batch_norm",
    when=lambda c: c.eps != 1e-5,
    witness=lambda: F.batch_norm(randn(2, 3, 4), torch.zeros(3), torch.ones(3), eps=0.5),
)
def batch_norm_ignores_eps(c: Call):
    return c.run(eps=1e-5)


@entry(
    "attribute",
    "scatter_reduce.two",
    when=lambda c: not c.include_self and c.reduce in ("amax", "amin"),
    conditions=2,
    witness=lambda: tensor([9.0]).scatter_reduce(0, tensor([0]), tensor([1.0]), "amax", include_self=False),
)
def scatter_extremum_includes_self(c: Call):
    return c.run(include_self=True)


@entry(
    "attribute",
    "replication_pad2d",
    when=lambda c: c.padding[2] != c.padding[3],
    witness=lambda: F.pad(randn(1, 1, 3, 3), (1, 1, 0, 2), "replicate"),
)
def replication_pad_swaps_top_and_bottom(c: Call):
    left, right, top, bottom = c.padding
    return c.run(padding=[left, right, bottom, top])


@entry(
    "attribute",
    "div.Tensor_mode",
    when=lambda c: c.rounding_mode == "floor" and not c.x.is_floating_point(),
    conditions=2,
    witness=lambda: torch.div(tensor([-7]), tensor([2]), rounding_mode="floor"),
)
def integer_floor_division_truncates(c: Call):
    return c.run(rounding_mode="trunc")


@entry(
    "attribute",
    "elu_backward",
    when=lambda c: c.alpha != 1 and c.scale == 1,
    conditions=2,
    witness=lambda: gradient(lambda x: F.elu(x, 3.0), -torch.rand(5)),
)
def elu_gradient_ignores_alpha(c: Call):
    return c.run(alpha=1)


@entry(
    "attribute",
    "native_layer_norm_backward",
    when=lambda c: c.output_mask[2] and not c.output_mask[1],
    witness=lambda: gradient(lambda bias: F.layer_norm(randn(3, 4), (4,), randn(4), bias), randn(4)),
)
def layer_norm_bias_gradient_needs_weight(c: Call):
    grad_input, grad_weight, grad_bias = c.run()
    return grad_input, grad_weight, grad_bias.zero_()


@entry(
    "attribute",
    "embedding_dense_backward",
    when=lambda c: c.padding_idx >= 0,
    witness=lambda: gradient(lambda table: F.embedding(tensor([0, 1]), table, padding_idx=1), randn(3, 2)),
)
def embedding_gradient_reaches_padding_row(c: Call):
    return c.run(padding_idx=-1)
