"""Interpolation, sampling at a grid, and moves between channels and space."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..._program import Recipe, Ref
from ..draft import Draft
from ..form import BATCH, EVERY_DTYPE, FILTERED, FLOATS, MOVED, ORDINARY, Family, Form, Role
from .axes import spatial, spatial_roles

_BLENDED = replace(FILTERED, usual=(ORDINARY,))
_FACTORS = ((2, 2, 2), (1.5, 1.5, 1.5), (0.5, 0.5, 0.5), (1, 3, 0.75), (2, 0.6, 1.7), (1, 1, 2.5), (3, 4, 1))
_SHRINKING = ((0.3, 0.3, 0.3), (1, 0.01, 0.4), (1, 1, 1))
_SCALING = {"factors": _FACTORS + _SHRINKING, "by": ("sizes", "scales")}
_LONG = 256  # on a longer axis, the rounding of a float32 coordinate outweighs that of the data


def _scaled(draft: Draft) -> tuple[Ref, tuple[int, ...], tuple[float, ...], bool]:
    """The input, the result's extents, the factors, and whether an axis is long."""
    extents = spatial(draft)
    factors = draft["factors"][-len(extents) :]
    long = max(extents) > _LONG
    if long:
        factors = tuple(
            2 if n > _LONG else min(factor, 2) for n, factor in zip(extents, factors, strict=True)
        )
    factors = tuple(float(f) if n * f >= 1 else 1.25 / n for n, f in zip(extents, factors, strict=True))
    sizes = tuple(int(n * factor) for n, factor in zip(extents, factors, strict=True))
    draft.work = draft["batch"] * draft["channels"] * math.prod(sizes)
    return draft.operand("x", (draft["batch"], draft["channels"], *extents)), sizes, factors, long


def _upsample(draft: Draft) -> None:
    x, sizes, factors, long = _scaled(draft)
    by_sizes = draft["by"] == "sizes"
    corners = {"align_corners": draft["corners"] and not long} if "corners" in draft.point.settings else {}
    draft.call(
        input=x,
        output_size=sizes if by_sizes else None,
        **corners,
        scale_factors=None if by_sizes else factors,
    )


def _resize(draft: Draft) -> None:
    x, sizes, factors, long = _scaled(draft)
    args: dict[str, Any] = {"X": x, "roi": None}
    rank = len(sizes)
    with_axes = draft["with_axes"]
    if draft["by"] == "sizes":
        leading = () if with_axes else (draft["batch"], draft["channels"])
        args |= {"scales": None, "sizes": draft.literal("sizes", leading + sizes)}
        if with_axes and not long and draft["keep_aspect_ratio_policy"] and min(sizes) > 1:
            args["keep_aspect_ratio_policy"] = draft["keep_aspect_ratio_policy"]
    else:
        args["scales"] = draft.literal("scales", factors if with_axes else (1, 1, *factors), "float32")
    if with_axes:
        args["axes"] = tuple(range(2, 2 + rank))
    coordinates = draft["coordinates"]
    if coordinates and not (coordinates == "align_corners" and (long or min(sizes) == 1)):
        args["coordinate_transformation_mode"] = coordinates
    draft.call(**args, **draft.pick("mode", "nearest_mode", "antialias", "cubic_coeff_a", "exclude_outside"))


def _grid_sample(draft: Draft) -> None:
    x = draft.operand("x", (draft["batch"], draft["channels"], draft["height"], draft["width"]))
    reach = draft["reach"]
    grid = draft.given("grid", (draft["batch"], 2, draft["points"], 2), Recipe("uniform", 0, -reach, reach))
    mode, padding, corners = draft["mode"], draft["padding"], draft["corners"]
    if draft.aten:
        draft.call(input=x, grid=grid, interpolation_mode=mode, padding_mode=padding, align_corners=corners)
    else:
        names = ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[padding]
        draft.call(X=x, grid=grid, mode=names[0], padding_mode=names[1], align_corners=int(corners))


