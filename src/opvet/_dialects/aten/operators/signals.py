"""Interpolation, sampling, Fourier transforms and their windows."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ...contract import Trait
from ..calls import AtenCall
from ..infinities import lost_images, spread_within
from ..kernels import integers_in_float64
from ..registry import Args, declare
from ..schema import AtenSignature

_NEAREST, _BICUBIC = 1, 2  # a sampler's `interpolation_mode`
_BORDER = 1  # its `padding_mode`
_CUBIC_TERM = 3  # the constant term in the weight of an outer tap
_ROUNDING = 2.0**-20  # of a transform in float32, beside its largest operand


def _interpolation_spread(call: AtenCall, cubic: bool = False) -> torch.Tensor:
    """A rounded coordinate gives an infinite neighbour some weight. In a cubic, it has either sign."""
    result, grid = call.results[0], call.args.get("grid")
    cubic = cubic or call.arg("interpolation_mode") == _BICUBIC
    given = {} if grid is None else {"grid": grid.nan_to_num(0, 0, 0)}
    nowhere: Any = False if grid is None else ~grid.isfinite().all(-1).unsqueeze(1)
    return spread_within(
        call,
        lost_images(call, result.dim() - 2, **given) | nowhere,
        lambda actual, skipped: (actual.isinf() & (cubic | ~result.isinf() | skipped)) | nowhere,
        **given,
    )


def _antialiased(declared: AtenSignature, args: Args) -> torch.Tensor:
    """The CPU's kernel repeats the first row if the result is one column. So compute that as a row."""
    result: torch.Tensor = declared.overload(**args)
    if result.shape[-1] != 1 or result.shape[-2] == 1:
        return result
    turned = {key: args[key].mT.contiguous() for key in ("self", "input", "out") if key in args}
    turned |= {key: args[key][::-1] for key in ("output_size", "scale_factors") if args.get(key)}
    if "scales_h" in declared.names:
        turned |= {"scales_h": args.get("scales_w"), "scales_w": args.get("scales_h")}
    row = declared.overload(**{**args, **turned})
    return result.copy_(row.mT) if "out" in args else row.mT.contiguous()


declare("upsample_nearest?d _upsample_nearest_exact?d", Trait.EXACT)
_linear = partial(declare, interpolates=True, spread=_interpolation_spread)
_cubic = partial(declare, interpolates=True, spread=partial(_interpolation_spread, cubic=True))
_linear("*upsample_*linear?d grid_sampler grid_sampler_?d")
_linear("_upsample_bilinear2d_aa", meaning=_antialiased)
_cubic("upsample_bicubic2d")
_cubic("_upsample_bicubic2d_aa _upsample_lanczos2d_aa", meaning=_antialiased)
declare("*upsample_*_backward", Trait.SCATTERED)
declare(
    "*upsample_*linear*_backward *upsample_bicubic*_backward grid_sampler_3d_backward",
    Trait.SCATTERED,
    interpolates=True,
)


def _cubic_terms(args: Args) -> torch.Tensor:
    """What cancels in an image's gradient: a cubic weight near 0 is a polynomial whose terms are not."""
    image = args["input"]
    if args["interpolation_mode"] != _BICUBIC or not image.numel():
        return torch.zeros_like(image)
    nearest = torch.ops.aten.grid_sampler_2d_backward(
        args["grad_output"].abs(),
        image,
        args["grid"],
        _NEAREST,
        args["padding_mode"] or _BORDER,
        args["align_corners"],
        (True, False),
    )[0]
    return _CUBIC_TERM * torch.nn.functional.max_pool2d(nearest, 5, 1, 2)


declare("grid_sampler_2d_backward", Trait.SCATTERED, interpolates=True, cancels=_cubic_terms)


def _lost(call: AtenCall) -> torch.Tensor:
    """Mask the elements that the CPU's transform carries a NaN or an infinity to."""
    lost = call.again(lambda operand: torch.where(operand.isfinite(), operand, torch.nan))[0]
    return torch.as_tensor(lost.isnan() | ~call.results[0].isfinite())


def _within_transforms(call: AtenCall, reach: torch.Tensor) -> torch.Tensor:
    """One part of a complex number may be lost, and not the other.

    Noise carries the NaN to the numbers beside it, and so does not show how far rounding moves those.
    """
    result = call.results[0]
    rounding = _ROUNDING * max(
        each.abs().nan_to_num(0, 0).max().item() for each in call.floats if each.numel()
    )

    def admits(actual: torch.Tensor, skipped: torch.Tensor) -> torch.Tensor:
        return (~result.isfinite() & ~actual.isfinite()) | ((actual - result).abs() <= rounding)

    return spread_within(call, reach, admits)


def _transform_spread(call: AtenCall, mixes: bool = True) -> torch.Tensor:
    """A NaN may reach the whole transform: the CPU's may skip a factor of 0 that another multiplies by."""
    result = call.results[0]
    reach = _lost(call)
    if mixes:
        axes = call.arg("dim")
        if axes is None:
            axes = tuple(range(-len(call.args.get("s") or result.shape), 0))
        reach = reach.any(axes, keepdim=True).expand_as(result)
    return _within_transforms(call, reach)


def _frames_spread(call: AtenCall) -> torch.Tensor:
    """Each frame of a short-time transform is a transform of its own."""
    result = call.results[0]
    reach = _lost(call).any(-2 if result.is_complex() else (-3, -1), keepdim=True).expand_as(result)
    return _within_transforms(call, reach)


def _overlaps_spread(call: AtenCall) -> torch.Tensor:
    """The inverse adds up frames, so a NaN may reach every sample that its frame overlaps."""
    frames = call.args["self"]
    lost = call.again(self=torch.where(frames.isfinite().all(-2, keepdim=True), frames, torch.nan))[0]
    return _within_transforms(call, ~lost.isfinite())


declare("fft_*", prepare=integers_in_float64, spread=_transform_spread)
declare("_fft_c2c _fft_c2r _fft_r2c", spread=_transform_spread)
declare("stft", spread=_frames_spread)
declare("istft", spread=_overlaps_spread)
declare("fft_fftshift fft_ifftshift", spread=partial(_transform_spread, mixes=False))
declare("hann_window hamming_window blackman_window bartlett_window", Trait.APPROXIMATED)
