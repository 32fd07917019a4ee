"""Fourier transforms and their windows."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...._program import dtypes
from ...contract import Trait
from .choices import not_finite, tolerate
from .registry import OnnxCall, Typed, axis_of, claim, kernel, require, scalar, shaped, sized

_WINDOWS = {
    "HannWindow": (0.5, 0.5),
    "HammingWindow": (25 / 46, 21 / 46),
    "BlackmanWindow": (0.42, 0.5, 0.08),
}


def _complex(x: np.ndarray) -> np.ndarray:
    require(x.ndim >= 2 and x.shape[-1] in (1, 2), "the last axis must hold 1 or 2 parts")
    claim(x.size, "the transform of nothing")
    return np.asarray(x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0])


def _parts(call: OnnxCall, spectrum: np.ndarray, axis: int, length: int) -> np.ndarray:
    """A transform's error is spread over all its bins, whatever the size of each."""
    call.sums(length)
    parts = np.stack([spectrum.real, spectrum.imag], -1) if np.iscomplexobj(spectrum) else spectrum[..., None]
    size = np.sqrt(np.mean(np.abs(spectrum) ** 2, axis, keepdims=True))[..., None]
    form = dtypes.float_format(call.dtype)
    tiny = (size < form.smallest_normal * length) & (parts != 0).any((axis, -1), keepdims=True)
    tolerate(call, lambda: tiny, lambda actual: np.abs(actual) <= form.smallest_normal * length**2)
    # A factor of 0 on an infinity or a NaN may be multiplied or skipped.
    tolerate(
        call, lambda: ~(size * length < form.largest), lambda actual: not_finite(actual) | not_finite(parts)
    )
    return call.jitter(parts, call.working_dtype, 4 * size * np.log2(2 * length))


@kernel("DFT", fused=True)
def fourier_transform(call: OnnxCall, x: np.ndarray, length: Any, axis: Any = None) -> Any:
    signal = _complex(x)
    along = axis_of(call.attributes.get("axis", -2) if axis is None else int(scalar(axis, "axis")), x.ndim)
    require(along < x.ndim - 1, "the last axis holds the parts of a number")
    inverse, onesided = call.flag("inverse"), call.flag("onesided")
    require(not onesided or x.shape[-1] == 1 + inverse, "a one-sided transform is from real, or back to real")
    usual = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    points = usual if length is None else int(scalar(length, "dft_length"))
    require(points > 0, "dft_length must be positive")
    claim(not (inverse and onesided) or points // 2 + 1 == x.shape[along], "how half a spectrum is resized")
    sized((x.size // x.shape[along], points))
    transforms: Any = ((np.fft.fft, np.fft.rfft), (np.fft.ifft, np.fft.irfft))
    return _parts(call, transforms[inverse][onesided](signal, points, along), along, points)


@kernel("STFT", fused=True)
def short_time_transform(call: OnnxCall, x: np.ndarray, step: np.ndarray, window: Any, length: Any) -> Any:
    x = x[..., None] if x.ndim == 2 else x  # PyTorch's exporter leaves a real signal's last axis out
    signal, onesided, hop = _complex(x), call.flag("onesided"), int(scalar(step, "frame_step"))
    require(
        x.ndim == 3 and not (onesided and x.shape[2] == 2),
        "the signal must have rank 3, and be real if one-sided",
    )
    points = x.shape[1] if window is None else window.size
    points = points if length is None else int(scalar(length, "frame_length"))
    shaped(window, (points,), "window")
    require(hop > 0 and 0 < points <= x.shape[1], "the frames do not fit the signal")
    frames = sliding_window_view(signal, points, 1)[:, ::hop]
    sized(frames.shape)
    transform: Any = np.fft.rfft if onesided else np.fft.fft
    return _parts(call, transform(frames * (1 if window is None else window)), 2, points)


@kernel(" ".join(_WINDOWS), Trait.APPROXIMATED)
def window(call: OnnxCall, size: np.ndarray) -> Typed:
    (length,), dtype = sized([int(scalar(size, "size"))]), call.named_type("output_datatype") or "float32"
    period = length - (not call.flag("periodic"))
    claim(period > 0 and dtypes.is_float(dtype), "a window of integers, or without a period")
    factors = _WINDOWS[call.node.op] if call["alpha"] is None else (call["alpha"], call["beta"])
    angles = 2 * np.pi * np.arange(length) / period
    values = sum((-1) ** k * factor * np.cos(k * angles) for k, factor in enumerate(factors))
    call.host.rounds_to("float32")  # the function bodies compute in it, with constants of six digits
    return Typed(call.jitter(np.asarray(values), "float32", 16), dtype)
