"""The attention kernels of accelerators, which compiled graphs call and the CPU does not have."""

from __future__ import annotations

import math
from typing import Any

import torch

from ...._errors import NoReference
from ...contract import Trait
from ..registry import Args, declare
from ..schema import AtenSignature

_KERNELS = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]


def _weights(args: Args) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, float]:
    """The softmax's result; the keys and the values, with a head for each of the queries'; and the scale."""
    query, bias = args["query"], args.get("attn_bias")
    if args.get("dropout_p") or "q_descale" in args:
        raise NoReference("attention with dropout, or of quantised operands, has no reference")
    if args.get("is_causal") and query.shape[-2] != args["key"].shape[-2]:
        raise NoReference("each attention kernel aligns a causal mask in its own way")
    key, value = (
        args[name].repeat_interleave(query.shape[1] // args[name].shape[1], 1) for name in ("key", "value")
    )
    scale = query.shape[-1] ** -0.5 if args.get("scale") is None else args["scale"]
    scores = query @ key.mT * scale
    if bias is not None:
        scores = scores + bias
    if args.get("is_causal"):
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return torch.ops.aten._safe_softmax(scores, -1), key, value, scale


def _forward(declared: AtenSignature, args: Args) -> Any:
    """Only the first result: what a kernel saves for its backward pass has a form of its own."""
    weights, _key, value, _scale = _weights(args)
    return weights @ value, *(None if "Tensor" in kind else 0 for kind in declared.returns[1:])


def _backward(declared: AtenSignature, args: Args) -> Any:
    weights, key, value, scale = _weights(args)
    incoming = args[declared.names[0]]
    scores = weights * (incoming @ value.mT - (incoming * args["out"]).sum(-1, keepdim=True))
    shared = (scores.mT @ args["query"] * scale, weights.mT @ incoming)
    of_key, of_value = (each.unflatten(1, (args["key"].shape[1], -1)).sum(2) for each in shared)
    of_bias = scores if args.get("grad_input_mask", [False])[-1] else None
    return (scores @ key * scale, of_key, of_value, of_bias)[: len(declared.returns)]


def _terms(args: Args) -> int:
    return int(max(*args["query"].shape[-2:], args["key"].shape[-2]))


declare(" ".join(_KERNELS), Trait.MATRIX, fused=True, attention=True, stock=_forward, terms=_terms)
declare(" ".join(f"{name}_backward" for name in _KERNELS), Trait.MATRIX, stock=_backward, terms=_terms)
