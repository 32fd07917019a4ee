"""Operators that sample images at given places, and that choose among boxes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from ...._program import dtypes
from ...._program.operators import Tag
from ...contract import Trait
from .choices import not_finite, tolerate, tolerate_spread
from .indexing import in_range
from .registry import OnnxCall, claim, kernel, require, scalar, shaped, sized, vector
from .resize import cubic


def _reflected(at: np.ndarray, low: float, high: float) -> np.ndarray:
    span = high - low
    return low + (span - np.abs((at - low) % (2 * span) - span) if span else 0 * at)


def _grid_taps(call: OnnxCall, mode: str, at: np.ndarray, extent: int) -> list[tuple[np.ndarray, Any]]:
    """The places along one axis that each sample reads, with their weights."""
    outside = call.choice("padding_mode", "zeros", "border", "reflection")
    margin = 0 if call["align_corners"] else 0.5

    def bounded(at: np.ndarray) -> np.ndarray:
        folded = _reflected(at, -margin, extent - 1 + margin) if outside == "reflection" else at
        return folded if outside == "zeros" else np.clip(folded, 0, extent - 1)

    if mode == "cubic":
        inside = outside == "zeros" or ((at >= -margin) & (at <= extent - 1 + margin)).all()
        claim(inside or outside == "reflection", "whether a cubic sample or its taps are moved to the border")
        places = [np.floor(at) + step for step in (-1, 0, 1, 2)]
        taps = [(bounded(place), cubic(call, np.abs(place - at), -0.75)) for place in places]
    elif mode == "linear":
        at = bounded(at)
        taps = [(np.floor(at) + step, 1 - np.abs(np.floor(at) + step - at)) for step in (0, 1)]
    else:
        taps = [(np.rint(bounded(at)), np.ones_like(at))]
    return [(np.clip(p, 0, extent - 1).astype(np.intp), w * ((p >= 0) & (p < extent))) for p, w in taps]


@kernel("GridSample", parameters=(1,))
def grid_sample(call: OnnxCall, x: np.ndarray, grid: np.ndarray) -> Any:
    rank = x.ndim - 2
    require(rank == 2 or (rank > 0 and call.version >= 20), "the input has no such rank at this opset")
    require(grid.ndim == x.ndim and (len(grid), grid.shape[-1]) == (len(x), rank), "the grid does not fit")
    prefix = "bi" * (call.version < 20)
    mode = call.choice("mode", f"{prefix}linear", "nearest", f"{prefix}cubic").removeprefix("bi")
    claim(call.floats and math.prod(x.shape[2:]), "samples of integers or of an empty image")
    claim((np.abs(grid) < 1e4).all(), "samples that are far out or not finite")
    sized((*x.shape[:2], *grid.shape[1:-1]))
    held = min(call.dtype, str(call.types[1]), "float32", key=lambda t: dtypes.float_format(t).digits)
    call.host.rounds_to(held)
    axes, leaning = [], []
    for axis, extent in enumerate(x.shape[2:]):
        unit = (grid[..., rank - 1 - axis] + 1) / 2
        at = unit * (extent - 1) if call.flag("align_corners") else unit * extent - 0.5
        scale = np.abs(at) + extent
        leaning.append((at, 4 * dtypes.float_format(held).roundoff * scale, extent))
        axes.append(_grid_taps(call, mode, at if mode == "nearest" else call.jitter(at, held, scale), extent))
    call.sums(len(axes[0]) ** rank)

    def sample(x: np.ndarray, axes: Sequence[list[tuple[np.ndarray, Any]]]) -> np.ndarray:
        image, batch = np.moveaxis(x, 1, -1), np.arange(len(x)).reshape(-1, *[1] * rank)
        total = sum(
            image[(batch, *(place for place, _ in taps))]
            * np.prod([weight for _, weight in taps], 0)[..., None]
            for taps in product(*axes)
        )
        return np.moveaxis(np.asarray(total), -1, 1)

    def neighbours(x: np.ndarray) -> Iterator[np.ndarray]:
        """A coordinate that is within rounding of a boundary may fall to either side."""
        sides = [
            [_grid_taps(call, mode, at + lean * error, extent) for lean in (0, -1, 1)]
            for at, error, extent in leaning
        ]
        return (sample(x, each) for each in product(*sides))

    if mode == "nearest":
        call.allow(lambda: neighbours(x))
        call.leave_open(lambda: np.any([error >= 1 for _, error, _ in leaning], 0)[:, None])
    tolerate_spread(call, lambda: not_finite(x).any(tuple(range(2, x.ndim)), keepdims=True), x, neighbours)
    return sample(x, axes)


@kernel("AffineGrid", Trait.MATRIX)
def affine_grid(call: OnnxCall, theta: np.ndarray, size: np.ndarray) -> Any:
    extents = vector(size, "size")
    require(len(extents) in (4, 5), "size must have 4 or 5 items")
    rank, corners = len(extents) - 2, call.flag("align_corners")
    shaped(theta, (extents[0], rank, rank + 1), "theta")
    sized((extents[0], *extents[2:], rank))
    claim(min(extents[2:]) > corners, "a grid whose corners are one point")
    lines = [np.linspace(-1, 1, n) * (1 if corners else (n - 1) / n) for n in extents[2:]]
    # The function body steps along each line, so the error grows with its length.
    lines = [call.jitter(line, "float32", len(line)) for line in lines]
    call.host.rounds_to("float32")
    # A coordinate of 0 may be rounded to either side before it meets an infinity.
    tolerate(call, lambda: not_finite(theta).any(-1).reshape(-1, *[1] * rank, rank))
    points = np.meshgrid(*lines, indexing="ij")[::-1]
    return np.einsum("...k,nik->n...i", np.stack([*points, np.ones_like(points[0])], -1), theta)


def _bin_weights(call: OnnxCall, start: float, length: float, bins: int, extent: int) -> np.ndarray:
    """How much each bin of a region takes from each pixel along one axis."""
    exact = length / bins
    samples = call["sampling_ratio"] or math.ceil(exact)
    near = abs(exact - round(exact)) < 1e-5 * (abs(start) + length + 1)
    claim(call["sampling_ratio"] or not near or exact.is_integer(), "a count of samples within rounding")
    sized((bins, samples))
    at = start + (np.arange(bins * samples) + 0.5) * exact / max(samples, 1)
    claim(((at > -0.99) & (at < extent - 0.01)).all(), "samples beyond the image")
    at = np.clip(call.jitter(at, call.dtype, 2 * (abs(start) + length + 1)), 0, extent - 1)
    weights = np.maximum(1 - np.abs(at[:, None] - np.arange(extent)), 0)
    return np.asarray(weights.reshape(bins, samples, extent).sum(1) / max(samples, 1))


@kernel("RoiAlign", tags=Tag.RIGID, parameters=(1,))
def roi_align(call: OnnxCall, x: np.ndarray, rois: np.ndarray, images: np.ndarray) -> Any:
    require(x.ndim == 4 and images.ndim == 1 and (images >= 0).all(), "X or batch_indices is ill-formed")
    shaped(rois, (len(images), 4), "rois")
    bins = call["output_height"], call["output_width"]
    require(min(bins) > 0 and call["sampling_ratio"] >= 0, "the bins and samples must be positive")
    claim(call.choice("mode", "avg", "max") == "avg", "whether max is over samples or over their terms")
    claim(np.isfinite(rois).all() and (rois[:, 2:] >= rois[:, :2]).all(), "a region that is inside out")
    shifted = call.choice("coordinate_transformation_mode", "output_half_pixel", "half_pixel") == "half_pixel"
    shape = sized((len(rois), x.shape[1], *bins))
    images = in_range(images, len(x))
    weights = []
    for left, top, right, bottom in (rois * call["spatial_scale"] - 0.5 * shifted).tolist():
        rows = _bin_weights(call, top, max(bottom - top, 1.0 - shifted), bins[0], x.shape[2])
        columns = _bin_weights(call, left, max(right - left, 1.0 - shifted), bins[1], x.shape[3])
        call.sums(int(np.count_nonzero(rows[0]) * np.count_nonzero(columns[0])))
        weights.append((rows, columns))

    def sample(x: np.ndarray) -> np.ndarray:
        result = np.zeros(shape, x.dtype)
        for index, (image, (rows, columns)) in enumerate(zip(images, weights, strict=True)):
            result[index] = rows @ x[image] @ columns.T
        return result

    tolerate_spread(call, lambda: not_finite(x).any((2, 3), keepdims=True)[images], x, lambda x: [sample(x)])
    return sample(x)


def _survivors(low: np.ndarray, high: np.ndarray, order: np.ndarray, most: int, overlap: float) -> list[int]:
    areas = (high - low).prod(-1)
    kept: list[int] = []
    while len(order) and len(kept) < most:
        best, order = order[0], order[1:]
        kept.append(best)
        common = np.maximum(np.minimum(high[best], high[order]) - np.maximum(low[best], low[order]), 0).prod(
            -1
        )
        ratios = np.nan_to_num(common / (areas[best] + areas[order] - common))
        near = (np.abs(ratios - overlap) < 1e-6) & (ratios != np.float32(ratios)) & (common > 0)
        claim(not near.any(), "an overlap within rounding of the threshold")
        order = order[ratios <= overlap]
    return kept


@kernel("NonMaxSuppression", Trait.EXACT, Tag.RIGID | Tag.SIZED_BY_VALUES, parameters=(2, 3, 4))
def suppress(
    call: OnnxCall, boxes: np.ndarray, scores: np.ndarray, most: Any, overlap: Any, least: Any
) -> Any:
    require(scores.ndim == 3, "scores must have rank 3")
    shaped(boxes, (len(scores), scores.shape[2], 4), "boxes")
    most = 0 if most is None else int(scalar(most, "max_output_boxes_per_class"))
    overlap = 0.0 if overlap is None else float(scalar(overlap, "iou_threshold"))
    least = -np.inf if least is None else float(scalar(least, "score_threshold"))
    require(0 <= overlap <= 1, "iou_threshold must be in [0, 1]")
    measurable = (boxes == 0) | ((np.abs(boxes) > 1e-15) & (np.abs(boxes) < 1e15))
    claim(measurable.all() and np.isfinite(scores).all(), "areas or scores beyond float32")
    claim((scores != least).all(), "a score that equals the threshold")
    first, second = boxes[..., :2], boxes[..., 2:]
    if call.flag("center_point_box"):
        claim((second >= 0).all(), "a box of negative size")
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    selected: list[tuple[int, int, int]] = []
    settled = math.inf  # the rows before the first class with equal scores, which have no order
    for image, kind in np.ndindex(*scores.shape[:2]):
        row = scores[image, kind]
        order = np.argsort(-row, kind="stable")[: np.count_nonzero(row > least)]
        kept = _survivors(low[image], high[image], order, most, overlap)
        if len(np.unique(row[kept])) < len(kept) or np.isin(row[order], row[kept]).sum() > len(kept):
            settled = min(settled, len(selected))
        selected += [(image, kind, box) for box in kept]
    tolerate(
        call,
        lambda: np.arange(len(selected))[:, None] >= settled,
        lambda actual: (actual >= 0) & (actual < scores.shape),
    )
    return np.array(selected, np.int64).reshape(-1, 3)
