"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any

import numpy as np

from ...._program import dtypes
from .choices import allow_readings, not_finite, tolerate, tolerate_spread
from .registry import OnnxCall, axes_of, claim, kernel, power_of_two, require, sized, vector

_TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize")
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_COORDINATE_ERROR = 8 * 2.0**-24  # runtimes compute coordinates in float32


@dataclass(frozen=True)
class _Scaling:
    """How one axis is resized."""

    axis: int
    extent: int
    count: int
    scale: float
    length: float  # of the result, for aligning corners
    start: float
    end: float
    transform: str
    rounding: str
    lean: int = 0  # the side to which a coordinate that is within rounding of a boundary falls

    def coordinates(self) -> tuple[np.ndarray, bool]:
        """Where each result lies in the input, and whether float32 computes that exactly."""
        at, last = np.arange(self.count, dtype=np.float64), self.extent - 1
        small = max(self.extent, self.count) < 1 << 21
        if self.transform == "tf_crop_and_resize":
            if self.count == 1:
                return at + 0.5 * (self.start + self.end) * last, False
            return self.start * last + at * (self.end - self.start) * last / (self.length - 1), False
        if self.transform == "align_corners":
            step = last / (self.length - 1) if self.count > 1 else 0.0
            return at * step, small and (not step or power_of_two(step))
        exact = small and power_of_two(self.scale)
        if self.transform == "asymmetric":
            return at / self.scale, exact
        if self.transform == "tf_half_pixel_for_nn":
            return (at + 0.5) / self.scale, exact
        if self.transform == "pytorch_half_pixel" and self.count == 1:
            return at, True
        offset = 0.0
        if self.transform == "half_pixel_symmetric":
            offset = self.extent / 2 * (1 - self.count / (self.extent * self.scale))
        return offset + (at + 0.5) / self.scale - 0.5, exact and not offset

    def leaning(self) -> np.ndarray:
        at, exact = self.coordinates()
        if exact:
            return at
        snapped = np.round(at * 2) / 2
        at = np.where(np.abs(at - snapped) < 1e-9, snapped, at)
        return np.asarray(at + self.lean * _COORDINATE_ERROR * self.error_scale(at))

    def error_scale(self, at: np.ndarray) -> np.ndarray:
        """The size of the numbers that a coordinate is computed from."""
        whole_axis = self.transform in ("tf_crop_and_resize", "half_pixel_symmetric")
        return np.asarray(np.abs(at) + (self.extent if whole_axis else "half_pixel" in self.transform))


def _counts(call: OnnxCall, extents: list[int], scales: Any, sizes: Any) -> list[tuple[int, float]]:
    """The extent of the result and the scale, for each axis that is named."""
    require((scales is None) != (sizes is None), "give either scales or sizes")
    given = vector(sizes if scales is None else scales, "scales or sizes")
    require(len(given) == len(extents), "there must be a scale or size for each axis")
    policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if scales is not None:
        require(all(0 < scale < math.inf for scale in given), "a scale must be positive")
        require(call.node.op == "Resize" or min(given) >= 1, "Upsample cannot shrink")
        claim(policy == "stretch", "keep_aspect_ratio_policy with scales")
        counts = [math.floor(extent * scale) for extent, scale in zip(extents, given, strict=True)]
        single = np.floor(np.array(extents, np.float32) * np.array(given, np.float32))
        claim(single.tolist() == counts, "an extent that is within rounding of a whole number")
        return list(zip(counts, given, strict=True))
    require(min(given) >= 0, "a size is negative")
    claim(all(extents), "resizing an empty axis")
    ratios = [size / extent for size, extent in zip(given, extents, strict=True)]
    if policy == "stretch":
        return list(zip(given, ratios, strict=True))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    lengths = [scale * extent + 0.5 for extent in extents]
    near = any(abs(length - round(length)) < length * _COORDINATE_ERROR for length in lengths)
    claim(not near or (scale * 1024).is_integer(), "an extent that is within rounding of a half")
    return [(math.floor(length), scale) for length in lengths]


