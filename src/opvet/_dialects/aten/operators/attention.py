"""Scaled dot-product attention, and the fused kernels behind it."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...contract import Trait
from ..kernels import attention_by_formula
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
        "value_size": "value.shape[-1]",
        "batch_is_broadcast": "not (enable_gqa or query.shape[:-2] == key.shape[:-2] == value.shape[:-2])",
        "fewer_queries_than_keys": "query.shape[-2] < key.shape[-2]",
        "more_queries_than_keys": "query.shape[-2] > key.shape[-2]",
    },
)
declare("_scaled_dot_product_flash_attention_for_cpu", fused=True, attention=True, check=_heads_pair_up)
declare("_scaled_dot_product_flash_attention_for_cpu_backward", check=_heads_pair_up)
