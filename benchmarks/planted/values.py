"""Faults that depend on the values or their dtype."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import randn, tensor

from .entry import Call, entry


def _is_float(c: Call) -> bool:
    return c.x.is_floating_point()


@entry("values", "tanh", when=_is_float, witness=lambda: tensor([50.0]).tanh())
def tanh_overflows(c: Call):
    return c.run().masked_fill_(c.x > 44.4, torch.nan)  # (e^2x - 1) / (e^2x + 1) in float32


@entry(
    "values",
    "var.correction",
    when=lambda c: c.x.dtype == torch.float32 and c.x.numel() > 1 and c.x.mean().abs() > 100 * c.x.std(),
    witness=lambda: (randn(4, 16) + 1e4).var(1),
)
def var_from_raw_moments(c: Call):
    right = c.run()
    count = c.x.numel() // right.numel()
    moments = c.x.square().mean(c.dim, c.keepdim) - c.x.mean(c.dim, c.keepdim).square()
    return moments * count / (count - (1 if c.correction is None else c.correction))


@entry("values", "round", when=_is_float, witness=lambda: tensor([0.5, 2.5]).round())
def round_halves_away(c: Call):
    return torch.where(c.x.frac().abs() == 0.5, c.x.trunc() + c.x.sign(), c.run())


@entry(
    "values",
    "maximum",
    when=_is_float,
    witness=lambda: torch.maximum(tensor([1.0]), tensor([torch.nan])),
)
def maximum_drops_nan(c: Call):
    return torch.fmax(c.x, c.other)


@entry(
    "values",
    "remainder.Tensor",
    when=lambda c: c.x.dtype == torch.int64 and torch.is_tensor(c.other) and c.other.dtype == torch.int64,
    conditions=2,
    witness=lambda: tensor([2**53 + 1]) % tensor([10]),
)
def remainder_int64_through_double(c: Call):
    return c.run(x=c.x.double().long())


@entry("values", "adaptive_max_pool2d", witness=lambda: F.adaptive_max_pool2d(-torch.ones(1, 2, 4, 4), 2))
def adaptive_max_pool_starts_at_zero(c: Call):
    values, indices = c.run()
    return values.clamp(min=0), indices


@entry("values", "atan2", when=_is_float, witness=lambda: torch.atan2(tensor([-0.0]), tensor([-1.0])))
def atan2_loses_sign_of_zero(c: Call):
    return c.run(x=c.x + 0.0)


@entry(
    "values",
    "logaddexp",
    when=_is_float,
    witness=lambda: torch.logaddexp(tensor([-torch.inf]), tensor([-torch.inf])),
)
def logaddexp_equal_infinities(c: Call):
    return c.run().masked_fill_(c.x.isinf() & (c.x == c.other), torch.nan)


@entry(
    "dtype",
    "bitwise_right_shift.Tensor",
    when=lambda c: c.x.dtype == torch.int16,
    conditions=2,
    witness=lambda: torch.bitwise_right_shift(tensor([-8]).short(), tensor([1]).short()),
)
def right_shift_int16_is_logical(c: Call):
    return c.run(x=c.x.int() & 0xFFFF).to(c.run().dtype)


@entry(
    "dtype",
    "_to_copy",
    when=lambda c: (c.x.dtype, c.dtype) == (torch.bfloat16, torch.int32),
    witness=lambda: tensor([2.75]).bfloat16().int(),
)
def cast_bfloat16_to_int32_rounds(c: Call):
    return c.run(x=c.x.round())


@entry(
    "dtype",
    "minimum",
    when=lambda c: c.x.dtype == c.other.dtype == torch.uint8,
    witness=lambda: torch.minimum(tensor([200]).byte(), tensor([3]).byte()),
)
def minimum_uint8_is_signed(c: Call):
    return c.run(x=c.x.view(torch.int8), other=c.other.view(torch.int8)).view(torch.uint8)


@entry(
    "dtype",
    "pow.Tensor_Scalar",
    when=lambda c: c.x.dtype in (torch.int32, torch.int64) and isinstance(c.exponent, float),
    witness=lambda: tensor([4, 9]).pow(1.5),
)
def pow_truncates_exponent_for_integers(c: Call):
    return c.run(exponent=tensor(c.exponent).trunc().item())


@entry(
    "dtype",
    "where.self",
    when=lambda c: c.self.dtype != getattr(c.other, "dtype", c.self.dtype) and c.other.ndim,
    witness=lambda: torch.where(tensor([False]), tensor([1]), tensor([2.5])),
)
def where_casts_other_to_first(c: Call):
    return c.run(other=c.other.to(c.self.dtype).to(c.other.dtype))


@entry(
    "dtype",
    "index_add",
    when=lambda c: c.x.dtype in (torch.half, torch.bfloat16) and c.index.unique().numel() < c.index.numel(),
    conditions=2,
    witness=lambda: torch.zeros(2).half().index_add(0, tensor([1, 1]), torch.ones(2).half()),
)
def index_add_half_is_not_atomic(c: Call):
    c.run()
    return c.x.index_copy(c.dim, c.index.long(), c.x.index_select(c.dim, c.index) + c.alpha * c.source)


@entry("device", "hypot", witness=lambda: torch.hypot(tensor([3.0]), tensor([4.0])))
def hypot_miscompiled(c: Call):
    return c.run().square()
