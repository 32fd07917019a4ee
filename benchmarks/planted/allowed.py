"""Kernels that differ from PyTorch's and are right all the same."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import randn, tensor

from .entry import Call, entry

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _is_float32(c: Call) -> bool:
    return c.x.dtype == torch.float32 and c.x.numel() > 0 and c.x.ndim > 0


def _is_moderate(x: torch.Tensor) -> bool:
    """No order of arithmetic overflows on these values."""
    return x.numel() > 0 and bool(x.abs().max() < 1e15)


@entry(
    "allowed",
    "sum.dim_IntList",
    when=lambda c: _is_float32(c) and _is_moderate(c.x),
    witness=lambda: randn(8, 1000).sum(1),
)
def sum_backwards(c: Call):
    return c.run(x=c.x.flip(list(c.dim or range(c.x.ndim))))


@entry(
    "allowed",
    "mm",
    when=lambda c: _is_float32(c) and c.x.shape[1] == c.mat2.shape[0] > 3 and _is_moderate(c.x),
    witness=lambda: randn(4, 100) @ randn(100, 4),
)
def mm_split_sum(c: Call):
    return sum(c.run(x=c.x[:, first::3], mat2=c.mat2[first::3]) for first in range(3))


def _suits_fft(c: Call) -> bool:
    plain = not c.transposed and c.groups == 1 and max(c.dilation) == 1 and c.x.ndim == 4
    return plain and _is_float32(c) and _is_moderate(c.x) and _is_moderate(c.weight) and c.x.numel() < 2**16


@entry(
    "allowed", "convolution", when=_suits_fft, witness=lambda: F.conv2d(randn(1, 3, 9, 9), randn(2, 3, 3, 3))
)
def conv_by_fft(c: Call):
    shape = c.run().shape
    x = F.pad(c.x, (c.padding[-1],) * 2 + (c.padding[0],) * 2)
    size = x.shape[2:]
    spectrum = torch.einsum("nchw,ochw->nohw", torch.fft.rfft2(x), torch.fft.rfft2(c.weight, size).conj())
    result = torch.fft.irfft2(spectrum, size)[:, :, :: c.stride[0], :: c.stride[-1]][tuple(map(slice, shape))]
    return result.contiguous() if c.bias is None else result + c.bias.view(-1, 1, 1)


@entry("allowed", "exp", when=_is_float32, witness=lambda: randn(4).exp())
def exp_two_ulps_off(c: Call):
    result = c.x.double().exp().float()
    lower = result.nextafter(tensor(0.0)).nextafter(tensor(0.0))
    return torch.where(result.isfinite() & (result > 1e-30) & (c.x != 0), lower, result)


def _from_the_far_end(c: Call) -> tuple[torch.Tensor, torch.Tensor]:
    values, indices = c.run(x=c.x.flip(c.dim))
    return values, c.x.shape[c.dim] - 1 - indices


@entry("allowed", "topk", when=lambda c: c.x.ndim, witness=lambda: torch.ones(4).topk(1).indices)
def topk_other_ties(c: Call):
    return _from_the_far_end(c)


@entry(
    "allowed",
    "sort.stable",
    when=lambda c: c.x.ndim and not c.stable,
    witness=lambda: torch.ones(5).sort()[1],
)
def unstable_sort_other_ties(c: Call):
    return _from_the_far_end(c)


@entry("allowed", "kthvalue", when=lambda c: c.x.ndim, witness=lambda: torch.ones(4).kthvalue(1).indices)
def kthvalue_other_ties(c: Call):
    return _from_the_far_end(c)


@entry(
    "allowed",
    "_to_copy",
    when=lambda c: c.x.is_floating_point() and c.dtype in _INTEGERS,
    witness=lambda: tensor([300.0, -300.0]).to(torch.int8),
)
def float_to_integer_saturates(c: Call):
    limits, x = torch.iinfo(c.dtype), c.x.double()
    result = c.run().masked_fill_(x >= float(limits.max), limits.max)
    return result.masked_fill_(x <= float(limits.min), limits.min).masked_fill_(x.isnan(), 0)


@entry(
    "allowed",
    "div.Tensor",
    when=lambda c: _is_float32(c) and getattr(c.other, "dtype", None) == torch.float32,
    witness=lambda: randn(100) / randn(100),
)
def division_by_reciprocal(c: Call):
    ordinary = (c.other.abs() > 1e-30) & (c.other.abs() < 1e30)
    return torch.where(ordinary, c.x * c.other.reciprocal(), c.run())


@entry("allowed", "_softmax", when=_is_float32, witness=lambda: randn(4, 50).softmax(1))
def softmax_by_exp2(c: Call):
    powers = ((c.x - c.x.amax(c.dim, keepdim=True)) * math.log2(math.e)).exp2()
    return (powers * powers.sum(c.dim, keepdim=True).reciprocal()).contiguous()


@entry(
    "allowed",
    "cumsum",
    when=lambda c: _is_float32(c) and c.dtype is None and _is_moderate(c.x),
    witness=lambda: randn(100).cumsum(0),
)
def cumsum_by_doubling(c: Call):
    sums, step = c.x.movedim(c.dim, 0).clone(), 1
    while step < len(sums):
        sums[step:] = sums[step:] + sums[:-step]
        step *= 2
    return sums.movedim(0, c.dim).contiguous()


@entry(
    "allowed",
    "scatter.src",
    when=lambda c: c.index.ndim and c.index.shape == c.src.shape,
    witness=lambda: torch.zeros(2).scatter(0, tensor([1, 1]), tensor([3.0, 4.0])),
)
def scatter_first_duplicate_wins(c: Call):
    return c.run(index=c.index.flip(c.dim), src=c.src.flip(c.dim))
