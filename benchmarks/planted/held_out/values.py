"""Held-out faults that depend on the values or their dtype."""

from __future__ import annotations

import torch
from torch import randn, tensor

from ..entry import Call, entry


@entry(
    "values", "log1p", when=lambda c: c.x.dtype == torch.float32, witness=lambda: tensor([1e-9]).log1p() * 1e9
)
def log1p_of_tiny_is_zero(c: Call):
    return c.run().masked_fill_(c.x.abs() < 2**-25, 0)  # 1 + x is 1


@entry(
    "values",
    "eq.Tensor",
    when=lambda c: c.x.dtype == getattr(c.other, "dtype", None) == torch.int32,
    conditions=2,
    witness=lambda: tensor([2**24 + 1]).int() == tensor([2**24]).int(),
)
def eq_int32_through_float(c: Call):
    return c.run(x=c.x.float(), other=c.other.float())


@entry(
    "values",
    "sort.stable",
    when=lambda c: c.descending and c.x.ndim and c.x.isnan().any(),
    conditions=2,
    witness=lambda: tensor([1.0, torch.nan, 2.0]).sort(descending=True).indices,
)
def descending_sort_puts_nan_last(c: Call):
    indices = c.run(x=-c.x, descending=False)[1]
    return c.x.gather(c.dim, indices), indices


@entry(
    "values",
    "pow.Tensor_Tensor",
    when=lambda c: c.x.is_floating_point(),
    witness=lambda: tensor([-2.0]).pow(tensor([3.0])),
)
def pow_of_negative_base_loses_sign(c: Call):
    result = c.run()
    return torch.where(c.x < 0, result.abs().to(result.dtype), result)


@entry("values", "cos", when=lambda c: c.x.is_floating_point(), witness=lambda: tensor([3e6]).cos())
def cos_gives_up_on_large_angles(c: Call):
    return c.run().masked_fill_(c.x.isfinite() & (c.x.abs().double() > 2**17), 0)


@entry(
    "values",
    "logsumexp",
    when=lambda c: c.x.is_floating_point(),
    witness=lambda: (randn(2, 5) - 200).logsumexp(1),
)
def logsumexp_shift_is_never_negative(c: Call):
    result = c.run()
    return result.masked_fill_(result < -104, -torch.inf)  # every exponential is 0 in float32


def _integer_indices(c: Call) -> list[torch.Tensor]:
    return [index for index in c.indices if index is not None and index.dtype in (torch.int32, torch.int64)]


@entry(
    "values",
    "index.Tensor",
    when=lambda c: any((index < 0).any() for index in _integer_indices(c)[1:]),
    conditions=2,
    witness=lambda: randn(3, 4)[tensor([0, 1]), tensor([-1, 2])],
)
def only_first_index_may_be_negative(c: Call):
    later = set(map(id, _integer_indices(c)[1:]))
    return c.run(indices=[index.clamp(min=0) if id(index) in later else index for index in c.indices])


@entry(
    "dtype",
    "mean.dim",
    when=lambda c: c.x.dtype == torch.half and c.dtype is None and c.x.numel(),
    conditions=2,
    witness=lambda: torch.full((2, 1000), 100.0).half().mean(1),
)
def mean_half_sum_overflows(c: Call):
    result, total = c.run(), c.x.float().sum(c.dim, c.keepdim).half()
    return torch.where(total.isinf(), total, result)


@entry(
    "dtype",
    "_to_copy",
    when=lambda c: (c.x.dtype, c.dtype) == (torch.int64, torch.bfloat16),
    conditions=2,
    witness=lambda: tensor([2**32 + 5]).bfloat16(),
)
def cast_int64_to_bfloat16_reads_low_word(c: Call):
    return c.run(x=c.x.int())


def _scales_half_by_what_half_cannot_hold(c: Call) -> bool:
    scalar = isinstance(c.other, (int, float)) and torch.is_tensor(c.x)
    return scalar and c.x.dtype == torch.half and (abs(c.other) > 65520 or 0 < abs(c.other) < 2**-25)


@entry(
    "dtype",
    "mul.Tensor",
    when=_scales_half_by_what_half_cannot_hold,
    conditions=2,
    witness=lambda: tensor([0.01]).half() * 1e5,
)
def mul_half_rounds_scalar_first(c: Call):
    return c.run(other=tensor(float(c.other)).half())


@entry(
    "dtype",
    "bitwise_left_shift.Tensor",
    when=lambda c: c.x.dtype == torch.int64,
    conditions=2,
    witness=lambda: torch.bitwise_left_shift(tensor([1]), tensor([40])),
)
def left_shift_int64_count_in_five_bits(c: Call):
    count = torch.as_tensor(c.other)
    return c.run(other=torch.where((count >= 32) & (count < 64), count - 32, count))
