"""Faults that depend on how an operand lies in memory."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import randn

from .entry import Call, channels_last, entry, gradient, is_channels_last, is_transposed


def _as_if_contiguous(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided(x.shape, torch.empty(x.shape, device="meta").stride())


def _has_gaps(x: torch.Tensor) -> bool:
    return x.numel() > 1 and x.shape[-1] > 1 and min(x.stride()) > 1


@entry(
    "layout",
    "addmm",
    when=lambda c: c.beta not in (0, 1) and is_transposed(c.mat1),
    conditions=2,
    witness=lambda: torch.addmm(randn(3, 2), randn(4, 3).T, randn(4, 2), beta=3),
)
def addmm_transposed_loses_beta(c: Call):
    return c.run(beta=1)


@entry(
    "layout",
    "addcmul_",
    "addcdiv_",
    when=lambda c: not c.x.is_contiguous(),
    conditions=2,
    witness=lambda: randn(3, 4).T.addcmul_(randn(4, 3), randn(4, 3)),
)
def addcmul_in_place_updates_a_copy(c: Call):
    c.run(x=c.x.contiguous())
    return c.x


@entry(
    "layout",
    "clamp.out",
    when=lambda c: is_transposed(c.out) and c.out.shape == c.x.shape,
    conditions=2,
    witness=lambda: torch.clamp(randn(4, 3), -1, 1, out=torch.zeros(3, 4).T),
)
def clamp_out_written_row_major(c: Call):
    c.run(out=_as_if_contiguous(c.out))
    return c.out


@entry(
    "layout",
    "avg_pool2d",
    when=lambda c: not c.count_include_pad and is_channels_last(c.x),
    conditions=2,
    witness=lambda: F.avg_pool2d(channels_last(1, 3, 4, 4), 3, 1, 1, count_include_pad=False),
)
def avg_pool_channels_last_counts_padding(c: Call):
    return c.run(count_include_pad=True)


@entry(
    "layout",
    "gather",
    when=lambda c: c.x.storage_offset() * c.x.element_size() % 16,
    witness=lambda: randn(9)[1:].gather(0, torch.tensor([0, 3])),
)
def gather_rounds_offset_down(c: Call):
    aligned = c.x.storage_offset() - c.x.storage_offset() % (16 // c.x.element_size())
    return c.run(x=c.x.as_strided(c.x.shape, c.x.stride(), aligned))


@entry(
    "layout",
    "bmm",
    when=lambda c: c.mat2.shape[0] > 1 and c.mat2.stride(0) == 0,
    witness=lambda: torch.bmm(randn(2, 3, 4), randn(4, 5).expand(2, 4, 5)),
)
def bmm_broadcast_first_batch_only(c: Call):
    result = c.run()
    result[1:] = 0
    return result


@entry("layout", "cumsum", when=lambda c: _has_gaps(c.x), witness=lambda: randn(3, 8)[:, ::2].cumsum(1))
def cumsum_ignores_step(c: Call):
    return c.run(x=_as_if_contiguous(c.x))


@entry("layout", "tril", when=lambda c: is_transposed(c.x), witness=lambda: randn(3, 4).T.tril())
def tril_transposed(c: Call):
    return c.x.triu(-c.diagonal)


@entry(
    "layout",
    "_adaptive_avg_pool2d_backward",
    when=lambda c: is_channels_last(c.self),
    conditions=2,
    witness=lambda: gradient(lambda x: F.adaptive_avg_pool2d(x, 2), channels_last(1, 3, 4, 4)),
)
def adaptive_pool_gradient_channels_last(c: Call):
    return c.run().contiguous().as_strided(c.self.shape, c.self.stride())
