"""Softmax and the normalisation layers."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from ...._errors import NoReference
from ...._program.operators import Tag
from ... import named_extents
from ...contract import Trait
from ..preconditions import require
from ..registry import Args, declare

Shape = tuple[int, int, int] | None

declare("softmax _softmax", Trait.NORMALISES, Tag.SOFTMAX, family="softmax")
declare("log_softmax _log_softmax", Trait.NORMALISES | Trait.APPROXIMATED, Tag.SOFTMAX)
declare("_*_softmax", Trait.NORMALISES, Tag.SOFTMAX)


def _rows(args: Args, count: int) -> Shape:
    return 1, count, args["input"].numel() // count


def _by_channel(args: Args, training: bool = False) -> Shape:
    batch, channels = [*args["input"].shape, 1, 1][:2]
    size = args["input"].numel() // (batch * channels)
    return (batch, channels, size) if args.get("training", training) else None


def _by_layer(args: Args) -> Shape:
    return _rows(args, args["input"].numel() // math.prod(args["normalized_shape"]))


def _by_group(args: Args) -> Shape:
    return _rows(args, len(args["input"]) * args.get("num_groups", args.get("group")))


def _by_instance(args: Args) -> Shape:
    return _rows(args, math.prod(args["input"].shape[:2])) if args.get("use_input_stats") else None


def _channel_terms(args: Args) -> int | None:
    """A bound on the values behind the statistics of a channel, or of a group of channels."""
    if "eps" not in args:
        return None
    stored, source = not args.get("training", args.get("use_input_stats", True)), args["input"]
    return 1 if stored else int(source.numel() // max(min(source.shape[:2], default=1), 1))


def _batch_traits(args: Args, traits: Trait) -> Trait:
    """With stored statistics it is one product and one sum, in float32."""
    stored = args.get("training") is False
    return traits & ~(Trait.STAGED | Trait.NORMALISES) | Trait.FOLDS if stored else traits


def _has_a_variance(args: Args) -> None:
    source = args["input"]
    updates = args.get("training") and args.get("running_var") is not None
    if updates and source.dim() > 1 and 0 < source.numel() == source.shape[1]:
        raise NoReference("PyTorch leaves the running variance of one value for each channel undefined")


def _one_for_each_channel(args: Args) -> None:
    source = args["input"]
    require(source.dim() > 1, "the input has no channels")
    for key in ("weight", "bias", "running_mean", "running_var"):
        require(
            args.get(key) is None or args[key].shape == source.shape[1:2], f"{key} does not fit the channels"
        )
    if "HxW" in args:
        sizes = (args["N"], args["C"], args["N"] * args["C"] * args["HxW"])
        require(sizes == (*source.shape[:2], source.numel()), "N, C and HxW do not describe the input")
        require(args["group"] > 0 and args["C"] % args["group"] == 0, "the groups do not divide the channels")
    elif not args.get("training", "training" not in args):
        require(all(args.get(key) is not None for key in ("running_mean", "running_var")), "no statistics")
    else:
        require(source.numel() or "cudnn_enabled" in args, "there is nothing to take statistics of")
        _has_a_variance(args)


_IMAGE = named_extents.image("input")
_batch = partial(declare, refine=_batch_traits, statistics=_by_channel)
_inner_batch = partial(_batch, traits=Trait.SAVES, check=_one_for_each_channel)
_batch(
    "batch_norm", Trait.SAVES | Trait.NORMALISES, terms=_channel_terms, roles=_IMAGE, check=_has_a_variance
)
_batch("cudnn_batch_norm miopen_batch_norm quantized_batch_norm", Trait.NORMALISES)
_batch("_native_batch_norm_legit_functional _batch_norm_with_update_functional", Trait.SAVES)
_inner_batch("native_batch_norm", traits=Trait.SAVES | Trait.NORMALISES, terms=_channel_terms)
_inner_batch("_native_batch_norm_legit _batch_norm_no_update _batch_norm_impl_index")
_inner_batch("_batch_norm_with_update", statistics=partial(_by_channel, training=True))
_inner_batch("_native_batch_norm_legit_no_training", fused=True)
declare("batch_norm_*stats* batch_norm_elemt _batch_norm_impl_index_backward", Trait.SAVES)

_group = partial(declare, fused=True, statistics=_by_group, terms=_channel_terms)
_group("group_norm", roles=_IMAGE)
_group("native_group_norm", Trait.SAVES, check=_one_for_each_channel)
declare("instance_norm", Trait.NORMALISES, statistics=_by_instance, terms=_channel_terms, roles=_IMAGE)
declare("layer_norm", fused=True, statistics=_by_layer)
declare("native_layer_norm", Trait.SAVES, fused=True, statistics=_by_layer)


def _scaled_gradient(args: Args) -> torch.Tensor:
    """The gradient times the weight and 1/σ. Its mean is taken from it, and each is rounded on its own."""
    gradient, weight = args["grad_out"], args.get("weight")
    if "normalized_shape" in args:
        return torch.as_tensor(gradient * args["rstd"] * (1 if weight is None else weight))
    if "group" in args:
        scale = args["rstd"].reshape(args["N"], -1).repeat_interleave(args["C"] // args["group"], 1)
    else:
        scale = args["save_invstd"] if args["train"] else gradient.new_zeros(1)
    scale = scale if weight is None else scale * weight
    return torch.as_tensor(gradient * scale.reshape(*scale.shape, *[1] * (gradient.dim() - 2)))


declare(
    "native_group_norm_backward native_layer_norm_backward native_batch_norm_backward",
    cancels=_scaled_gradient,
)


def _default_epsilon(args: dict[str, Any], result: torch.dtype | None) -> None:
    """The default depends on the input's dtype."""
    if args.get("eps") is None:
        args["eps"] = torch.finfo(torch.promote_types(args["input"].dtype, torch.float32)).eps


declare("rms_norm", fused=True, prepare=_default_epsilon)
declare("_fused_rms_norm", Trait.SAVES, fused=True)


def _one_gain_for_each_norm(args: Args) -> None:
    direction, axis = args["v"], args.get("dim", 0)
    if axis != -1:  # which stands for one norm of all
        require(-direction.dim() <= axis < direction.dim(), "dim is out of range")
        kept = [
            extent if place == axis % direction.dim() else 1 for place, extent in enumerate(direction.shape)
        ]
        require(list(args["g"].shape) == kept and direction.numel(), "g does not have the shape of v's norms")


declare(
    "_weight_norm _weight_norm_interface",
    check=_one_gain_for_each_norm,
    terms=lambda args: args["v"].numel() // max(args["g"].numel(), 1),  # `dim` is the axis that is not summed
)
