"""What PyTorch's kernels take for granted. A call without it would corrupt or end opvet's own process."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch

from ..._errors import InvalidProgram, NoReference
from .kernels import widen

Check = Callable[[Mapping[str, Any]], None]
_DIVISORS = frozenset({"num_heads", "num_head", "embed_dim", "groups", "num_groups", "group", "hidden_size"})
_MOST_MADE = 1 << 27  # elements of a result whose size follows from its operands' values


class Unsafe(NoReference):
    """Not even the stock kernel may be given this call."""


def _require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise InvalidProgram(otherwise)


def check_counts(args: Mapping[str, Any]) -> None:
    """Kernels divide by these, and not all of them look first."""
    for key in _DIVISORS.intersection(args):
        _require(type(args[key]) is not int or args[key] > 0, f"{key} must be above 0")


def _one_for_each_channel(args: Mapping[str, Any]) -> None:
    source = args["input"]
    _require(source.dim() > 1, "the input has no channels")
    for key in ("weight", "bias", "running_mean", "running_var"):
        _require(
            args.get(key) is None or args[key].shape == source.shape[1:2], f"{key} does not fit the channels"
        )
    if "HxW" in args:
        sizes = (args["N"], args["C"], args["N"] * args["C"] * args["HxW"])
        _require(sizes == (*source.shape[:2], source.numel()), "N, C and HxW do not describe the input")
        _require(
            args["group"] > 0 and args["C"] % args["group"] == 0, "the groups do not divide the channels"
        )
    elif not args.get("training", "training" not in args):
        _require(all(args.get(key) is not None for key in ("running_mean", "running_var")), "no statistics")
    else:
        _require(source.numel() or "cudnn_enabled" in args, "there is nothing to take statistics of")


def _one_gain_for_each_norm(args: Mapping[str, Any]) -> None:
    direction, axis = args["v"], args.get("dim", 0)
    if axis != -1:  # which stands for one norm of all
        _require(-direction.dim() <= axis < direction.dim(), "dim is out of range")
        kept = [
            extent if place == axis % direction.dim() else 1 for place, extent in enumerate(direction.shape)
        ]
        _require(
            list(args["g"].shape) == kept and direction.numel(), "g does not have the shape of v's norms"
        )


def _quotient_fits(args: Mapping[str, Any]) -> None:
    dividend, divisor = args.get("self"), args.get("other")
    if not isinstance(dividend, torch.Tensor) or dividend.dtype not in (torch.int32, torch.int64):
        return
    if isinstance(divisor, int) or (isinstance(divisor, torch.Tensor) and not divisor.is_floating_point()):
        traps = (dividend == torch.iinfo(dividend.dtype).min) & (divisor == -1)
        if traps.any():
            raise Unsafe("the least integer divided by −1 has no result")


def _magnitudes_fit(args: Mapping[str, Any]) -> None:
    for operand in (args["self"], args["other"]):
        if operand.dtype.is_signed and (operand == torch.iinfo(operand.dtype).min).any():
            raise Unsafe("the least integer has no magnitude of its own type")


def _labels_exist(args: Mapping[str, Any]) -> None:
    labels = args["targets"]
    _require(((labels >= 0) & (labels < args["log_probs"].shape[-1])).all(), "a label is out of range")


def _has_a_batch(args: Mapping[str, Any]) -> None:
    if not args["self"].numel() and args.get("reduction", 1):
        raise NoReference("the CPU's kernel leaves the loss of an empty batch uninitialised")


def _pivots_exist(args: Mapping[str, Any]) -> None:
    rows, pivots = args["LD"].shape[-1], args["pivots"].abs()
    _require(((pivots >= 1) & (pivots <= rows)).all(), "a pivot is out of range")
    _require(pivots.shape == args["LD"].shape[:-1], "there is not one pivot for each row")
    paired = args["pivots"] < 0  # a block of 2×2 has two negative pivots, side by side
    half_open = paired.cumsum(-1) % 2 == 1
    _require(
        not (half_open & ~paired).any() and not half_open[..., -1:].any(), "a block lacks its second row"
    )


def _positive_definite(args: Mapping[str, Any]) -> None:
    matrix = args["self"].detach()
    if matrix.numel():
        values = torch.linalg.eigvalsh(widen(matrix))
        rounding = matrix.shape[-1] * torch.finfo(matrix.dtype).eps * values[..., -1]
        if not (values[..., 0] > rounding).all():
            raise NoReference("it has a result only for a matrix that is clearly positive definite")


def _indices_in_image(axes: int, args: Mapping[str, Any]) -> None:
    image, gradient, indices = args["self"], args["grad_output"], args["indices"]
    agree = indices.shape == gradient.shape and indices.shape[:-axes] == image.shape[:-axes]
    _require(agree, "the shapes of self, grad_output and indices do not agree")
    _require(((indices >= 0) & (indices < image.shape[-axes:].numel())).all(), "an index lies outside self")


def _heads_pair_up(args: Mapping[str, Any]) -> None:
    """The public attention checks all this before it picks a fused kernel, which checks next to nothing."""
    query, key, value = args["query"], args["key"], args["value"]
    _require(all(each.dim() == 4 and each.numel() for each in (query, key, value)), "an operand is no batch")
    _require(key.shape[:3] == value.shape[:3], "there is not one value for each key")
    _require(query.shape[0] == key.shape[0], "the batches of queries and keys differ")
    _require(query.shape[1] % key.shape[1] == 0, "the keys' heads do not divide the queries'")
    if "grad_out" in args:
        fit = args["grad_out"].shape == args["out"].shape == query.shape
        _require(fit and args["logsumexp"].shape == query.shape[:3], "the results do not fit the queries")


def _few_classes(args: Mapping[str, Any]) -> None:
    labels = args["self"]
    if labels.numel() and not labels.is_floating_point() and int(labels.max()) > _MOST_MADE // labels.numel():
        raise NoReference("the result is too large for the reference")


def _few_repeats(args: Mapping[str, Any]) -> None:
    repeats = args["repeats"]
    if isinstance(repeats, torch.Tensor) and repeats.numel() and repeats.double().sum() > _MOST_MADE:
        raise NoReference("the result is too large for the reference")


def _modest_degree(args: Mapping[str, Any]) -> None:
    degrees = torch.as_tensor(args["n"]).double()
    if not (degrees.abs() <= 10_000).all():  # each degree is a turn of a loop, and NaN is none at all
        raise Unsafe("the degree is no modest number")


def _windows_meet_the_image(axes: int, args: Mapping[str, Any]) -> None:
    """The index of a window that holds only padding points anywhere, and backward writes there."""
    if any(step > 1 for step in torch.as_tensor(args.get("dilation", 1)).flatten().tolist()):
        settings = {
            key: args[key]
            for key in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
            if key in args
        }
        pool = getattr(torch.ops.aten, f"max_pool{axes}d").default
        if pool(torch.zeros(1, *args["self"].shape[-axes:]), **settings).isinf().any():
            raise NoReference("a window holds only padding")


def _stays_within_itself(copies: bool, args: Mapping[str, Any]) -> None:
    """What lies beside a tensor in its storage is no part of a Program."""
    source = args["self"]
    own = source.storage_offset()
    first = own if args.get("storage_offset") is None else args["storage_offset"]
    last = first + sum(
        (extent - 1) * stride for extent, stride in zip(args["size"], args["stride"], strict=True)
    )
    dense = source.permute(source.dim_order()).is_contiguous()
    beside = not dense or first < own or last >= own + source.numel()
    if 0 not in args["size"] and (beside or (copies and (own or not source.is_contiguous()))):
        raise NoReference("it reads storage by address")


def _stays_within_storage(args: Mapping[str, Any]) -> None:
    source, steps = args["self"], zip(args["size"], args["stride"], strict=True)
    last = source.storage_offset() + sum((extent - 1) * stride for extent, stride in steps)
    inside = last < source.untyped_storage().nbytes() // source.element_size()
    _require(min((0, *args["size"], *args["stride"])) == 0, "an extent or a stride is negative")
    _require(inside or 0 in args["size"], "the view reaches beyond its storage")


_CHECKS: Mapping[str, Check] = {
    **dict.fromkeys(
        ["native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"], _one_for_each_channel
    ),
    **dict.fromkeys(["_native_batch_norm_legit_no_training", "_batch_norm_no_update"], _one_for_each_channel),
    **dict.fromkeys(["_batch_norm_impl_index", "native_group_norm"], _one_for_each_channel),
    **dict.fromkeys(["div", "divide", "floor_divide", "fmod", "remainder"], _quotient_fits),
    **dict.fromkeys(["_weight_norm", "_weight_norm_interface"], _one_gain_for_each_norm),
    **dict.fromkeys(["gcd", "lcm"], _magnitudes_fit),
    **dict.fromkeys(["ctc_loss", "_ctc_loss"], _labels_exist),
    **dict.fromkeys(["bincount", "one_hot"], _few_classes),
    **{
        f"max_pool{axes}d{suffix}": partial(_windows_meet_the_image, axes)
        for axes in (1, 2, 3)
        for suffix in ("", "_with_indices")
    },
    **dict.fromkeys(["_reshape_alias", "_reshape_alias_copy"], _stays_within_storage),
    "as_strided": partial(_stays_within_itself, False),
    **dict.fromkeys(["as_strided_copy", "as_strided_scatter"], partial(_stays_within_itself, True)),
    **{
        name.format(axes): partial(_indices_in_image, axes)
        for name in (
            "max_pool{}d_with_indices_backward",
            "adaptive_max_pool{}d_backward",
            "fractional_max_pool{}d_backward",
        )
        for axes in (2, 3)
    },
    **dict.fromkeys(["multi_margin_loss", "multilabel_margin_loss"], _has_a_batch),
    "_scaled_dot_product_flash_attention_for_cpu": _heads_pair_up,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _heads_pair_up,
    "linalg_matrix_sqrth": _positive_definite,
    "linalg_ldl_solve": _pivots_exist,
    "repeat_interleave": _few_repeats,
}


@cache
def check_of(name: str) -> Check | None:
    """For the operator with this stem: what raises InvalidProgram or NoReference, if it needs that."""
    return _modest_degree if "_polynomial_" in name else _CHECKS.get(name)
