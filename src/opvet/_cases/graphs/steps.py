"""The steps of which chains are made. Each accepts any value, and has random attributes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..._program import Recipe
from ..families.axes import INT64_MAX, with_extent
from ..form import SIGNS
from . import layers
from .value import GraphValue


@dataclass(frozen=True)
class ChainStep:
    """One operator or layer of a chain. Calling it adds it to a graph, after a cast if it needs one."""

    name: str
    group: str  # an optimiser mostly rewrites steps within one group, or in certain pairs of groups
    write: Callable[[GraphValue], GraphValue]
    weight: float = 1
    takes: str = "floats"  # or "numbers", or "anything"

    def __call__(self, x: GraphValue) -> GraphValue:
        if not (x.is_float or self.takes == "anything" or (self.takes == "numbers" and x.dtype != "bool")):
            x = x.cast("float32")
        return self.write(x if x.rank else x.reshape((1,)))

    def __str__(self) -> str:
        return self.name


def _axis(x: GraphValue) -> int:
    """Mostly the same one all along a chain, as steps interact most where they share an axis."""
    rng = x.draft.rng
    axis = x.draft.point.seed // 2 % 4 if rng.random() < 0.7 else rng.randrange(x.rank)
    return axis % x.rank - rng.choice((0, 0, x.rank))


def partner(
    x: GraphValue, recipe: Recipe | None = None, numbers: tuple[float, ...] = (0, 1, -1, 2, -2, 0.5)
) -> GraphValue:
    """A second operand for `x`. Optimisers can fold some of its shapes, and others only look foldable."""
    rng, ones = x.draft.rng, (1,) * x.rank
    axis = min(1, x.rank - 1) if rng.random() < 0.6 else _axis(x) % x.rank
    grown = tuple(3 if extent == 1 else 1 for extent in x.shape)
    along_one = with_extent(ones, axis, x.shape[axis])
    shape = rng.choice(
        (
            (),
            (),
            (1,),
            along_one,
            along_one[axis:],
            x.shape[-1:],
            x.shape,
            x.shape,
            grown,
            (1, *ones),
            (2, *ones),
        )
    )
    shape = shape if len(shape) <= 5 else ()
    if rng.random() < (0.7 if math.prod(shape) == 1 else 0.15):
        number = rng.choice(numbers)
        return x.number(number if x.is_float else math.ceil(number), shape)
    return x.beside(shape, recipe, constant=rng.random() < 0.7)


def _arithmetic(op: str, x: GraphValue) -> GraphValue:
    other = x if x.draft.rng.random() < 0.08 else partner(x)
    return other.combine(op, x) if x.draft.rng.random() < 0.3 else x.combine(op, other)


def _divide(x: GraphValue) -> GraphValue:
    return x / partner(x, Recipe("spread", 0, 2, 5), (1, 2, -2, 3, -4))


def _invert(x: GraphValue) -> GraphValue:
    divisor = x.map("Abs") + 1
    return partner(divisor, numbers=(1, 1, 7, -1)) / divisor


def _clip(x: GraphValue) -> GraphValue:
    rng = x.draft.rng
    low, high = rng.choice(((0, 6), (-1, 1), (None, -1), (1, None), (-3, -1), (1, 2), (0, None)))
    if x.draft.aten and None not in (low, high) and rng.getrandbits(1):  # as ReLU6 arrives
        return x.then("aten.hardtanh", self=x.ref, min_val=low, max_val=high)
    return x.clip(low, high)


def _leaky(x: GraphValue) -> GraphValue:
    return x.map(
        "LeakyRelu", **{"negative_slope" if x.draft.aten else "alpha": x.draft.rng.choice((0.25, 2.0, -1.0))}
    )


def _gated(x: GraphValue) -> GraphValue:
    """GELU or SiLU, which products take as their epilogue. The chains' opsets have to spell them out."""
    kind = x.draft.rng.choice(("none", "tanh", "silu"))
    if x.draft.aten:
        return x.map("Silu") if kind == "silu" else x.map("Gelu", approximate=kind)
    return x * x.map("Sigmoid") if kind == "silu" else x * ((x / math.sqrt(2)).map("Erf") + 1) * 0.5


def _cast(x: GraphValue) -> GraphValue:
    return x.cast(x.draft.rng.choice(("float32", "int32", "float16", "bool", "int64", "float64")))


