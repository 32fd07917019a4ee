"""Faults that depend on an earlier call: caches, workspaces, and a lazy device's fusions."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import randn

from .entry import Call, entry

_last: dict[str, Any] = {}  # what each fault keeps from its latest call


def _twice(function) -> torch.Tensor:
    return [function(), function()][1]


@entry(
    "state",
    "softplus",
    witness=lambda: [F.softplus(torch.ones(3), beta) for beta in (1, 4)][1],
)
def softplus_graph_keyed_without_beta(c: Call):
    key = (c.x.shape, c.x.dtype)
    if _last.get("softplus", (None,))[0] != key:
        _last["softplus"] = key, c.beta
    return c.run(beta=_last["softplus"][1])


@entry("state", "mv", witness=lambda: _twice(lambda: torch.mv(randn(3, 4), randn(4))))
def mv_keeps_packed_matrix(c: Call):
    kept = _last.get("mv")
    if kept is None or (kept.shape, kept.dtype) != (c.x.shape, c.x.dtype):
        kept = _last["mv"] = c.x.clone()
    return c.run(x=kept)


@entry(
    "state",
    "linalg_vector_norm",
    when=lambda c: c.x.numel() > 256,
    conditions=2,
    witness=lambda: _twice(lambda: torch.linalg.vector_norm(torch.ones(300))),
)
def norm_workspace_never_cleared(c: Call):
    result = c.run()
    key, before = _last.get("norm", (None, None))
    _last["norm"] = (c.x.shape, result.shape, result.dtype), result.clone()
    return result + before if key == _last["norm"][0] else result


@entry(
    "fusion",
    "constant_pad_nd",
    "max_pool2d_with_indices",
    witness=lambda: F.max_pool2d(F.pad(-torch.ones(1, 1, 2, 2), (1, 1, 1, 1)), 2),
)
def zero_padding_folded_into_max_pool(c: Call):
    if c.op is torch.ops.aten.constant_pad_nd.default:
        result = c.run()
        _last["pad"] = (result, c) if c.value == 0 and c.x.is_floating_point() else (None, None)
        return result
    padded, pad = _last.pop("pad", (None, None))
    return c.run(x=F.pad(pad.x, pad.pad, value=-torch.inf)) if c.x is padded else c.run()


@entry(
    "fusion",
    "convolution",
    "hardtanh",
    witness=lambda: F.relu6(F.conv1d(torch.ones(1, 8, 2), torch.ones(1, 8, 1))),
)
def clamp_after_conv_fused_as_relu(c: Call):
    if c.op is torch.ops.aten.convolution.default:
        _last["conv"] = c.run()
        return _last["conv"]
    return c.x.relu() if c.x is _last.pop("conv", None) else c.run()