def _shuffle(draft: Draft) -> None:
    block, (height, width) = draft["block"], spatial(draft)
    to_space = draft.op in ("aten.pixel_shuffle", "DepthToSpace")
    channels = draft["channels"] * (block * block if to_space else 1)
    extents = (height, width) if to_space else (height * block, width * block)
    x = draft.operand("x", (draft["batch"], channels, *extents))
    if draft.aten:
        draft.call(self=x, **{"upscale_factor" if to_space else "downscale_factor": block})
    else:
        draft.call(input=x, blocksize=block, **draft.pick("mode"))


def _roles(rank: int) -> dict[str, Role]:
    return {**spatial_roles(rank, (2, 8)), "channels": Role((1, 4)), "batch": Role(BATCH.usual)}


def _forms() -> Iterator[Form]:
    cornered = _SCALING | {"corners": (False, True)}
    for rank, linear, share in ((2, "bilinear2d", 1.0), (1, "linear1d", 0.3), (3, "trilinear3d", 0.3)):
        roles = _roles(rank)
        yield Form(f"aten.upsample_nearest{rank}d.vec", _upsample, roles, _SCALING, weight=4 * share)
        yield Form(f"aten._upsample_nearest_exact{rank}d.vec", _upsample, roles, _SCALING, weight=share)
        yield Form(f"aten.upsample_{linear}.vec", _upsample, roles, cornered, data=_BLENDED, weight=5 * share)
    for op, weight in (
        ("upsample_bicubic2d", 2),
        ("_upsample_bilinear2d_aa", 1),
        ("_upsample_bicubic2d_aa", 0.5),
    ):
        yield Form(f"aten.{op}.vec", _upsample, _roles(2), cornered, data=_BLENDED, weight=weight)

    resizing = _SCALING | {
        "coordinates": (None, "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric"),
        "with_axes": (False, True),
        "keep_aspect_ratio_policy": (None, "not_larger", "not_smaller"),
    }
    nearest: dict[str, Any] = {
        "mode": ("nearest",),
        "nearest_mode": (None, "floor", "round_prefer_ceil", "ceil"),
    }
    linear_mode: dict[str, Any] = {"mode": ("linear",), "antialias": (None, 1)}
    cubic = {**linear_mode, "mode": ("cubic",), "cubic_coeff_a": (None, -0.5), "exclude_outside": (None, 1)}
    for rank, share in ((2, 1.0), (1, 0.25), (3, 0.25)):
        for own, dtypes, data, weight in (
            (nearest, ("float32", "float16", "uint8", "int32"), MOVED, 5),
            (linear_mode, FLOATS, _BLENDED, 5),
            *([(cubic, FLOATS, _BLENDED, 2)] if rank == 2 else []),
        ):
            name = f"{rank}d {own['mode'][0]}"
            yield Form(
                "Resize", _resize, _roles(rank), resizing | own, dtypes, data, weight * share, name=name
            )

    short = Role((2, 8), least=2, most=_LONG)
    grid_roles = _roles(2) | {"width": short, "height": short, "points": Role((3, 9))}
    grid = {"mode": (0, 1, 2), "padding": (0, 1, 2), "corners": (False, True), "reach": (1.3, 0.9, 3.5)}
    for op in ("aten.grid_sampler", "GridSample"):
        yield Form(op, _grid_sample, grid_roles, grid, ("float32", "float64"), _BLENDED, 2)
    blocks: dict[str, tuple[Any, ...]] = {"block": (2, 3, 1, 4)}
    for op in ("aten.pixel_shuffle", "aten.pixel_unshuffle", "SpaceToDepth"):
        yield Form(op, _shuffle, _roles(2), blocks, EVERY_DTYPE, weight=0.7)
    yield Form("DepthToSpace", _shuffle, _roles(2), blocks | {"mode": (None, "CRD")}, EVERY_DTYPE)


FAMILY = Family("resizing", tuple(_forms()), ("resize", "upsample", "interpolate"), backward_kernels=True)