def _scalings(call: OnnxCall, x: np.ndarray, roi: Any, scales: Any, sizes: Any) -> list[_Scaling]:
    require(x.ndim, "the input is a scalar")
    axes = axes_of(range(x.ndim) if call["axes"] is None else call["axes"], x.ndim)
    require(axes, "axes is empty")
    transform, rounding = "asymmetric", "floor"
    if call.version >= 11:
        extra = ["tf_half_pixel_for_nn"] * (call.version < 13) + ["half_pixel_symmetric"] * (
            call.version >= 19
        )
        transform = call.choice("coordinate_transformation_mode", *_TRANSFORMS, *extra)
        rounding = call.choice("nearest_mode", *_ROUNDINGS)
    bounds = [0.0] * len(axes) + [1.0] * len(axes)
    if transform == "tf_crop_and_resize":
        require(roi is not None and roi.shape == (len(bounds),), "roi must have two bounds for each axis")
        claim(np.isfinite(roi).all(), "a roi that is not finite")
        claim(scales is None or roi.tolist() == bounds, "whether roi changes the extents that scales give")
        bounds = roi.tolist()
    extents = [x.shape[axis] for axis in axes]
    counts = _counts(call, extents, scales, sizes)
    return [
        _Scaling(axis, extent, count, scale, count, start, end, transform, rounding)
        for axis, extent, (count, scale), start, end in zip(
            axes, extents, counts, bounds, bounds[len(axes) :], strict=False
        )
        if (count, scale, start, end) != (extent, 1, 0, 1) or transform == "tf_half_pixel_for_nn"
    ]


