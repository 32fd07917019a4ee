"""Operators that make, reshape, join and cut tensors."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any

import numpy as np

from ...._program import dtypes
from ...._program.operators import Tag
from ...contract import Trait
from .. import reading
from .registry import (
    OnnxCall,
    Typed,
    axes_of,
    axis_of,
    broadcast,
    claim,
    kernel,
    require,
    scalar,
    sized,
    vector,
)


def mover(ops: str, tags: Tag = Tag.NONE, **fields: Any) -> Any:
    """As `kernel`, for operators that do no arithmetic."""
    return kernel(ops, Trait.EXACT, tags, moves=True, **fields)


def blank(values: np.ndarray) -> np.ndarray:
    """The zero of a tensor's type."""
    return np.full((), "" if values.dtype == object else 0, values.dtype)


def _typed(values: np.ndarray) -> Typed:
    return Typed(values, dtypes.name_of(values.dtype))


@mover("Identity", passes_indices=True, keeps_table=True)
def identity(call: OnnxCall, x: Any) -> Typed:
    return Typed(x, call.dtype)


@mover("Dropout", Tag.RANDOM_IN_TRAINING)
def dropout(call: OnnxCall, x: np.ndarray, ratio: Any = None, training: Any = None) -> Any:
    rate = 0.5 if ratio is None else float(scalar(ratio, "ratio"))
    require(0 <= call.attributes.get("ratio", rate) < 1, "ratio must be in [0, 1)")
    claim(training is None or not scalar(training, "training_mode") or rate == 0, "a random result")
    if call.version < 12:
        call.leave_open(lambda: True, 1)
    return [x, np.ones(x.shape, bool)]


@mover("Constant")
def constant(call: OnnxCall) -> Typed:
    require(len(call.attributes) == 1, "exactly one value must be given")
    return _typed(reading.constant_value(*next(iter(call.attributes.items()))))


@mover("ConstantOfShape", settings=("input",))
def constant_of_shape(call: OnnxCall, shape: np.ndarray) -> Typed:
    value = (
        np.zeros(1, np.float32) if call["value"] is None else reading.constant_value("value", call["value"])
    )
    return _typed(np.full(sized(vector(shape, "the shape")), scalar(value, "value")))


@mover("EyeLike", bound_to_width=True)
def eye_like(call: OnnxCall, x: np.ndarray) -> Typed:
    require(x.ndim == 2, "the input must have rank 2")
    return Typed(np.eye(x.shape[0], x.shape[1], call["k"], np.int8), call.named_type("dtype") or call.dtype)