def _where(x: GraphValue) -> GraphValue:
    rng = x.draft.rng
    shape = rng.choice((x.shape, x.shape[-1:], (*x.shape[:-1], 1), ()))
    mask = GraphValue(
        x.draft, x.draft.given("mask", shape, SIGNS, "bool", constant=rng.random() < 0.4), shape, "bool"
    )
    other = partner(x)
    mask = mask.map("Not") if rng.random() < 0.3 else mask
    return mask.select(x, other) if rng.random() < 0.5 else mask.select(other, x)


def _threshold(x: GraphValue) -> GraphValue:
    condition = x.combine(x.draft.rng.choice(("Greater", "Less", "Equal")), partner(x))
    return condition.select(x, x.number(x.draft.rng.choice((0, 2))))


def _permute(x: GraphValue) -> GraphValue:
    rng, axes = x.draft.rng, list(range(x.rank))
    usual = ([*axes[:-2], *axes[:-3:-1]], [*axes[:1], *axes[2:], *axes[1:2]])
    return x.permute(rng.choice((*usual, rng.sample(axes, x.rank), rng.sample(axes, x.rank))))


def _reshape(x: GraphValue) -> GraphValue:
    rng, shape = x.draft.rng, x.shape
    axis = rng.randrange(x.rank)
    factor = next((count for count in (2, 3) if shape[axis] % count == 0), 1)
    merged = (*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :])
    divided = (*shape[:axis], factor, shape[axis] // factor, *shape[axis + 1 :]) if x.rank < 5 else merged
    target = rng.choice((merged, divided, rng.sample(shape, x.rank), (shape[0], math.prod(shape[1:]))))
    if x.draft.aten or rng.random() < 0.6:
        return x.reshape(target)
    if len(target) == 2 and target[0] == shape[0]:
        return x.then("Flatten", target, input=x.ref, axis=1)
    # An extent of 0 is copied from the operand, and -1 takes the rest. Both change meaning if a node moves.
    spelt = [0 if shape[place : place + 1] == (extent,) else extent for place, extent in enumerate(target)]
    spelt[rng.randrange(len(spelt))] = -1
    return x.then("Reshape", target, data=x.ref, shape=x.draft.literal("shape", spelt))


def _unsqueeze(x: GraphValue) -> GraphValue:
    axis = x.draft.rng.randrange(x.rank + 1)
    shape, counted = (*x.shape[:axis], 1, *x.shape[axis:]), axis - x.draft.rng.choice((0, x.rank + 1))
    if x.draft.aten:
        return x.then("aten.unsqueeze", shape, self=x.ref, dim=counted)
    return x.then("Unsqueeze", shape, data=x.ref, axes=x.draft.literal("axes", [counted]))


def _squeeze(x: GraphValue) -> GraphValue:
    axis = x.shape.index(1) if 1 in x.shape else _axis(x) % x.rank
    x = x if x.shape[axis] == 1 else x.slice(axis, -1, INT64_MAX)
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    if x.draft.aten:
        return x.then("aten.squeeze.dim", shape, self=x.ref, dim=axis)
    return x.then("Squeeze", shape, data=x.ref, axes=x.draft.literal("axes", [axis]))


def _slice(x: GraphValue) -> GraphValue:
    axis = _axis(x)
    extent = x.shape[axis]
    bounds = [
        (0, INT64_MAX, 1),
        (0, INT64_MAX, 2),
        (extent // 2, extent, 1),
        (0, max(extent - 1, 1), 1),
        (-2, INT64_MAX, 1),
    ]
    backwards = [] if x.draft.aten else [(-1, -INT64_MAX, -1), (INT64_MAX, -INT64_MAX, -2)]
    return x.slice(axis, *x.draft.rng.choice(bounds + backwards))


def _take(x: GraphValue) -> GraphValue:
    axis, rng = _axis(x), x.draft.rng
    extent = x.shape[axis]
    run = list(range(min(extent, 40)))
    choices = (rng.randrange(-extent, extent), [-1], run, run[::-1], run[::2], rng.choices(run, k=len(run)))
    return x.take(axis, rng.choice(choices))


def _join(x: GraphValue) -> GraphValue:
    axis, rng = _axis(x), x.draft.rng
    other = x.beside(
        with_extent(x.shape, axis, rng.choice((1, 2, x.shape[axis]))), constant=rng.random() < 0.5
    )
    first, *rest = rng.choice(((x, other), (other, x), (x, x), (x, other, x)))
    return first.join(rest, axis)


def _split(x: GraphValue) -> GraphValue:
    axis = _axis(x)
    extent, rng = x.shape[axis], x.draft.rng
    parts = x.split((extent // 2, extent - extent // 2) if extent > 1 else (1,), axis)
    return parts[-1].join(parts[:-1], axis) if len(parts) > 1 and rng.random() < 0.3 else rng.choice(parts)


def _pad(x: GraphValue) -> GraphValue:
    rng = x.draft.rng
    count = min(x.rank, rng.choice((2, 2, 2, 1, 3)))
    before = [rng.choice((1, 1, 0, 2)) for _ in range(count)]
    after = (
        before
        if rng.random() < 0.5
        else [rng.choice((1, 0, 2, -1 if n > 2 else 0)) for n in x.shape[-count:]]
    )
    edge = x.is_float and x.rank == 4 and count == 2 and min(after) >= 0 and rng.random() < 0.2
    return x.pad(before, after, rng.choice((0, 0, 0, 2, -3)), edge)


def _expand(x: GraphValue) -> GraphValue:
    shape = tuple(2 if extent == 1 else extent for extent in x.shape)
    shape = (x.draft.rng.choice((1, 2)), *shape) if shape == x.shape and x.rank < 5 else shape
    if x.draft.aten:
        return x.then("aten.expand", shape, self=x.ref, size=shape)
    return x.then("Expand", shape, input=x.ref, shape=x.draft.literal("shape", shape))


def _tile(x: GraphValue) -> GraphValue:
    repeats = with_extent((1,) * x.rank, _axis(x), 2)
    shape = [extent * times for extent, times in zip(x.shape, repeats, strict=True)]
    if x.draft.aten:
        return x.then("aten.repeat", shape, self=x.ref, repeats=repeats)
    return x.then("Tile", shape, input=x.ref, repeats=x.draft.literal("repeats", repeats))


def _reduce(how: str, x: GraphValue) -> GraphValue:
    rng = x.draft.rng
    axes = rng.choice(
        ([_axis(x)], [_axis(x)], list(range(x.rank))[-2:], rng.sample(range(x.rank), min(2, x.rank)))
    )
    return x.reduce(how, axes, keep=rng.random() < 0.5)


def _argmax(x: GraphValue) -> GraphValue:
    axis, keep = _axis(x), x.draft.rng.random() < 0.5
    shape = [
        1 if place == axis % x.rank else n
        for place, n in enumerate(x.shape)
        if keep or place != axis % x.rank
    ]
    if x.draft.aten:
        return x.then("aten.argmax", shape, "int64", self=x.ref, dim=axis, keepdim=keep)
    return x.then("ArgMax", shape, "int64", data=x.ref, axis=axis, keepdims=int(keep))


def _scatter(x: GraphValue) -> GraphValue:
    """Replace some rows, or all of them in another order. A compiler may do that in place, or drop it."""
    rng = x.draft.rng
    rows = rng.sample(range(x.shape[0]), rng.choice((1, x.shape[0])))
    updates = x.beside((len(rows), *x.shape[1:]), constant=rng.random() < 0.3).ref
    if x.draft.aten:
        return x.then("aten.index_put", self=x.ref, indices=(x.draft.literal("index", rows),), values=updates)
    index = x.draft.literal("index", [[row] for row in rows])
    return x.then("ScatterND", data=x.ref, indices=index, updates=updates)


def _cumulate(x: GraphValue) -> GraphValue:
    if x.draft.aten:
        return x.then("aten.cumsum", None, "" if x.is_float else "int64", self=x.ref, dim=_axis(x))
    return x.then("CumSum", x=x.ref, axis=x.draft.literal("axis", _axis(x)))


def _matmul(x: GraphValue) -> GraphValue:
    rng = x.draft.rng
    constant, other = rng.random() < 0.6, rng.choice((x.shape[-1], 3, 8, 1))
    batch = x.shape[:-2] if rng.random() < 0.3 else ()
    if x.rank > 1 and rng.random() < 0.35:
        return x.beside((*batch, other, x.shape[-2]), constant=constant) @ x
    return x @ x.beside(
        (*batch, x.shape[-1], other) if rng.random() < 0.9 else x.shape[-1:], constant=constant
    )


def _mapping(op: str) -> Callable[[GraphValue], GraphValue]:
    return lambda x: x.map(op)


STEPS = (
    *(ChainStep(op, "arithmetic", partial(_arithmetic, op), 3, "numbers") for op in ("Add", "Mul")),
    ChainStep("Sub", "arithmetic", partial(_arithmetic, "Sub"), 1.5, "numbers"),
    ChainStep("Div", "arithmetic", _divide, 2, "numbers"),
    ChainStep("inverse", "arithmetic", _invert, 0.7, "numbers"),
    ChainStep("Neg", "arithmetic", _mapping("Neg"), 0.7, "numbers"),
    ChainStep("Abs", "arithmetic", _mapping("Abs"), 0.5, "numbers"),
    ChainStep("Pow", "arithmetic", lambda x: x.combine("Pow", x.draft.rng.choice((2, 2, 1, 3))), 0.7),
    ChainStep(
        "Sqrt",
        "arithmetic",
        lambda x: (x * x if x.draft.rng.random() < 0.5 else x.map("Abs")).map("Sqrt"),
        0.5,
    ),
    ChainStep("Cast", "arithmetic", _cast, 2, "anything"),
    ChainStep("Where", "arithmetic", _where, 1, "numbers"),
    ChainStep("threshold", "activation", _threshold, 0.7, "numbers"),
    ChainStep("Relu", "activation", _mapping("Relu"), 2.5),
    ChainStep("Clip", "activation", _clip, 2, "numbers"),
    *(ChainStep(op, "activation", partial(_arithmetic, op), 0.8, "numbers") for op in ("Max", "Min")),
    ChainStep("gated", "activation", _gated, 2.5),
    ChainStep("LeakyRelu", "activation", _leaky, 0.7),
    *(ChainStep(op, "activation", _mapping(op), 0.5) for op in ("Sigmoid", "Tanh", "HardSigmoid", "Floor")),
    ChainStep("quantise", "activation", layers.through_codes, 1.5),
    ChainStep("Transpose", "move", _permute, 4, "anything"),
    ChainStep("Reshape", "move", _reshape, 2.5, "anything"),
    ChainStep("Slice", "move", _slice, 2, "anything"),
    ChainStep("Gather", "move", _take, 1.5, "anything"),
    ChainStep("Concat", "move", _join, 2, "anything"),
    ChainStep("Split", "move", _split, 0.8, "anything"),
    ChainStep("Scatter", "move", _scatter, 0.6, "numbers"),
    ChainStep("Unsqueeze", "move", _unsqueeze, 0.8, "anything"),
    ChainStep("Squeeze", "move", _squeeze, 0.8, "anything"),
    ChainStep("Expand", "move", _expand, 0.8, "anything"),
    ChainStep("Tile", "move", _tile, 0.5, "anything"),
    ChainStep("Identity", "move", _mapping("Identity"), 0.3, "anything"),
    ChainStep("Pad", "pad", _pad, 2.5, "numbers"),
    ChainStep("ReduceSum", "reduction", partial(_reduce, "Sum"), 1.2, "numbers"),
    ChainStep("ReduceMean", "reduction", partial(_reduce, "Mean"), 1.2),
    ChainStep("ReduceMax", "reduction", partial(_reduce, "Max"), 1, "numbers"),
    ChainStep("ReduceMin", "reduction", partial(_reduce, "Min"), 0.8, "numbers"),
    ChainStep("ArgMax", "reduction", _argmax, 0.5, "numbers"),
    ChainStep("CumSum", "reduction", _cumulate, 0.4, "numbers"),
    ChainStep("Softmax", "reduction", lambda x: x.softmax(_axis(x)), 1),
    ChainStep("LayerNormalization", "reduction", layers.layer_norm, 0.8),
    ChainStep("BatchNormalization", "arithmetic", layers.batch_norm, 1.5),
    ChainStep("MatMul", "product", _matmul, 3.5),
    ChainStep("Gemm", "product", layers.linear, 2),
    ChainStep("Conv", "product", layers.convolve, 3.5),
    ChainStep("grouped Conv", "product", partial(layers.convolve, grouped=True), 1.5),
    ChainStep("ConvTranspose", "product", layers.convolve_transposed, 0.8),
    ChainStep("MaxPool", "window", partial(layers.pool, average=False), 1.5),
    ChainStep("AveragePool", "window", partial(layers.pool, average=True), 1.5),
    ChainStep("Resize", "window", layers.upsample, 0.8),
)

# By a producer's group, the consumers that an optimiser is likeliest to merge it with.
FUSES_WITH = {
    "arithmetic": ("arithmetic", "product", "reduction"),
    "activation": ("activation", "window"),
    "move": ("move", "product", "reduction"),
    "pad": ("window", "product", "pad"),
    "reduction": ("reduction", "move", "arithmetic"),
    "product": ("arithmetic", "activation"),
    "window": ("activation", "arithmetic"),
}
