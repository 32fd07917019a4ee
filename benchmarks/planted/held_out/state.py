"""Held-out faults that depend on an earlier call."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import randn, tensor

from ..entry import Call, entry

_last: dict[str, Any] = {}  # what each fault keeps from its latest call


@entry(
    "state",
    "_fft_r2c",
    witness=lambda: [torch.fft.rfft(torch.ones(8), norm=norm).real for norm in ("backward", "ortho")][1],
)
def fft_plan_keyed_without_normalization(c: Call):
    key = (c.x.shape, c.x.dtype, c.dim)
    if _last.get("fft", (None,))[0] != key:
        _last["fft"] = key, c.normalization
    return c.run(normalization=_last["fft"][1])


@entry("state", "histc", witness=lambda: [torch.histc(tensor([1.0, 2.0]), 4, 0, 4) for _ in range(2)][1])
def histc_bins_keep_last_counts(c: Call):
    result = c.run()
    key, before = _last.get("histc", (None, None))
    _last["histc"] = (c.x.shape, c.x.dtype, c.bins), result.clone()
    return result + before if key == _last["histc"][0] else result


@entry(
    "state",
    "native_group_norm",
    conditions=2,
    witness=lambda: [F.group_norm(randn(2, 4, 3), 2, randn(4), bias) for bias in (randn(4), None)][1],
)
def group_norm_bias_stays_bound(c: Call):
    key = (c.C, c.x.dtype, getattr(c.weight, "dtype", None))
    before, bias = _last.get("group_norm", (None, None))
    _last["group_norm"] = key, None if c.bias is None else c.bias.detach().clone()
    return c.run(bias=bias) if c.bias is None and before == key else c.run()
