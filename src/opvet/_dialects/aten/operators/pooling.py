"""Poolings and their gradients."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch

from ...._errors import NoReference
from ...._program.operators import Tag
from ... import choices
from ...choices import Picker
from ...contract import Trait
from ..arrays import from_numpy
from ..calls import AtenCall, Tensors, as_array
from ..preconditions import require
from ..registry import Args, declare
from ..schema import signature

declare("avg_pool1d avg_pool2d avg_pool3d", Trait.SUMS, Tag.POOL, family="avg_pool")
declare("adaptive_avg_pool?d _adaptive_avg_pool?d", Trait.SUMS, Tag.POOL)
declare("*pool?d*_backward", Trait.SCATTERED)


def _ties_in_a_window(rank: int, call: AtenCall, picker: Picker) -> Tensors:
    """A pooling index may point at any of the equal maxima in its own window."""
    if len(call.results) != 2 or not call.used[1]:
        return {}
    source, (_, indices), named = call.args["self"], call.results, call.actual[1]
    if not indices.numel():
        return {}
    plane = source.flatten(-rank)

    def pooled(values: torch.Tensor, place: int = 0) -> torch.Tensor:
        args = {**call.args, "self": values.double().reshape(source.shape).contiguous()}
        for key in signature(call.node).writes:
            args[key] = torch.empty_like(args[key], dtype=torch.int64 if key == "indices" else torch.float64)
        result: torch.Tensor = signature(call.node).overload(**args)[place]
        return result

    if named is None:
        order = np.lexsort((Picker().ranks(plane.shape), as_array(plane)))
        first, last = (
            pooled(from_numpy(each).argsort(), 1) for each in (order, as_array(plane.argsort(stable=True)))
        )
        if torch.equal(first, last):
            return {}
        keys = picker.ranks(plane.shape)
        return {1: pooled(from_numpy(np.lexsort((-keys, as_array(plane)))).argsort(), 1)}
    allowed = (named >= 0) & (named < plane.shape[-1])
    named = named * allowed
    got, wanted = (as_array(plane.gather(-1, each.flatten(-rank))) for each in (named, indices))
    allowed &= from_numpy(choices.same(got, wanted)).reshape(named.shape)
    extents = source.shape[-rank:]
    steps = np.broadcast_to(call.arg("dilation") or 1, rank).tolist()
    places, named_places = (
        map(from_numpy, np.unravel_index(each, extents))
        for each in (np.arange(plane.shape[-1]), as_array(named))
    )
    for along, at, step in zip(places, named_places, steps, strict=True):
        low, high = -pooled(-along.expand_as(plane)), pooled(along.expand_as(plane))
        allowed &= (at >= low) & (at <= high) & ((at - low) % step == 0)
    return {1: torch.where(allowed, named, indices)}


def _windows_meet_the_image(axes: int, args: Args) -> None:
    """Refuse a window that holds only padding. Its index may point anywhere, and backward writes there."""
    if any(step > 1 for step in torch.as_tensor(args.get("dilation", 1)).flatten().tolist()):
        settings = {
            key: args[key]
            for key in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
            if key in args
        }
        pool = getattr(torch.ops.aten, f"max_pool{axes}d").default
        if pool(torch.zeros(1, *args["self"].shape[-axes:]), **settings).isinf().any():
            raise NoReference("a window holds only padding")


def _indices_in_image(axes: int, args: Args) -> None:
    image, gradient, indices = args["self"], args["grad_output"], args["indices"]
    agree = indices.shape == gradient.shape and indices.shape[:-axes] == image.shape[:-axes]
    require(agree, "the shapes of self, grad_output and indices do not agree")
    require(((indices >= 0) & (indices < image.shape[-axes:].numel())).all(), "an index lies outside self")
    if "dilation" in args and not _in_own_windows(axes, args):
        raise NoReference("an index lies outside its window, where only some kernels look for it")


def _in_own_windows(axes: int, args: Args) -> bool:
    """Whether a forward pass could have given these indices."""
    indices = as_array(args["indices"])
    settings = args["kernel_size"], args["stride"] or args["kernel_size"], args["padding"], args["dilation"]
    for place, window, size, stride, padding, step in zip(
        np.unravel_index(indices, args["self"].shape[-axes:]),
        np.indices(indices.shape[-axes:], sparse=True),
        *(np.broadcast_to(each, axes) for each in settings),
        strict=True,
    ):
        tap, between = np.divmod(place + padding - window * stride, step)
        if between.any() or (tap < 0).any() or (tap >= size).any():
            return False
    return True


for _axes in (1, 2, 3):
    _maximum = partial(declare, tags=Tag.POOL, choices=partial(_ties_in_a_window, _axes))
    _windows = partial(_windows_meet_the_image, _axes)
    _maximum(f"max_pool{_axes}d", Trait.EXACT, check=_windows, family="max_pool")
    _maximum(f"max_pool{_axes}d_with_indices", Trait.EXACT, check=_windows)
    _maximum(f"adaptive_max_pool{_axes}d", Trait.EXACT)
    if _axes > 1:
        _maximum(f"fractional_max_pool{_axes}d", tags=Tag.POOL | Tag.RIGID, fused=True)
        _pools = (
            f"max_pool{_axes}d_with_indices",
            f"adaptive_max_pool{_axes}d",
            f"fractional_max_pool{_axes}d",
        )
        for _pool in _pools:
            declare(f"{_pool}_backward", Trait.SCATTERED, check=partial(_indices_in_image, _axes))
