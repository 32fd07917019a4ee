"""Convolutions, plain and transposed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...._program.operators import Tag
from ... import named_extents
from ...contract import Trait
from .choices import not_finite, tolerate
from .matrices import PRODUCT, exactly
from .registry import OnnxCall, claim, kernel, require, shaped, sized, vector
from .windows import WindowAxis, geometry, halves, in_chunks, interior, padding, per_axis, unfold


def _check(call: OnnxCall, x: np.ndarray, w: np.ndarray) -> int:
    """The number of groups."""
    groups = int(call["group"])
    require(x.ndim == w.ndim >= 3, "the input and the weight must have one rank, 3 or more")
    require(call["kernel_shape"] in (None, w.shape[2:]), "kernel_shape is not the weight's")
    require(groups > 0 and len(w) % groups == 0, "group must divide the channels")
    claim(w.size, "a convolution without channels or taps")
    return groups


def _tolerate_non_finite(
    call: OnnxCall,
    x: np.ndarray,
    w: np.ndarray,
    bias: Any,
    apply: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> None:
    """Winograd and FFT kernels spread an infinity over its image, and a 0 may be multiplied or skipped."""

    def meetings(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return apply(left.astype(np.float64), right.astype(np.float64)) > 0

    def reach() -> Any:
        if np.isfinite(x).all() and np.isfinite(w).all():
            return False
        filters = meetings(np.ones(x.shape), not_finite(w)).any(tuple(range(2, x.ndim)), keepdims=True)
        return not_finite(x).any(tuple(range(1, x.ndim)), keepdims=True) | filters | not_finite(apply(x, w))

    def admits(actual: np.ndarray) -> Any:
        skipped = ~(meetings(not_finite(x), w != 0) | meetings(x != 0, not_finite(w)))
        rest = _biased(apply(*(np.nan_to_num(each, posinf=0, neginf=0) for each in (x, w))), bias)
        near = np.abs(actual - rest) <= np.abs(rest).max() / 64
        return not_finite(actual) | (skipped & near & not_finite(apply(x, w)))

    tolerate(call, reach, admits)


def _biased(result: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    if bias is not None:
        shaped(bias, result.shape[1:2], "the bias")
        result += bias.reshape(-1, *[1] * (result.ndim - 2))
    return result


@kernel(
    "Conv",
    PRODUCT | Trait.TRANSFORMED,
    Tag.CONVOLUTION,
    bias="B",
    roles=named_extents.convolution("X", "W", "group", False),
)
def convolve(call: OnnxCall, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    groups = _check(call, x, w)
    require(x.shape[1] == w.shape[1] * groups, f"{x.shape[1]} channels do not fit the weight {list(w.shape)}")
    axes = geometry(call, x.shape[2:], w.shape[2:])
    shape = sized((len(x), len(w), *(axis.count for axis in axes)))
    terms = math.prod(w.shape[1:])
    call.sums(terms)

    def product(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        filters = w.reshape(groups, -1, terms)
        parts = [
            filters @ part.reshape(len(x), groups, terms, math.prod(part.shape[x.ndim :]))
            for part in in_chunks(unfold(x, axes, 0))
        ]
        return (parts[0] if len(parts) == 1 else np.concatenate(parts, -1)).reshape(shape)

    _tolerate_non_finite(call, x, w, bias, product)
    return _biased(exactly(product, x, w, terms), bias)


def _transposed_geometry(call: OnnxCall, extents: tuple[int, ...], taps: tuple[int, ...]) -> list[WindowAxis]:
    """The windows over the result that a plain convolution would read."""
    rank = len(extents)
    claim(min(extents) > 0, "windows over an empty axis")
    mode, pads = padding(call, rank)
    strides, dilations = per_axis(call, "strides", rank, 1), per_axis(call, "dilations", rank, 1)
    extras = per_axis(call, "output_padding", rank, 0)
    wanted = call["output_shape"]
    if wanted is not None:
        claim(len(wanted) != rank + 2, "an output_shape with batch and channels")
        wanted = per_axis(call, "output_shape", rank, 1)
        claim(mode != "VALID", "output_shape with VALID padding")
    axes = []
    for index, (count, stride, dilation) in enumerate(zip(extents, strides, dilations, strict=True)):
        require(extras[index] < max(stride, dilation), "output_padding must be less than the stride")
        full = stride * (count - 1) + extras[index] + (taps[index] - 1) * dilation + 1
        before, after = pads[index], pads[index + rank]
        if wanted is not None or mode.startswith("SAME"):
            total = full - (wanted[index] if wanted else count * stride)
            claim(wanted or not extras[index], "output_padding with SAME padding")
            claim(total >= 0 or (wanted and total == -1 and mode == "NOTSET"), "padding that is negative")
            claim(
                call.version >= 11 or total < 0 or total % 2 == 0, "the side of odd padding before opset 11"
            )
            before, after = halves(total, mode) if total >= 0 else (0, total)
        require(full > before + after, "the padding leaves no result")
        axes.append(WindowAxis(full - before - after, taps[index], stride, dilation, before, after, count))
    return axes


def _fold(columns: np.ndarray, axes: list[WindowAxis]) -> np.ndarray:
    """Add up windows of shape (batch, channels, *taps, *windows) where they overlap."""
    rank = len(axes)
    extents = (axis.before + axis.extent + max(axis.after, 0) for axis in axes)
    result = np.zeros(sized((*columns.shape[:2], *extents)), columns.dtype)
    taps = [(axis.taps, axis.dilation) for axis in axes]
    windows = [(axis.count, axis.stride) for axis in axes]
    if math.prod(columns.shape[2 : 2 + rank]) > math.prod(columns.shape[2 + rank :]):  # loop over the fewer
        columns = np.moveaxis(columns, range(2, 2 + rank), range(2 + rank, 2 + 2 * rank))
        taps, windows = windows, taps
    for tap in np.ndindex(*columns.shape[2 : 2 + rank]):
        places = (
            slice(at * gap, at * gap + (count - 1) * step + 1, step)
            for at, (_, gap), (count, step) in zip(tap, taps, windows, strict=True)
        )
        result[(slice(None), slice(None), *places)] += columns[(slice(None), slice(None), *tap)]
    return result[interior(axes)]


@kernel(
    "ConvTranspose",
    PRODUCT | Trait.TRANSFORMED | Trait.STAGED,
    Tag.CONVOLUTION,
    bias="B",
    roles=named_extents.convolution("X", "W", "group", True),
)
def convolve_transposed(call: OnnxCall, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None) -> Any:
    groups = _check(call, x, w)
    require(x.shape[1] == len(w), f"{x.shape[1]} channels do not fit the weight {list(w.shape)}")
    axes = _transposed_geometry(call, x.shape[2:], w.shape[2:])
    depth = len(w) // groups
    call.sums(depth * math.prod(w.shape[2:]))
    shape = sized((len(x), w.shape[1] * groups, *w.shape[2:], *x.shape[2:]))

    def product(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        filters = w.reshape(groups, depth, -1).swapaxes(1, 2)
        columns = filters @ x.reshape(len(x), groups, depth, math.prod(x.shape[2:]))
        return _fold(columns.reshape(shape), axes)

    _tolerate_non_finite(call, x, w, bias, product)
    return _biased(product(x, w), bias)


@kernel("Col2Im", Trait.SUMS | Trait.STAGED)
def columns_to_image(call: OnnxCall, x: np.ndarray, image: np.ndarray, block: np.ndarray) -> Any:
    claim(call.dtype not in ("string", "bool"), f"a sum of {call.dtype}")
    axes = geometry(call, tuple(vector(image, "image_shape")), tuple(vector(block, "block_shape")))
    taps, counts = [axis.taps for axis in axes], [axis.count for axis in axes]
    fits = x.ndim == 3 and x.shape[1] % math.prod(taps) == 0 and x.shape[2] == math.prod(counts)
    require(fits, "the columns do not fit the image and the block")
    call.sums(math.prod(taps))
    return _fold(x.reshape(len(x), x.shape[1] // math.prod(taps), *taps, *counts), axes)
