"""The geometry of sliding windows, which convolutions and pools share."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .registry import OnnxCall, claim, require, sized

_CHUNK = 1 << 22  # elements of unfolded windows held at once


@dataclass(frozen=True)
class WindowAxis:
    """Windows along one spatial axis."""

    extent: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    count: int

    def positions(self) -> np.ndarray:
        """The input position under each tap of each window; in the padding it is out of range."""
        starts = np.arange(self.count) * self.stride - self.before
        return starts[:, None] + np.arange(self.taps) * self.dilation

    def covered(self, low: int, high: int) -> np.ndarray:
        """How many taps of each window lie at positions from `low` up to `high`."""
        starts = np.arange(self.count) * self.stride - self.before
        first = np.maximum(-((starts - low) // self.dilation), 0)
        return np.maximum(np.minimum(-((starts - high) // self.dilation), self.taps) - first, 0)


def per_axis(call: OnnxCall, name: str, rank: int, default: int) -> tuple[int, ...]:
    """An attribute with `rank` items, none of which is below its default."""
    values = call[name]
    if values is None:
        return (default,) * rank
    require(
        len(values) == rank and min(values) >= default, f"{name} must be {rank} numbers from {default} up"
    )
    return tuple(values)


def padding(call: OnnxCall, rank: int) -> tuple[str, tuple[int, ...]]:
    mode = call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    pads = per_axis(call, "pads", 2 * rank, 0)
    require(mode == "NOTSET" or not any(pads), "pads cannot be used with auto_pad")
    claim(not mode.startswith("SAME") or call["pads"] is None, "pads beside auto_pad")
    return mode, pads


def halves(total: int, mode: str) -> tuple[int, int]:
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return before, total - before


def geometry(call: OnnxCall, extents: tuple[int, ...], taps: tuple[int, ...]) -> list[WindowAxis]:
    rank = len(extents)
    require(rank and len(taps) == rank and min(taps) > 0, "the kernel does not fit the input's rank")
    claim(min(extents) > 0, "windows over an empty axis")
    mode, pads = padding(call, rank)
    strides, dilations = per_axis(call, "strides", rank, 1), per_axis(call, "dilations", rank, 1)
    ceil = call.flag("ceil_mode")
    axes = []
    for index, (extent, stride, dilation) in enumerate(zip(extents, strides, dilations, strict=True)):
        span = (taps[index] - 1) * dilation + 1
        before, after = pads[index], pads[index + rank]
        if mode.startswith("SAME"):
            count = -(-extent // stride)
            total = (count - 1) * stride + span - extent
            # The pools' formula lets the padding be negative, and runtimes read that in both ways.
            claim(total >= 0 or "Conv" in call.node.op, "SAME padding that is negative")
            before, after = halves(max(total, 0), mode)
        else:
            room = extent + before + after - span
            require(room >= 0 or (ceil and room > -stride), "the kernel is larger than the padded input")
            claim(room >= 0, "a kernel larger than the padded input")
            count = (-(-room // stride) if ceil else room // stride) + 1
            claim(not ceil or mode == "NOTSET" or room % stride == 0, "ceil_mode with VALID padding")
            if ceil and (count - 1) * stride >= extent + before:
                count -= 1
                settled = call.version >= 22 and (count - 1) * stride < extent + before
                claim(settled, "whether a window may start in the padding")
        axes.append(WindowAxis(extent, taps[index], stride, dilation, before, after, count))
    return axes


def interior(axes: list[WindowAxis]) -> tuple[Any, ...]:
    """The index that takes the padding off."""
    return (..., *(slice(axis.before, axis.before + axis.extent) for axis in axes))


def unfold(x: np.ndarray, axes: list[WindowAxis], fill: Any) -> np.ndarray:
    """A view of shape (batch, channels, *taps, *windows)."""
    reach = [(axis.count - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1 for axis in axes]
    needed = [max(end, axis.before + axis.extent) for end, axis in zip(reach, axes, strict=True)]
    if tuple(needed) != x.shape[2:]:
        padded = np.full(sized((*x.shape[:2], *needed)), fill, x.dtype)
        padded[interior(axes)] = x
        x = padded
    steps = list(zip(x.strides[2:], axes, strict=True))
    return as_strided(
        x,
        (*x.shape[:2], *(axis.taps for axis in axes), *(axis.count for axis in axes)),
        (*x.strides[:2], *(s * axis.dilation for s, axis in steps), *(s * axis.stride for s, axis in steps)),
        writeable=False,
    )


def in_chunks(windows: np.ndarray) -> Iterator[np.ndarray]:
    """Unfolded windows, cut along their first axis into parts that are small enough to copy."""
    axis = 2 + (windows.ndim - 2) // 2
    count = windows.shape[axis]
    rows = max(_CHUNK * count // max(math.prod(windows.shape), 1), 1)
    for start in range(0, count, rows):
        yield windows[(slice(None),) * axis + (slice(start, start + rows),)]
