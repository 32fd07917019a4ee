"""Operators that reshape, repeat, cut and index. ONNX has no strides, so a view is a copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ....._program import dtypes
from ...kernels.registry import axis_of, require
from ..builder import RULES, Builder, Shaped, rule
from ..instructions import Unmapped
from .pointwise import limits

_Ints = Sequence[int]
_FLOAT_MAX = float(np.finfo(np.float32).max)


@rule()
def identity(g: Builder, x: Shaped, *_: Shaped) -> Shaped:
    return x


@rule()
def contiguous(g: Builder, x: Shaped) -> Shaped:
    return replace(x, source=None, scalar=False)


@rule()
def layout(g: Builder, x: Shaped, *, permutation: _Ints = ()) -> Shaped:
    return contiguous(g, x)


@rule()
def get_tuple_elem(g: Builder, results: tuple[Shaped, ...], *, index: int = 0) -> Shaped:
    require(isinstance(results, tuple) and 0 <= index < len(results), f"its operand has no element {index}")
    return results[index]


@rule("reshape", "reshape_lazy")
def reshape(g: Builder, x: Shaped, *, dims: _Ints = ()) -> Shaped:
    lens = [x.lens[axis] if extent == 0 else extent for axis, extent in enumerate(dims)]
    if lens.count(-1) == 1:
        lens[lens.index(-1)] = math.prod(x.lens) // max(-math.prod(lens), 1)
    require(
        min(lens, default=-1) >= 0 and math.prod(lens) == math.prod(x.lens),
        f"{list(x.lens)} has not the elements of {list(dims)}",
    )
    return replace(g.reshape(x, lens), scalar=False)


@rule()
def flatten(g: Builder, x: Shaped, *, axis: int = 1) -> Shaped:
    return g.add("Flatten", x, axis=axis)


@rule()
def squeeze(g: Builder, x: Shaped, *, axes: _Ints = ()) -> Shaped:
    ones = {axis for axis, extent in enumerate(x.lens) if extent == 1}
    gone = {axis_of(axis, len(x.lens)) for axis in axes} or ones
    require(gone <= ones, f"{list(x.lens)} has not 1 along the axes {list(axes)}")
    lens = [extent for axis, extent in enumerate(x.lens) if axis not in gone]
    return replace(g.reshape(x, lens or [1]), scalar=x.scalar or not lens)


@rule()
def unsqueeze(g: Builder, x: Shaped, *, axes: _Ints = (), steps: _Ints = ()) -> Shaped:
    """A new axis with a step takes that factor out of the next extent. A scalar stays as it is."""
    if x.scalar and x.lens == (1,):
        return x
    rank, rest, lens = len(x.lens) + len(axes), list(x.lens), []
    new = dict(zip((axis_of(axis, rank) for axis in axes), [*steps, *[1] * len(axes)], strict=False))
    for axis in range(rank):
        lens.append(new[axis] if axis in new else rest.pop(0))
        if new.get(axis, 1) != 1:
            require(rest and new[axis] > 0 and rest[0] % new[axis] == 0, f"step {new[axis]} divides nothing")
            rest[0] //= new[axis]
    return g.reshape(x, lens)


@rule()
def transpose(g: Builder, x: Shaped, *, permutation: _Ints = ()) -> Shaped:
    require(sorted(permutation) == list(range(len(x.lens))), f"{list(permutation)} does not permute its axes")
    return replace(g.add("Transpose", x, perm=tuple(permutation)), scalar=x.scalar)


@rule()
def broadcast(
    g: Builder, x: Shaped, like: Shaped | None = None, *, axis: int = 0, out_lens: _Ints = ()
) -> Shaped:
    lens = like.lens if like else tuple(out_lens)
    require(
        x.lens == lens[axis : axis + len(x.lens)], f"{list(x.lens)} is not at axis {axis} of {list(lens)}"
    )
    aligned = g.reshape(x, x.lens + (1,) * (len(lens) - axis - len(x.lens)))
    return replace(g.expand(aligned, lens), scalar=x.scalar)


@rule()
def multibroadcast(
    g: Builder, x: Shaped, *others: Shaped, out_lens: _Ints = (), out_dyn_dims: Any = ()
) -> Shaped:
    lens = np.broadcast_shapes(x.lens, *(other.lens for other in others)) if others else out_lens
    return replace(g.expand(x, lens), scalar=x.scalar)


@rule()
def broadcast_for_dot(g: Builder, x: Shaped, other: Shaped) -> Shaped:
    return g.expand(x, np.broadcast_shapes(x.lens[:-2], other.lens[:-2]) + x.lens[-2:])


@rule()
def scalar(g: Builder, x: Shaped, *, scalar_bcst_dims: _Ints = ()) -> Shaped:
    require(x.lens == (1,), "its operand is no single element")
    return replace(g.expand(x, scalar_bcst_dims), scalar=True)


@rule()
def dimensions_of(g: Builder, x: Shaped, *, start: int = 0, end: int = 0) -> Shaped:
    require(start < end <= len(x.lens), f"there are no axes from {start} to {end}")
    return g.add("Shape", x, start=start, end=end)


def _sliced(g: Builder, x: Shaped, *settings: _Ints) -> Shaped:
    require(len(set(map(len, settings))) == 1, "its attributes differ in length")
    return replace(g.add("Slice", x, *map(g.constant, settings)), scalar=x.scalar) if settings[0] else x


@rule("slice")
def cut(g: Builder, x: Shaped, *, axes: _Ints = (), starts: _Ints = (), ends: _Ints = ()) -> Shaped:
    return _sliced(g, x, starts, ends, axes)


@rule()
def step(g: Builder, x: Shaped, *, axes: _Ints = (), steps: _Ints = ()) -> Shaped:
    require(min(steps, default=1) > 0, "a step is not positive")
    return _sliced(g, x, [0] * len(axes), [x.lens[axis] for axis in axes], axes, steps)


@rule()
def reverse(g: Builder, x: Shaped, *, axes: _Ints = ()) -> Shaped:
    return _sliced(g, x, [-1] * len(axes), [-x.lens[axis] - 1 for axis in axes], axes, [-1] * len(axes))


@rule()
def concat(g: Builder, first: Shaped, *others: Shaped, axis: int = 0) -> Shaped:
    return g.add("Concat", first, *others, axis=axis)


@rule()
def pad(g: Builder, x: Shaped, *, pads: _Ints = (), value: float = 0.0, mode: int = 0) -> Shaped:
    """As a fill value, the largest float32 means the largest value of the operand's type."""
    require(len(pads) == 2 * len(x.lens), f"{len(x.lens)} axes take {2 * len(x.lens)} pads")
    if mode:
        return g.add("Pad", x, g.constant(pads), mode=("constant", "reflect", "edge")[mode])
    least, most = limits(x.dtype)
    with np.errstate(over="ignore"):
        held = float(np.float32(value))
    filler = {-_FLOAT_MAX: least, _FLOAT_MAX: most}.get(held, min(max(held, least), most))
    return g.add("Pad", x, g.constant(pads), g.constant(filler, x.dtype))


