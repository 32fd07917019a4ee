"""One call on the CPU: as PyTorch computes it, and as the reference does."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..._program import Node
from ..contract import Trait
from . import groups
from .arrays import is_float, tensors_in
from .schema import Signature, signature

_PROMOTED = frozenset({"mm", "bmm", "addmm", "baddbmm"})
_ONEDNN_TAKES = ({torch.float32}, {torch.float16}, {torch.bfloat16})
_USUAL_CHANNELS = 4096
_WIDEST = {True: torch.complex128, False: torch.float64}


def each_tensor(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """`value` with the tensors in it changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, (list, tuple)) and not (value and isinstance(value[0], int)):
        return [each_tensor(change, item) for item in value]
    return value


def native(name: str, declared: Signature, args: Mapping[str, Any]) -> Any:
    """PyTorch's CPU kernel for the operator with this stem, or what the CPU lacks."""
    if name in _PROMOTED and "out_dtype" in args:
        return _product_with_out_dtype(name, dict(args))
    if endangers_onednn(name, args):
        return _without_onednn(declared, args)
    return declared.overload(**args)


def endangers_onednn(name: str, args: Mapping[str, Any]) -> bool:
    """It can corrupt the heap in a transposed convolution of very many channels."""
    if name not in groups.CONVOLUTIONS or not args.get("transposed", "transpose" in name):
        return False
    dtypes = {operand.dtype for operand in tensors_in(list(args.values()))}
    return dtypes in _ONEDNN_TAKES and max(args["weight"].shape, default=0) > _USUAL_CHANNELS


def _without_onednn(declared: Signature, args: Mapping[str, Any]) -> torch.Tensor:
    wide = {key: each_tensor(torch.Tensor.double, value) for key, value in args.items()}
    result: torch.Tensor = declared.overload(**wide)
    return args["out"].copy_(result) if "out" in args else result.to(args["weight"].dtype)


def _product_with_out_dtype(name: str, args: dict[str, Any]) -> torch.Tensor:
    wanted, out = args.pop("out_dtype"), args.pop("out", None)
    *addend, left, right = (
        args[key].dtype for key in ("self", "mat1", "batch1", "mat2", "batch2") if key in args
    )
    promotes = wanted == torch.float32 and left in (torch.float16, torch.bfloat16)
    if (
        left != right
        or not (promotes or wanted == left)
        or any(dtype not in (left, wanted) for dtype in addend)
    ):
        raise RuntimeError(f"{name} of {left} and {right} cannot give out_dtype {wanted}")
    promoted = {key: each_tensor(lambda tensor: tensor.to(wanted), value) for key, value in args.items()}
    packet = getattr(torch.ops.aten, name)
    result: torch.Tensor = packet.default(**promoted) if out is None else packet.out(**promoted, out=out)
    return result


def widen(tensor: torch.Tensor, copy: bool = False) -> torch.Tensor:
    """Contiguous, and in float64 if it is a float."""
    dtype = tensor.dtype
    wide = _WIDEST[dtype.is_complex] if is_float(dtype) else dtype
    result = tensor.to(wide, copy=copy, memory_format=torch.contiguous_format).contiguous()
    # An axis of 1 may have any stride and count as contiguous, but kernels read that stride too.
    return result.view(-1).view(result.shape) if result is tensor and 1 in result.shape else result


def promote(node: Node, args: dict[str, Any], result: torch.dtype | None) -> None:
    """Make in `args` the conversions that the operator makes in its own dtype, before float64 hides them."""
    name, declared = groups.stem(node.op), signature(node)
    if name == "rms_norm" and args.get("eps") is None:
        args["eps"] = torch.finfo(torch.promote_types(args["input"].dtype, torch.float32)).eps
    if name.startswith("fft_") and result and is_float(result) and not is_float(args["self"].dtype):
        args["self"] = args["self"].double()  # or it would be transformed in the default dtype
    if not (declared.pointwise or name in groups.COMPARISONS or name == "floor_divide"):
        return
    exact = Trait.EXACT in groups.traits(node)
    if name in groups.COMPARISONS:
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
        elif name in groups.COMPARISONS and isinstance(value, (int, float)):
            args[key] = torch.tensor(value, dtype=torch.float64).to(result).item()


def widen_dtypes(declared: Signature, args: dict[str, Any], result: torch.dtype | None) -> None:
    """Have the arguments that name a float type name float64."""
    for key, value in args.items():
        if isinstance(value, torch.dtype) and is_float(value):
            args[key] = _WIDEST[value.is_complex]
    if args.get("half_to_float"):
        args["half_to_float"] = False
    made_from_nothing = not any(isinstance(value, torch.Tensor) for value in args.values())
    if made_from_nothing and result and is_float(result) and "dtype" in declared.names:
        args["dtype"] = _WIDEST[result.is_complex]


def reference(name: str, declared: Signature, args: Mapping[str, Any]) -> Any:
    """The kernel to trust, on arguments that are already wide."""
    if name == "as_strided_scatter" and args["self"].requires_grad:
        # PyTorch's own formula gives `self` the gradient of the elements that were overwritten.
        result = args["self"].clone()
        result.as_strided(args["size"], args["stride"], args.get("storage_offset")).copy_(args["src"])
        return result
    if name == "fake_quantize_per_channel_affine":  # it takes no scales in float64
        args = {**args, "scale": args["scale"].float()}
    return _attention(**args)[0] if name == "scaled_dot_product_attention" else native(name, declared, args)


def _attention(attn_mask: torch.Tensor | None = None, **args: Any) -> Any:
    """The result and the weights, by the formula. The CPU's fused kernel turns a NaN query into zeros."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros(attn_mask.shape, dtype=torch.float64).masked_fill(~attn_mask, -math.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(attn_mask=attn_mask, **args)


def attention_shift(query: torch.Tensor, key: torch.Tensor, **args: Any) -> torch.Tensor:
    """Zero for each query, with the gradient of the logarithm of its softmax's denominator.

    A fused backward takes a row's Σ dO·O from the stored, rounded result. The error reaches the scores so.
    """
    args["enable_gqa"] = min(query.dim(), key.dim()) > 2 and 1 < key.shape[-3] < query.shape[-3]
    with torch.no_grad():
        weights = _attention(query=query, key=key, **args)[1]
    if args["enable_gqa"]:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = query.shape[-1] ** -0.5 if args.get("scale") is None else args["scale"]
    shift: torch.Tensor = (weights * (query @ key.mT) * scale).sum(-1, keepdim=True)
    return shift - shift.detach()
