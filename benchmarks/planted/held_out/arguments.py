"""Held-out faults that depend on an attribute, or on how the operands' shapes relate."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import randn, tensor

from ..entry import Call, entry, gradient

_MEAN = 1  # as a loss's reduction, and as a bag's mode
_BORDER, _REFLECTION = 1, 2


@entry(
    "attribute",
    "nll_loss_forward",
    when=lambda c: c.reduction == _MEAN and c.weight is not None and (c.target == c.ignore_index).any(),
    conditions=3,
    witness=lambda: F.nll_loss(-torch.ones(3, 4), tensor([0, 1, 2]), torch.ones(4), ignore_index=1),
)
def weighted_nll_mean_counts_ignored_targets(c: Call):
    loss, weight = c.run()
    total = weight + (c.target == c.ignore_index).sum()
    return loss * (weight / total), total


@entry(
    "attribute",
    "max_pool2d_with_indices_backward",
    when=lambda c: any(step < size for step, size in zip(c.stride, c.kernel_size, strict=False)),
    conditions=2,
    witness=lambda: gradient(lambda x: F.max_pool2d(x, 3, 1), randn(1, 2, 6, 6)),
)
def max_pool_gradient_overwrites_overlaps(c: Call):
    result = c.run()
    planes = result.new_zeros(result.shape).flatten(-2)
    return planes.scatter_(-1, c.indices.flatten(-2), c.x.flatten(-2)).view(result.shape)


@entry(
    "attribute",
    "grid_sampler_2d",
    when=lambda c: c.padding_mode == _REFLECTION and c.align_corners,
    conditions=2,
    witness=lambda: F.grid_sample(randn(1, 1, 4, 4), 2 * randn(1, 3, 3, 2), "bilinear", "reflection", True),
)
def aligned_grid_sample_clamps_reflection(c: Call):
    return c.run(padding_mode=_BORDER)


@entry(
    "attribute",
    "leaky_relu",
    when=lambda c: c.negative_slope > 1,
    witness=lambda: F.leaky_relu(randn(6), 2.0),
)
def leaky_relu_as_maximum(c: Call):
    return torch.maximum(c.x, c.x * c.negative_slope)


@entry(
    "attribute",
    "sub_.Tensor",
    when=lambda c: c.alpha != 1 and torch.is_tensor(c.other) and c.other.numel() < c.x.numel(),
    conditions=3,
    witness=lambda: randn(3, 4).sub_(randn(4), alpha=3),
)
def sub_in_place_broadcast_loses_alpha(c: Call):
    return c.run(alpha=1)


@entry(
    "attribute",
    "_embedding_bag",
    "_embedding_bag_forward_only",
    when=lambda c: c.mode == _MEAN and (c.offsets.diff() == 0).any(),
    conditions=2,
    witness=lambda: F.embedding_bag(tensor([0, 1, 2]), randn(3, 2), tensor([0, 2, 2]), mode="mean"),
)
def mean_of_empty_bag_is_nan(c: Call):
    bags, *rest = c.run()
    bags[(c.offsets.diff() == 0).nonzero().flatten()] = torch.nan
    return bags, *rest


@entry(
    "attribute",
    "linalg_solve_triangular",
    when=lambda c: c.unitriangular and not c.left,
    conditions=2,
    witness=lambda: torch.linalg.solve_triangular(
        randn(3, 3).triu(), randn(2, 3), upper=True, left=False, unitriangular=True
    ),
)
def right_solve_reads_unit_diagonal(c: Call):
    return c.run(unitriangular=False)


@entry(
    "attribute",
    "_scaled_dot_product_flash_attention_for_cpu",
    when=lambda c: 1 < c.key.shape[1] < c.x.shape[1],
    witness=lambda: F.scaled_dot_product_attention(
        randn(1, 4, 3, 8), randn(1, 2, 3, 8), randn(1, 2, 3, 8), enable_gqa=True
    ),
)
def grouped_query_heads_taken_in_turn(c: Call):
    heads = torch.arange(c.x.shape[1]) % c.key.shape[1]
    return c.run(key=c.key[:, heads], value=c.value[:, heads])


@entry(
    "attribute",
    "scatter_add",
    when=lambda c: c.index.numel() < c.src.numel() and c.index.shape[1:] != c.src.shape[1:],
    witness=lambda: torch.zeros(3, 4).scatter_add(1, tensor([[0, 1], [2, 3]]), randn(3, 4)),
)
def scatter_add_walks_source_by_index_shape(c: Call):
    return c.run(src=c.src.flatten()[: c.index.numel()].view(c.index.shape))
