"""One call on the CPU: as PyTorch computes it, and as the reference does."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..._program import Node
from ..._program.operators import Tag
from ..contract import Trait
from . import registry
from .arrays import is_float
from .schema import AtenSignature, signature

_WIDEST = {True: torch.complex128, False: torch.float64}


def each_tensor(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Apply `change` to a tensor, or to each tensor in a list. Any other value stays as it is."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, (list, tuple)) and not (value and isinstance(value[0], int)):
        return [each_tensor(change, item) for item in value]
    return value


def native(name: str, declared: AtenSignature, args: Mapping[str, Any]) -> Any:
    """Call PyTorch's CPU kernel for the operator with this stem, or its entry's `stock`."""
    stock = registry.entry(name).stock
    return stock(declared, args) if stock else declared.overload(**args)


def widen(tensor: torch.Tensor, copy: bool = False) -> torch.Tensor:
    """Contiguous, and in float64 if it is a float."""
    dtype = tensor.dtype
    wide = _WIDEST[dtype.is_complex] if is_float(dtype) else dtype
    result = tensor.to(wide, copy=copy, memory_format=torch.contiguous_format).contiguous()
    # An axis of 1 may have any stride and count as contiguous, but kernels read that stride too.
    return result.view(-1).view(result.shape) if result is tensor and 1 in result.shape else result


def promote(node: Node, args: dict[str, Any], result: torch.dtype | None) -> None:
    """Make in `args` the conversions that the operator makes in its own dtype, before float64 hides them."""
    own, declared = registry.operator(node), signature(node)
    if own.prepare:
        own.prepare(args, result)
    compares = Tag.COMPARISON in own.tags
    if not (Tag.ELEMENTWISE in own.tags or compares or Trait.WHOLE in own.traits):
        return
    exact = Trait.EXACT in registry.traits(node)
    if compares:
        result = torch.result_type(args["self"], args["other"])
    if result is None or not result.is_floating_point:
        return
    for key in ("self", "other"):
        value = args.get(key)
        if key in declared.writes:
            continue
        if isinstance(value, torch.Tensor):
            if not is_float(value.dtype):  # a lone number keeps its precision in arithmetic
                args[key] = value.to(result if exact or value.dim() else torch.float64)
            elif exact and not value.is_complex():
                args[key] = value.to(result)
        elif compares and isinstance(value, (int, float)):
            args[key] = torch.tensor(value, dtype=torch.float64).to(result).item()


def integers_in_float64(args: dict[str, Any], result: torch.dtype | None) -> None:
    """A `prepare` for an operator that would compute on integers in PyTorch's default dtype."""
    if "self" in args and result and is_float(result) and not is_float(args["self"].dtype):
        args["self"] = args["self"].double()


def widen_dtypes(declared: AtenSignature, args: dict[str, Any], result: torch.dtype | None) -> None:
    """Replace each float dtype among the arguments by float64."""
    for key, value in args.items():
        if isinstance(value, torch.dtype) and is_float(value):
            args[key] = _WIDEST[value.is_complex]
    if args.get("half_to_float"):
        args["half_to_float"] = False
    made_from_nothing = not any(isinstance(value, torch.Tensor) for value in args.values())
    if made_from_nothing and result and is_float(result) and "dtype" in declared.names:
        args["dtype"] = _WIDEST[result.is_complex]


def reference(node: Node, args: Mapping[str, Any]) -> Any:
    """Compute what a call means, on arguments that are already in float64."""
    own, declared = registry.operator(node), signature(node)
    compute = own.meaning or own.stock
    return compute(declared, args) if compute else declared.overload(**args)


def attention_by_formula(attn_mask: torch.Tensor | None = None, **args: Any) -> Any:
    """The result and the weights, by the formula. The CPU's fused kernel turns a NaN query into zeros."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros(attn_mask.shape, dtype=torch.float64).masked_fill(~attn_mask, -math.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(attn_mask=attn_mask, **args)


def attention_shift(query: torch.Tensor, key: torch.Tensor, **args: Any) -> torch.Tensor:
    """Zero for each query, with the gradient of the logarithm of its softmax's denominator.

    A fused backward takes a row's Σ dO·O from the stored, rounded result. The error reaches the scores so.
    """
    args = {name: args[name] for name in ("value", "attn_mask", "is_causal", "scale") if name in args}
    args["enable_gqa"] = min(query.dim(), key.dim()) > 2 and 1 < key.shape[-3] < query.shape[-3]
    with torch.no_grad():
        weights = attention_by_formula(query=query, key=key, **args)[1]
    if args["enable_gqa"]:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = query.shape[-1] ** -0.5 if args.get("scale") is None else args["scale"]
    shift: torch.Tensor = (weights * (query @ key.mT) * scale).sum(-1, keepdim=True)
    return shift - shift.detach()
