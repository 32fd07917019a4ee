"""Held-out faults that depend on size: limits on an extent, and tile remainders."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import randn

from ..entry import Call, entry, gradient


@entry("extent", "topk", when=lambda c: c.k > 256, witness=lambda: randn(400).topk(300).values)
def topk_queue_holds_256(c: Call):
    kept = torch.arange(c.k).clamp(max=255)
    return tuple(result.index_select(c.dim, kept) for result in c.run())


@entry(
    "extent",
    "index_select",
    when=lambda c: c.index.numel() > 65535,
    witness=lambda: randn(5, 2).index_select(0, torch.arange(65536) % 5),
)
def index_select_grid_limit(c: Call):
    result = c.run()
    result.movedim(c.dim, 0)[65535:] = 0
    return result


@entry(
    "extent",
    "native_layer_norm",
    when=lambda c: c.weight is not None and c.weight.numel() > 4096,
    conditions=2,
    witness=lambda: F.layer_norm(randn(2, 4100), (4100,), randn(4100)),
)
def layer_norm_caches_4096_weights(c: Call):
    return c.run(weight=c.weight.flatten()[torch.arange(c.weight.numel()) % 4096].view(c.weight.shape))


@entry(
    "extent",
    "convolution_backward",
    when=lambda c: c.output_mask[1] and c.x.shape[0] > 64,
    conditions=2,
    witness=lambda: gradient(lambda weight: F.conv1d(randn(65, 2, 5), weight), randn(3, 2, 3)),
)
def conv_weight_gradient_from_64_samples(c: Call):
    grad_input, _, grad_bias = c.run()
    return grad_input, c.run(x=c.x[:64], input=c.input[:64])[1], grad_bias


@entry(
    "extent",
    "cummax",
    when=lambda c: c.x.shape[c.dim] > 1024,
    witness=lambda: randn(2, 1030).cummax(1).values,
)
def cummax_carries_nothing_between_blocks(c: Call):
    blocks = [c.run(x=block) for block in c.x.split(1024, c.dim)]
    indices = [block[1] + 1024 * place for place, block in enumerate(blocks)]
    return torch.cat([block[0] for block in blocks], c.dim), torch.cat(indices, c.dim)


@entry(
    "extent",
    "cat",
    when=lambda c: c.dim != 0 and any(piece.ndim > 1 and piece.shape[c.dim] == 0 for piece in c.x[:-1]),
    conditions=2,
    witness=lambda: torch.cat([randn(2, 3), randn(2, 0), randn(2, 2)], 1),
)
def cat_stops_at_empty_piece(c: Call):
    stop = next(place for place, piece in enumerate(c.x) if piece.numel() == 0)
    return c.run(x=[*c.x[:stop], *map(torch.zeros_like, c.x[stop:])])


@entry(
    "tile remainder",
    "bmm",
    when=lambda c: c.x.dtype == torch.bfloat16 and c.x.shape[2] > 32 and c.x.shape[2] % 8,
    conditions=2,
    witness=lambda: torch.bmm(randn(2, 3, 35).bfloat16(), randn(2, 35, 4).bfloat16()),
)
def bmm_bfloat16_drops_inner_tail(c: Call):
    x = c.x.clone()
    x[..., x.shape[2] // 8 * 8 :] = 0
    return c.run(x=x)


def _reduces_columns_with_a_tail(c: Call) -> bool:
    columns = c.x.ndim > 1 and c.dim and all(dim % c.x.ndim != c.x.ndim - 1 for dim in c.dim)
    return bool(columns) and c.x.shape[-1] > 32 and c.x.shape[-1] % 32 != 0


@entry(
    "tile remainder",
    "amin",
    when=_reduces_columns_with_a_tail,
    conditions=2,
    witness=lambda: randn(5, 35).amin(0),
)
def amin_skips_last_columns(c: Call):
    result = c.run()
    result[..., c.x.shape[-1] // 32 * 32 :] = 0
    return result


@entry(
    "tile remainder",
    "gelu",
    when=lambda c: (
        c.approximate == "tanh" and c.x.dtype == torch.half and c.x.numel() > 4 and c.x.numel() % 4
    ),
    conditions=3,
    witness=lambda: F.gelu(torch.ones(7).half(), approximate="tanh"),
)
def gelu_tanh_half_skips_last_vector(c: Call):
    result = c.run().contiguous()
    result.view(-1)[result.numel() // 4 * 4 :] = 0
    return result


@entry(
    "tile remainder",
    "upsample_bilinear2d",
    when=lambda c: c.output_size[1] > 64 and c.output_size[1] % 16 == 15,
    witness=lambda: F.interpolate(randn(1, 2, 3, 9), (4, 79), mode="bilinear"),
)
def bilinear_last_column_repeats_first(c: Call):
    result = c.run()
    result[..., -1] = result[..., 0]
    return result