def _indices(g: Builder, indices: Shaped) -> Shaped:
    return indices if indices.dtype in ("int32", "int64") else g.cast(indices, "int64")


@rule()
def gather(g: Builder, data: Shaped, indices: Shaped, *, axis: int = 0) -> Shaped:
    """A scalar index removes the axis, but a result keeps at least one."""
    indices, single = _indices(g, indices), indices.scalar and indices.lens == (1,)
    if single and len(data.lens) > 1:
        indices, single = g.reshape(indices, ()), False
    return replace(g.add("Gather", data, indices, axis=axis), scalar=single)


@rule()
def gathernd(g: Builder, data: Shaped, indices: Shaped, *, batch_dims: int = 0) -> Shaped:
    found = g.add("GatherND", data, g.cast(indices, "int64"), batch_dims=batch_dims)
    return g.reshape(found, found.lens or (1,))


def _scatter(
    reduction: str,
    g: Builder,
    data: Shaped,
    indices: Shaped,
    updates: Shaped,
    /,
    *,
    axis: int = 0,
    skip_out_of_bounds: bool = False,
) -> Shaped:
    if skip_out_of_bounds:
        raise Unmapped("with skip_out_of_bounds")
    if updates.lens != indices.lens:
        rank = len(indices.lens)
        updates = _sliced(g, updates, [0] * rank, indices.lens, range(rank))
    return g.add("ScatterElements", data, _indices(g, indices), updates, axis=axis, reduction=reduction)


def _scatternd(reduction: str, g: Builder, data: Shaped, indices: Shaped, updates: Shaped, /) -> Shaped:
    return g.add("ScatterND", data, g.cast(indices, "int64"), updates, reduction=reduction)


for _reduction in ("none", "add", "mul", "min", "max"):
    RULES[f"scatter_{_reduction}"] = partial(_scatter, _reduction)
    RULES[f"scatternd_{_reduction}"] = partial(_scatternd, _reduction)


@rule()
def onehot(
    g: Builder, indices: Shaped, values: Shaped, *, axis: int = -1, depth: int | None = None
) -> Shaped:
    require(depth is not None, "it has no depth")
    return g.add("OneHot", g.cast(indices, "int64"), g.constant(depth), values, axis=axis)


@rule()
def unpack_int4(g: Builder, x: Shaped, *, axis: int = -1) -> Shaped:
    """Each byte gives its low half, then its high half."""
    require(x.dtype in ("int8", "uint8"), "its operand is no int8 or uint8")
    axis = axis_of(axis, len(x.lens))
    whole, sixteen = g.cast(x, "int32"), g.constant(16, "int32")
    whole = g.reshape(whole, (*x.lens[: axis + 1], 1, *x.lens[axis + 1 :]))
    low = g.pointwise("Mod", whole, sixteen)
    high = g.pointwise("Div", g.pointwise("Sub", whole, low), sixteen)
    if dtypes.integer_range(x.dtype)[0]:
        low = g.pointwise(
            "Sub", low, g.pointwise("Mul", g.pointwise("Div", low, g.constant(8, "int32")), sixteen)
        )
    both = g.cast(g.add("Concat", low, high, axis=axis + 1), x.dtype)
    return g.reshape(both, (*x.lens[:axis], 2 * x.lens[axis], *x.lens[axis + 1 :]))