@kernel("Range", tags=Tag.SIZED_BY_VALUES, parameters=(0, 1, 2))
def arange(call: OnnxCall, *operands: np.ndarray) -> Any:
    start, limit, delta = (scalar(operand, "each input").item() for operand in operands)
    require(delta != 0 and all(map(math.isfinite, (start, limit, delta))), "the range has no end")
    if not call.floats:
        (count,) = sized([max(-((start - limit) // delta), 0)])
        return start + np.arange(count) * delta
    (count,) = sized([max(math.ceil((limit - start) / delta), 0)])
    for held in dict.fromkeys((call.dtype, "float64" if call.dtype == "float64" else "float32")):
        span = dtypes.convert(np.asarray(limit - start), held)
        for steps in (span / dtypes.convert(np.asarray(delta), held), float(span) / delta):
            claim(max(math.ceil(steps), 0) == count, "the length of a range that ends within rounding")
    index = np.arange(count)
    # The function body adds `delta` again and again, so the error grows with the index.
    whole = all(float(value * 256).is_integer() for value in (start, delta))
    return call.jitter(
        start + index * delta, call.dtype, (abs(start) + index * abs(delta)) * (1 if whole else index)
    )


@mover("Shape", Tag.READS_SHAPE)
def shape_of(call: OnnxCall, x: np.ndarray) -> Any:
    return np.array(x.shape[call["start"] : call["end"]], np.int64)


@mover("Size", Tag.READS_SHAPE)
def size_of(call: OnnxCall, x: np.ndarray) -> Any:
    return x.size


@mover("Reshape", passes_indices=True)
def reshape(call: OnnxCall, x: np.ndarray, shape: np.ndarray) -> Any:
    extents = vector(shape, "shape")
    require(extents.count(-1) <= 1 and min(extents, default=0) >= -1, "only one extent may be -1")
    if not call.flag("allowzero"):
        require(0 not in extents[x.ndim :], "an extent of 0 has no input extent to copy")
        extents = [extent or x.shape[axis] for axis, extent in enumerate(extents)]
    known = math.prod(extent for extent in extents if extent != -1)
    fits = known and x.size % known == 0 if -1 in extents else known == x.size
    require(fits, f"cannot reshape {list(x.shape)} to {extents}")
    return x.reshape(extents)


def _claim_axes(call: OnnxCall, axes: list[int]) -> None:
    claim(call.version >= 11 or min(axes, default=0) >= 0, "a negative axis before opset 11")


@mover("Flatten", passes_indices=True)
def flatten(call: OnnxCall, x: np.ndarray) -> Any:
    axis = call["axis"]
    require(-x.ndim <= axis <= x.ndim, f"axis {axis} is out of range for rank {x.ndim}")
    _claim_axes(call, [axis])
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@mover("Squeeze", passes_indices=True)
def squeeze(call: OnnxCall, x: np.ndarray, axes: Any = None) -> Any:
    axes = call["axes"] if axes is None else axes
    if axes is None:
        return x.squeeze()
    listed = vector(axes, "axes")
    _claim_axes(call, listed)
    claim(listed or 1 not in x.shape, "an empty list of axes")
    chosen = axes_of(listed, x.ndim)
    require(all(x.shape[axis] == 1 for axis in chosen), "only an extent of 1 can be squeezed")
    return x.squeeze(chosen)


@mover("Unsqueeze", passes_indices=True, axes_of_result=True)
def unsqueeze(call: OnnxCall, x: np.ndarray, axes: Any = None) -> Any:
    listed = vector(call["axes"] if axes is None else np.atleast_1d(axes), "axes")
    _claim_axes(call, listed)
    return np.expand_dims(x, axes_of(listed, x.ndim + len(listed)))


@mover("Transpose", Tag.MOVES, passes_indices=True)
def transpose(call: OnnxCall, x: np.ndarray) -> Any:
    order = call["perm"]
    require(order is None or sorted(order) == list(range(x.ndim)), "perm is no permutation of the axes")
    return x.transpose(order).copy()


@mover("Expand", Tag.MOVES, passes_indices=True)
def expand(call: OnnxCall, x: np.ndarray, shape: np.ndarray) -> Any:
    return np.broadcast_to(x, sized(broadcast(x.shape, tuple(vector(shape, "shape"))))).copy()


@mover("Tile", Tag.MOVES, passes_indices=True)
def tile(call: OnnxCall, x: np.ndarray, repeats: np.ndarray) -> Any:
    counts = vector(repeats, "repeats")
    require(len(counts) == x.ndim and min(counts, default=0) >= 0, "repeats must have a count for each axis")
    sized(extent * count for extent, count in zip(x.shape, counts, strict=True))
    return np.tile(x, counts)


def alike(*arrays: np.ndarray) -> list[np.ndarray]:
    """Operands of one ONNX type in one NumPy type: a float may be held wider than it is declared."""
    return list(arrays if len({array.dtype for array in arrays}) == 1 else map(dtypes.widen, arrays))


def join(parts: Any, axis: int) -> np.ndarray:
    axis = axis_of(axis, parts[0].ndim)
    rests = {(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    require(len(rests) == 1, f"the shapes {[list(part.shape) for part in parts[:8]]} differ off the axis")
    sized([sum(part.size for part in parts)])
    return np.concatenate(alike(*parts), axis)


@mover("Concat", Tag.MOVES, passes_indices=True, joins=True)
def concat(call: OnnxCall, *parts: np.ndarray) -> Any:
    return join(parts, call["axis"])


def pieces(x: np.ndarray, lengths: list[int], axis: int) -> list[np.ndarray]:
    fits = min(lengths, default=0) >= 0 and sum(lengths) == x.shape[axis]
    require(fits, f"cannot split an extent of {x.shape[axis]} into {lengths[:8]}")
    return np.split(x, list(accumulate(lengths[:-1])), axis)


@mover("Split", passes_indices=True)
def split(call: OnnxCall, x: np.ndarray, lengths: Any = None) -> Any:
    axis, count = axis_of(call["axis"], x.ndim), len(call.node.outputs)
    lengths = call["split"] if lengths is None else lengths
    if call.version >= 18:
        require((lengths is None) != (call["num_outputs"] is None), "give either split or num_outputs")
        require(call["num_outputs"] in (None, count), "num_outputs is not the number of outputs")
    if lengths is None:
        extent = x.shape[axis]
        each = -(-extent // count)
        require(call.version >= 18 or extent % count == 0, "the extent does not split evenly")
        claim(each * (count - 1) < extent or not extent, "a split that leaves nothing for the last part")
        lengths = [each] * (count - 1) + [extent - each * (count - 1)]
    lengths = vector(lengths, "split")
    require(len(lengths) == count, "split must have a length for each output")
    return pieces(x, lengths, axis)


@mover("Slice", Tag.MOVES, passes_indices=True)
def cut(
    call: OnnxCall, x: np.ndarray, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None
) -> Any:
    if call.version < 10:
        starts, ends, axes = call["starts"], call["ends"], call["axes"]
    starts, ends = vector(starts, "starts"), vector(ends, "ends")
    axes = axes_of(range(len(starts)) if axes is None else vector(axes, "axes"), x.ndim)
    steps = [1] * len(starts) if steps is None else vector(steps, "steps")
    require(
        len(starts) == len(ends) == len(axes) == len(steps), "starts, ends, axes and steps differ in length"
    )
    require(0 not in steps, "a step cannot be 0")
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0:
            # The text clamps such a start to 0; NumPy, which it also cites, selects nothing.
            claim(start >= -x.shape[axis] or end >= -x.shape[axis], "a backward slice from before the start")
            claim(end not in (2**31 - 1, 2**63 - 1), "a backward slice that ends at INT_MAX")
        index[axis] = slice(start, end, step)
    return x[tuple(index)]


@mover("Pad", Tag.MOVES, fill="constant_value")
def pad(call: OnnxCall, x: np.ndarray, pads: Any = None, value: Any = None, axes: Any = None) -> Any:
    mode = call.choice("mode", "constant", "reflect", "edge", *["wrap"] * (call.version >= 19))
    if call.version < 11:
        pads, value = call["pads"], np.asarray(call["value"])
    amounts = vector(pads, "pads")
    chosen = axes_of(range(x.ndim) if axes is None else vector(axes, "axes"), x.ndim)
    require(len(amounts) == 2 * len(chosen), "pads must have two amounts for each axis")
    kept, widths = [slice(None)] * x.ndim, [(0, 0)] * x.ndim
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        left = x.shape[axis] + min(before, 0) + min(after, 0)
        require(x.shape[axis] + before + after >= 0, "more is removed than the axis has")
        claim(left >= 0, "removing more than the axis has")
        kept[axis] = slice(max(-before, 0), x.shape[axis] + min(after, 0))
        widths[axis] = (max(before, 0), max(after, 0))
        if mode != "constant" and (before or after):
            require(left or not max(widths[axis]), f"an empty axis cannot be padded in {mode} mode")
            claim(left, f"removing a whole axis in {mode} mode")
            claim(mode != "reflect" or max(widths[axis]) < left, "a reflection longer than the axis")
            claim(
                mode != "wrap" or left == x.shape[axis] or not max(widths[axis]),
                "whether an axis wraps before it is cropped",
            )
    x = np.asarray(x[tuple(kept)], x.dtype)
    shape = sized(extent + sum(width) for extent, width in zip(x.shape, widths, strict=True))
    if mode != "constant":
        return np.pad(x, widths, mode) if x.size and x.ndim else np.resize(x, shape)
    x, fill = alike(x, blank(x) if value is None else scalar(value, "constant_value"))
    result = np.full(shape, fill)
    result[
        tuple(slice(before, before + extent) for extent, (before, _) in zip(x.shape, widths, strict=True))
    ] = x
    return result


@mover("CenterCropPad")
def center_crop_pad(call: OnnxCall, x: np.ndarray, shape: np.ndarray) -> Any:
    axes = axes_of(range(x.ndim) if call["axes"] is None else call["axes"], x.ndim)
    extents = vector(shape, "shape")
    require(len(extents) == len(axes), "shape must have an extent for each axis")
    wanted = dict(zip(axes, extents, strict=True))
    result = np.full(sized(wanted.get(axis, extent) for axis, extent in enumerate(x.shape)), blank(x))

    def middle(own: tuple[int, ...], other: tuple[int, ...]) -> tuple[slice, ...]:
        pairs = zip(own, map(min, own, other), strict=True)
        return tuple(slice((whole - part) // 2, (whole - part) // 2 + part) for whole, part in pairs)

    result[middle(result.shape, x.shape)] = x[middle(x.shape, result.shape)]
    return result


@mover("DepthToSpace", Tag.MOVES)
def depth_to_space(call: OnnxCall, x: np.ndarray) -> Any:
    block = call["blocksize"]
    require(x.ndim == 4 and block > 0 and x.shape[1] % block**2 == 0, "the channels do not fill blocks")
    batch, channels, height, width = x.shape
    depth = channels // block**2
    if call.choice("mode", "DCR", "CRD") == "DCR":
        moved = x.reshape(batch, block, block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        moved = x.reshape(batch, depth, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return moved.reshape(batch, depth, height * block, width * block)


@mover("SpaceToDepth", Tag.MOVES)
def space_to_depth(call: OnnxCall, x: np.ndarray) -> Any:
    block = call["blocksize"]
    require(x.ndim == 4 and block > 0, "the input must have rank 4, and blocksize be positive")
    batch, channels, height, width = x.shape
    require(height % block == width % block == 0, "the image does not divide into blocks")
    order = (0, 3, 5, 1, 2, 4) if call.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    moved = x.reshape(batch, channels, height // block, block, width // block, block).transpose(order)
    return moved.reshape(batch, channels * block**2, height // block, width // block)


@mover("Trilu", Tag.MOVES)
def triangle(call: OnnxCall, x: np.ndarray, k: Any = None) -> Any:
    require(x.ndim >= 2, "the input must have rank 2 or more")
    diagonal = 0 if k is None else int(scalar(k, "k"))
    sized(x.shape[-2:])
    offsets = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return np.where(offsets >= diagonal if call.flag("upper") else offsets <= diagonal, x, blank(x))


@mover("Where", Tag.MOVES | Tag.ELEMENTWISE, passes_indices=True)
def where(call: OnnxCall, condition: np.ndarray, x: np.ndarray, y: np.ndarray) -> Any:
    broadcast(condition.shape, x.shape, y.shape)
    return np.where(condition, *alike(x, y))


@mover("ReverseSequence", Tag.MOVES)
def reverse_sequence(call: OnnxCall, x: np.ndarray, lengths: np.ndarray) -> Any:
    axes = call["batch_axis"], call["time_axis"]
    require(x.ndim >= 2 and sorted(axes) == [0, 1], "batch_axis and time_axis must be 0 and 1")
    rows = np.moveaxis(x, axes, (0, 1))
    counts = np.array(vector(lengths, "sequence_lens"), np.int64)[:, None]
    fits = len(counts) == len(rows) and ((counts >= 0) & (counts <= rows.shape[1])).all()
    require(fits, "sequence_lens does not fit the input")
    time = np.arange(rows.shape[1])
    picked = rows[np.arange(len(rows))[:, None], np.where(time < counts, counts - 1 - time, time)]
    return np.moveaxis(picked, (0, 1), axes)
