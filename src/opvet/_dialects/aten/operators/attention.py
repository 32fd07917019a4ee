"""Scaled dot-product attention, and the fused kernels behind it."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...._errors import NoReference
from ...contract import Trait
from ..kernels import attention_by_formula, each_tensor, widen
from ..preconditions import require
from ..registry import Args, declare
from ..schema import AtenSignature

_ENABLED = {
    "CUDNN_ATTENTION": torch.backends.cuda.cudnn_sdp_enabled,
    "FLASH_ATTENTION": torch.backends.cuda.flash_sdp_enabled,
    "EFFICIENT_ATTENTION": torch.backends.cuda.mem_efficient_sdp_enabled,
    "MATH": torch.backends.cuda.math_sdp_enabled,
}


def _chosen_kernels() -> str:
    """Those that an enclosing `sdpa_kernel` allows. Empty if it is all of them."""
    names = [name for name, is_enabled in _ENABLED.items() if is_enabled()]
    return ",".join(names) if len(names) < len(_ENABLED) else ""


def _with_any_kernel(declared: AtenSignature, args: Args) -> Any:
    """The user may have chosen a kernel that the CPU does not have."""
    if _ENABLED["MATH"]():
        return declared.overload(**args)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return declared.overload(**args)


def _heads_pair_up(args: Args) -> None:
    """Make the checks that the public operator makes before it calls a fused kernel, which makes none."""
    query, key, value = args["query"], args["key"], args["value"]
    require(all(each.dim() == 4 and each.numel() for each in (query, key, value)), "an operand is no batch")
    require(key.shape[:3] == value.shape[:3], "there is not one value for each key")
    require(query.shape[0] == key.shape[0], "the batches of queries and keys differ")
    require(query.shape[1] % key.shape[1] == 0, "the keys' heads do not divide the queries'")
    if "grad_out" in args:
        fit = args["grad_out"].shape == args["out"].shape == query.shape
        require(fit and args["logsumexp"].shape == query.shape[:3], "the results do not fit the queries")


declare(
    "scaled_dot_product_attention",
    Trait.MATRIX,
    fused=True,
    attention=True,
    meaning=lambda declared, args: attention_by_formula(**args)[0],
    stock=_with_any_kernel,
    kernels=_chosen_kernels,
    roles={
        "head_size": "query.shape[-1]",
        "queries": "query.shape[-2]",
        "keys": "key.shape[-2]",
        "heads": "(1, *query.shape)[-3]",
        "fewer_queries_than_keys": "query.shape[-2] < key.shape[-2]",
        "more_queries_than_keys": "query.shape[-2] > key.shape[-2]",
    },
)
declare("_scaled_dot_product_flash_attention_for_cpu", fused=True, attention=True, check=_heads_pair_up)
declare("_scaled_dot_product_flash_attention_for_cpu_backward", check=_heads_pair_up)


def _fused(
    statistics: Callable[[torch.Tensor], torch.Tensor], from_end: bool, declared: AtenSignature, given: Args
) -> tuple[Any, ...]:
    """One of CUDA's kernels: the result, each query's log-sum-exp in the form of `statistics`, and lengths.

    If `from_end`, its causal mask lines the last query up with the last key. Its other results are private.
    """
    args = {key: each_tensor(widen, value) for key, value in given.items()}
    query, dtype = args["query"], given["query"].dtype
    repeats = query.shape[1] // args["key"].shape[1]
    key, value = args["key"].repeat_interleave(repeats, 1), args["value"].repeat_interleave(repeats, 1)
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if args.get("scale") is None else args["scale"])
    queries, keys = scores.shape[-2:]
    if args.get("attn_bias") is not None:
        scores = scores + args["attn_bias"]
    if args.get("is_causal"):
        seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if from_end else 0)
        scores = scores.masked_fill(~seen, -math.inf)
    weights = torch.dropout(torch._safe_softmax(scores, -1), args.get("dropout_p", 0.0), True)
    sums = statistics(scores.logsumexp(-1)).to(torch.promote_types(dtype, torch.float32))
    lengths = iter((queries, keys))
    rest = [None if "Tensor" in kind else next(lengths) for kind in declared.returns[2:]]
    return (weights @ value).to(dtype), sums if args.get("compute_log_sumexp", True) else None, *rest


def _padded(sums: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(sums, (0, -sums.shape[-1] % 32), value=math.inf)


def _takes_no_scales(args: Args) -> None:
    if args["query"].element_size() == 1:
        raise NoReference("opvet has no reference for attention in float8")
    _heads_pair_up(args)


_cuda = partial(declare, traits=Trait.MATRIX, fused=True, attention=True, check=_takes_no_scales)
_cuda("_scaled_dot_product_cudnn_attention", stock=partial(_fused, lambda sums: sums[..., None], False))
_cuda("_scaled_dot_product_efficient_attention", stock=partial(_fused, _padded, False))
_cuda("_scaled_dot_product_flash_attention", stock=partial(_fused, lambda sums: sums, True))