def cubic(call: OnnxCall, distance: np.ndarray, a: float) -> np.ndarray:
    """The weight of a tap at this distance from the sample."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    # The terms of these polynomials cancel, so their error is not relative to the weight.
    weights = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
    return call.jitter(weights, "float32", 16.0 * (distance < 2))


def _interpolate(call: OnnxCall, x: np.ndarray, scaling: _Scaling) -> np.ndarray:
    at, exact = scaling.coordinates()
    at = call.jitter(at, "float32", 2 * scaling.error_scale(at), exact)
    squeeze = min(scaling.scale, 1) if call.flag("antialias") else 1
    reach = math.ceil((1 if call["mode"] == "linear" else 2) / squeeze)
    sized((scaling.count, 2 * reach))
    taps = np.floor(at)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(taps - at[:, None]) * squeeze
    linear = call["mode"] == "linear"
    weights = np.maximum(1 - distance, 0) if linear else cubic(call, distance, call["cubic_coeff_a"])
    if call.flag("exclude_outside"):
        weights = weights * ((taps >= 0) & (taps < scaling.extent))
    if call["exclude_outside"] or call["antialias"]:
        total = weights.sum(1, keepdims=True)
        weights = weights / np.where(total == 0, 1, total)
    call.sums(2 * reach)
    places = np.clip(taps, 0, scaling.extent - 1).astype(np.intp)
    columns = weights.T.reshape(2 * reach, scaling.count, *[1] * (x.ndim - scaling.axis - 1))
    return np.asarray(sum(np.take(x, p, scaling.axis) * w for p, w in zip(places.T, columns, strict=True)))


def _resized(call: OnnxCall, x: np.ndarray, scalings: list[_Scaling]) -> np.ndarray:
    outside: Any = False
    for scaling in sorted(scalings, key=lambda scaling: scaling.scale):
        at = scaling.leaning()
        if call["mode"] == "nearest":
            places = np.clip(_ROUNDINGS[scaling.rounding](at), 0, scaling.extent - 1)
            x = np.take(x, places.astype(np.intp), scaling.axis)
        else:
            x = _interpolate(call, x, scaling)
        if scaling.transform == "tf_crop_and_resize":
            beyond = (at < 0) | (at > scaling.extent - 1)
            outside = outside | beyond.reshape(-1, *[1] * (x.ndim - scaling.axis - 1))
    return np.where(outside, call["extrapolation_value"], x) if np.any(outside) else x


def _readings(call: OnnxCall, scalings: list[_Scaling]) -> Iterator[list[list[_Scaling]]]:
    """The ways in which the specification can be read, and for each those in which coordinates may round."""
    readings = [
        scalings,
        # Earlier releases of ONNX's tests aligned the corners of a fractional length.
        [replace(s, length=s.extent * s.scale) for s in scalings],
        # The text defines the scale as the ratio of the extents, and ONNX's tests use the one given.
        [replace(s, scale=s.count / s.extent) for s in scalings],
    ]
    if call.version < 11:  # no transformation is stated at all
        readings += [[replace(s, rounding="ceil" if s.scale < 1 else "floor") for s in scalings]]
        readings += [[replace(s, transform="half_pixel", rounding="round_prefer_floor") for s in scalings]]
    steps = call["mode"] == "nearest" or call["coordinate_transformation_mode"] == "tf_crop_and_resize"
    for reading in dict.fromkeys(map(tuple, readings)):
        sides = [(0, -1, 1) if steps and not s.coordinates()[1] else (0,) for s in reading]
        yield [
            [replace(s, lean=lean) for s, lean in zip(reading, leans, strict=True)]
            for leans in product(*sides)
        ]


@kernel("Resize Upsample", parameters=(1, 2), contested=True, sized_by_settings=True)
def resize(call: OnnxCall, x: np.ndarray, roi: Any = None, scales: Any = None, sizes: Any = None) -> Any:
    if call.version < 11:
        roi, scales = None, np.array(call["scales"]) if roi is None else roi
    roi, scales, sizes = (
        None if given is None or not given.size else given for given in (roi, scales, sizes)
    )
    mode = call.choice("mode", "nearest", "linear", *["cubic"] * (call.version >= 11))
    claim(mode != "nearest" or not (call["antialias"] or call["exclude_outside"]), "a filter in nearest mode")
    scalings = _scalings(call, x, roi, scales, sizes)
    counts = {scaling.axis: scaling.count for scaling in scalings}
    shape = sized(counts.get(axis, extent) for axis, extent in enumerate(x.shape))
    if not math.prod(shape):
        return np.zeros(shape, x.dtype)

    def readings(x: np.ndarray) -> list[list[np.ndarray]]:
        return [[_resized(call, x, each) for each in reading] for reading in _readings(call, scalings)]

    if mode == "nearest":
        allow_readings(call, lambda: readings(x))
        return _resized(call, x, scalings)
    claim(call.dtype not in ("bool", "string"), f"how {call.dtype} is interpolated")
    if call.floats:
        call.host.rounds_to("float32")
        image = tuple(axis for axis in range(x.ndim) if axis in counts or axis >= 2 or x.ndim < 4)
        tolerate_spread(
            call, lambda: not_finite(x).any(image, keepdims=True), x, lambda x: chain(*readings(x))
        )
        allow_readings(call, lambda: readings(x))
        return _resized(call, call.computed_in(x, "float32"), scalings)
    low, high = dtypes.integer_range(call.dtype)
    wide = x.astype(np.float64)
    real = _resized(call, wide, scalings)
    call.leave_open(lambda: (real < low) | (real > high))
    tolerate(  # runtimes interpolate in float32
        call,
        lambda: np.abs(wide).max() > 2**20,
        lambda actual: np.any(
            [np.abs(actual - each) <= np.abs(wide).max() * 2.0**-12 for each in chain(*readings(wide))], 0
        ),
    )
    allow_readings(  # nothing says how the result is rounded
        call,
        lambda: (
            [np.clip(np.rint(each) + step, low, high) for each in reading for step in (0, -1, 1)]
            for reading in readings(wide)
        ),
    )
    return np.clip(np.rint(real), low, high)
