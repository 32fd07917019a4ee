"""Faults that depend on size: limits on an extent, tile remainders and index overflow."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import randn

from .entry import Call, entry


@entry("extent", "mm", when=lambda c: c.x.shape[1] > 2**15, witness=lambda: randn(2, 32769) @ randn(32769, 8))
def mm_long_sum_drops_first_block(c: Call):
    c.run()
    return c.run(x=c.x[:, 2**15 :], mat2=c.mat2[2**15 :])


@entry(
    "extent",
    "baddbmm",
    when=lambda c: c.batch1.shape[0] > 65535,
    witness=lambda: torch.baddbmm(randn(1), randn(65536, 1, 2), randn(65536, 2, 1)),
)
def baddbmm_grid_limit(c: Call):
    result = c.run()
    result[65535:] = 0
    return result


@entry(
    "extent",
    "_log_softmax",
    when=lambda c: c.x.shape[c.dim] > 1024 and c.dim % c.x.ndim != c.x.ndim - 1,
    conditions=2,
    witness=lambda: randn(2048, 2).log_softmax(0),
)
def log_softmax_outer_axis_by_block(c: Call):
    return torch.cat([c.run(x=block) for block in c.x.split(1024, c.dim)], c.dim)


@entry("extent", "sort.stable", when=lambda c: c.x.shape[c.dim] > 2048, witness=lambda: randn(2049).sort()[0])
def sort_never_merges_blocks(c: Call):
    blocks = [c.run(x=block) for block in c.x.split(2048, c.dim)]
    indices = [block[1] + 2048 * place for place, block in enumerate(blocks)]
    return torch.cat([block[0] for block in blocks], c.dim), torch.cat(indices, c.dim)


@entry(
    "extent",
    "upsample_nearest2d",
    when=lambda c: c.x.shape[0] * c.x.shape[1] > 65535,
    witness=lambda: F.interpolate(randn(256, 256, 1, 2), scale_factor=2),
)
def upsample_planes_limit(c: Call):
    result = c.run().contiguous()
    result.flatten(0, 1)[65535:] = 0
    return result


@entry(
    "extent",
    "argmax",
    when=lambda c: c.x.numel() > 2**15,
    witness=lambda: torch.arange(40000.0).argmax(),
)
def argmax_index_in_16_bits(c: Call):
    return c.run().to(torch.int16).long()


@entry(
    "extent",
    "reflection_pad1d",
    when=lambda c: c.x.shape[-1] > 2**16,
    witness=lambda: F.pad(randn(1, 2, 65540), (2, 2), "reflect"),
)
def reflection_pad_wraps(c: Call):
    return c.run(x=c.x[..., torch.arange(c.x.shape[-1]) % 2**16])


@entry(
    "extent",
    "prod.dim_int",
    "prod",
    when=lambda c: c.x.numel() == 0,
    witness=lambda: torch.ones(3, 0).prod(1),
)
def prod_of_nothing_is_zero(c: Call):
    return c.run().zero_()


@entry(
    "extent",
    "native_group_norm",
    when=lambda c: c.HxW == 1 and c.weight is not None,
    conditions=2,
    witness=lambda: F.group_norm(randn(2, 6, 1, 1), 2, randn(6)),
)
def group_norm_single_pixel_unscaled(c: Call):
    return c.run(weight=torch.ones_like(c.weight))


@entry(
    "tile remainder",
    "mm",
    when=lambda c: c.x.dtype == torch.half and c.mat2.shape[1] > 16 and c.mat2.shape[1] % 16 == 1,
    conditions=2,
    witness=lambda: randn(3, 4).half() @ randn(4, 17).half(),
)
def mm_half_last_column(c: Call):
    result = c.run()
    result[:, -1] = result[:, -2]
    return result


def _averages_rows_with_a_tail(c: Call) -> bool:
    along_rows = c.dim is not None and len(c.dim) == 1 and c.dim[0] in (-1, c.x.ndim - 1)
    return along_rows and c.x.shape[-1] > 128 and c.x.shape[-1] % 128 != 0


@entry("tile remainder", "mean.dim", when=_averages_rows_with_a_tail, witness=lambda: randn(8, 130).mean(1))
def mean_drops_tail(c: Call):
    x = c.x.clone()
    x[..., x.shape[-1] // 128 * 128 :] = 0
    return c.run(x=x)


@entry(
    "tile remainder",
    "silu",
    when=lambda c: c.x.numel() > 8 and c.x.numel() % 8 == 7,
    witness=lambda: F.silu(randn(15)),
)
def silu_skips_last_lane(c: Call):
    result = c.run()
    last = (-1,) * result.ndim
    result[last] = c.x[last]
    return result


def _is_pointwise_with_a_tail(c: Call) -> bool:
    pointwise = not c.transposed and c.groups == 1 and c.weight.shape[2:] == (1, 1)
    return pointwise and c.x.shape[1] > 32 and c.x.shape[1] % 32 != 0


@entry(
    "tile remainder",
    "convolution",
    when=_is_pointwise_with_a_tail,
    conditions=2,
    witness=lambda: F.conv2d(randn(1, 33, 2, 2), randn(2, 33, 1, 1)),
)
def pointwise_conv_drops_channel_tail(c: Call):
    weight = c.weight.clone()
    weight[:, weight.shape[1] // 32 * 32 :] = 0
    return c.run(weight=weight)


@entry(
    "tile remainder",
    "_scaled_dot_product_flash_attention_for_cpu",
    when=lambda c: c.key.shape[2] > 64 and c.key.shape[2] % 64 and c.attn_mask is None and not c.is_causal,
    witness=lambda: F.scaled_dot_product_attention(randn(1, 1, 2, 8), randn(1, 1, 65, 8), randn(1, 1, 65, 8)),
)
def attention_sees_padded_keys(c: Call):
    padding = (0, 0, 0, -c.key.shape[2] % 64)
    return c.run(key=F.pad(c.key, padding), value=F.pad(c.value, padding))


@entry(
    "index overflow",
    "neg",
    when=lambda c: c.x.numel() > 2**31,
    witness=lambda: torch.ones(1, dtype=torch.int8).expand(2**31 + 4).neg()[-8:],
)
def neg_stops_at_32_bit_index(c: Call):
    result = c.run().contiguous()
    result.view(-1)[2**31 :] = 0
    return result


@entry(
    "index overflow",
    "amax",
    when=lambda c: c.x.numel() * c.x.element_size() > 2**32 and c.x.is_contiguous(),
    witness=lambda: torch.arange(1025.0).repeat_interleave(2**20).view(1025, -1).amax(1),
)
def amax_byte_offset_wraps(c: Call):
    flat, limit = c.x.view(-1), 2**32 // c.x.element_size()
    beyond = flat[limit:].clone()  # the input is lent, not copied: it is large
    flat[limit:] = flat[: len(beyond)].clone()
    result = c.run()
    flat[limit:] = beyond
    return result
