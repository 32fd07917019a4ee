"""The steps that chains are made of. Each takes any value, and leaves its attributes to the dice."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..._program import Recipe
from ..families.axes import with_extent
from ..form import SIGNS
from . import layers
from .flow import Flow

_FAR = 2**63 - 1


@dataclass(frozen=True)
class Step:
    name: str
    group: str  # an optimiser mostly rewrites steps within one group, or in certain pairs of groups
    write: Callable[[Flow], Flow]
    weight: float = 1
    takes: str = "floats"  # or "numbers", or "anything"

    def __call__(self, x: Flow) -> Flow:
        if not (x.is_float or self.takes == "anything" or (self.takes == "numbers" and x.dtype != "bool")):
            x = x.cast("float32")
        return self.write(x if x.rank else x.reshape((1,)))

    def __str__(self) -> str:
        return self.name


def _axis(x: Flow) -> int:
    """Mostly the same one all along a chain, as steps interact most where they share an axis."""
    dice = x.draft.dice
    axis = x.draft.point.seed // 2 % 4 if dice.random() < 0.7 else dice.randrange(x.rank)
    return axis % x.rank - dice.choice((0, 0, x.rank))


def partner(
    x: Flow, recipe: Recipe | None = None, numbers: tuple[float, ...] = (0, 1, -1, 2, -2, 0.5)
) -> Flow:
    """A second operand: of a shape that optimisers fold, or of one that only looks like it."""
    dice, ones = x.draft.dice, (1,) * x.rank
    axis = min(1, x.rank - 1) if dice.random() < 0.6 else _axis(x) % x.rank
    grown = tuple(3 if extent == 1 else 1 for extent in x.shape)
    along_one = with_extent(ones, axis, x.shape[axis])
    shape = dice.choice(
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
    if dice.random() < (0.7 if math.prod(shape) == 1 else 0.15):
        number = dice.choice(numbers)
        return x.number(number if x.is_float else math.ceil(number), shape)
    return x.beside(shape, recipe, constant=dice.random() < 0.7)


def _arithmetic(op: str, x: Flow) -> Flow:
    other = x if x.draft.dice.random() < 0.08 else partner(x)
    return other.combine(op, x) if x.draft.dice.random() < 0.3 else x.combine(op, other)


def _divide(x: Flow) -> Flow:
    return x / partner(x, Recipe("spread", 0, 2, 5), (1, 2, -2, 3, -4))


def _invert(x: Flow) -> Flow:
    divisor = x.map("Abs") + 1
    return partner(divisor, numbers=(1, 1, 7, -1)) / divisor


def _clip(x: Flow) -> Flow:
    return x.clip(*x.draft.dice.choice(((0, 6), (-1, 1), (None, -1), (1, None), (-3, -1), (1, 2), (0, None))))


def _leaky(x: Flow) -> Flow:
    return x.map(
        "LeakyRelu", **{"negative_slope" if x.draft.aten else "alpha": x.draft.dice.choice((0.25, 2.0, -1.0))}
    )


def _cast(x: Flow) -> Flow:
    return x.cast(x.draft.dice.choice(("float32", "int32", "float16", "bool", "int64", "float64")))


def _where(x: Flow) -> Flow:
    dice = x.draft.dice
    shape = dice.choice((x.shape, x.shape[-1:], (*x.shape[:-1], 1), ()))
    mask = Flow(
        x.draft, x.draft.given("mask", shape, SIGNS, "bool", constant=dice.random() < 0.4), shape, "bool"
    )
    other = partner(x)
    mask = mask.map("Not") if dice.random() < 0.3 else mask
    return mask.select(x, other) if dice.random() < 0.5 else mask.select(other, x)


def _threshold(x: Flow) -> Flow:
    condition = x.combine(x.draft.dice.choice(("Greater", "Less", "Equal")), partner(x))
    return condition.select(x, x.number(x.draft.dice.choice((0, 2))))


def _permute(x: Flow) -> Flow:
    dice, axes = x.draft.dice, list(range(x.rank))
    usual = ([*axes[:-2], *axes[:-3:-1]], [*axes[:1], *axes[2:], *axes[1:2]])
    return x.permute(dice.choice((*usual, dice.sample(axes, x.rank), dice.sample(axes, x.rank))))


def _reshape(x: Flow) -> Flow:
    dice, shape = x.draft.dice, x.shape
    axis = dice.randrange(x.rank)
    factor = next((count for count in (2, 3) if shape[axis] % count == 0), 1)
    merged = (*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :])
    divided = (*shape[:axis], factor, shape[axis] // factor, *shape[axis + 1 :]) if x.rank < 5 else merged
    return x.reshape(
        dice.choice((merged, divided, dice.sample(shape, x.rank), (shape[0], math.prod(shape[1:]))))
    )


def _unsqueeze(x: Flow) -> Flow:
    axis = x.draft.dice.randrange(x.rank + 1)
    shape, counted = (*x.shape[:axis], 1, *x.shape[axis:]), axis - x.draft.dice.choice((0, x.rank + 1))
    if x.draft.aten:
        return x.then("aten.unsqueeze", shape, self=x.ref, dim=counted)
    return x.then("Unsqueeze", shape, data=x.ref, axes=x.draft.literal("axes", [counted]))


def _squeeze(x: Flow) -> Flow:
    axis = x.shape.index(1) if 1 in x.shape else _axis(x) % x.rank
    x = x if x.shape[axis] == 1 else x.slice(axis, -1, _FAR)
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    if x.draft.aten:
        return x.then("aten.squeeze.dim", shape, self=x.ref, dim=axis)
    return x.then("Squeeze", shape, data=x.ref, axes=x.draft.literal("axes", [axis]))


def _slice(x: Flow) -> Flow:
    axis = _axis(x)
    extent = x.shape[axis]
    bounds = [(0, _FAR, 1), (0, _FAR, 2), (extent // 2, extent, 1), (0, max(extent - 1, 1), 1), (-2, _FAR, 1)]
    backwards = [] if x.draft.aten else [(-1, -_FAR, -1), (_FAR, -_FAR, -2)]
    return x.slice(axis, *x.draft.dice.choice(bounds + backwards))


def _take(x: Flow) -> Flow:
    axis, dice = _axis(x), x.draft.dice
    extent = x.shape[axis]
    run = list(range(min(extent, 40)))
    choices = (dice.randrange(-extent, extent), [-1], run, run[::-1], run[::2], dice.choices(run, k=len(run)))
    return x.take(axis, dice.choice(choices))


def _join(x: Flow) -> Flow:
    axis, dice = _axis(x), x.draft.dice
    other = x.beside(
        with_extent(x.shape, axis, dice.choice((1, 2, x.shape[axis]))), constant=dice.random() < 0.5
    )
    first, *rest = dice.choice(((x, other), (other, x), (x, x), (x, other, x)))
    return first.join(rest, axis)


def _split(x: Flow) -> Flow:
    axis = _axis(x)
    extent, dice = x.shape[axis], x.draft.dice
    parts = x.split((extent // 2, extent - extent // 2) if extent > 1 else (1,), axis)
    return parts[-1].join(parts[:-1], axis) if len(parts) > 1 and dice.random() < 0.3 else dice.choice(parts)


def _pad(x: Flow) -> Flow:
    dice = x.draft.dice
    count = min(x.rank, dice.choice((2, 2, 2, 1, 3)))
    before = [dice.choice((1, 1, 0, 2)) for _ in range(count)]
    after = (
        before
        if dice.random() < 0.5
        else [dice.choice((1, 0, 2, -1 if n > 2 else 0)) for n in x.shape[-count:]]
    )
    edge = x.is_float and x.rank == 4 and count == 2 and min(after) >= 0 and dice.random() < 0.2
    return x.pad(before, after, dice.choice((0, 0, 0, 2, -3)), edge)


def _expand(x: Flow) -> Flow:
    shape = tuple(2 if extent == 1 else extent for extent in x.shape)
    shape = (x.draft.dice.choice((1, 2)), *shape) if shape == x.shape and x.rank < 5 else shape
    if x.draft.aten:
        return x.then("aten.expand", shape, self=x.ref, size=shape)
    return x.then("Expand", shape, input=x.ref, shape=x.draft.literal("shape", shape))


def _tile(x: Flow) -> Flow:
    repeats = with_extent((1,) * x.rank, _axis(x), 2)
    shape = [extent * times for extent, times in zip(x.shape, repeats, strict=True)]
    if x.draft.aten:
        return x.then("aten.repeat", shape, self=x.ref, repeats=repeats)
    return x.then("Tile", shape, input=x.ref, repeats=x.draft.literal("repeats", repeats))


def _reduce(how: str, x: Flow) -> Flow:
    dice = x.draft.dice
    axes = dice.choice(
        ([_axis(x)], [_axis(x)], list(range(x.rank))[-2:], dice.sample(range(x.rank), min(2, x.rank)))
    )
    return x.reduce(how, axes, keep=dice.random() < 0.5)


def _cumulate(x: Flow) -> Flow:
    if x.draft.aten:
        return x.then("aten.cumsum", None, "" if x.is_float else "int64", self=x.ref, dim=_axis(x))
    return x.then("CumSum", x=x.ref, axis=x.draft.literal("axis", _axis(x)))


def _matmul(x: Flow) -> Flow:
    dice = x.draft.dice
    constant, other = dice.random() < 0.6, dice.choice((x.shape[-1], 3, 8, 1))
    batch = x.shape[:-2] if dice.random() < 0.3 else ()
    if x.rank > 1 and dice.random() < 0.35:
        return x.beside((*batch, other, x.shape[-2]), constant=constant) @ x
    return x @ x.beside(
        (*batch, x.shape[-1], other) if dice.random() < 0.9 else x.shape[-1:], constant=constant
    )


def _mapping(op: str) -> Callable[[Flow], Flow]:
    return lambda x: x.map(op)


STEPS = (
    *(Step(op, "arithmetic", partial(_arithmetic, op), 3, "numbers") for op in ("Add", "Mul")),
    Step("Sub", "arithmetic", partial(_arithmetic, "Sub"), 1.5, "numbers"),
    Step("Div", "arithmetic", _divide, 2, "numbers"),
    Step("inverse", "arithmetic", _invert, 0.7, "numbers"),
    Step("Neg", "arithmetic", _mapping("Neg"), 0.7, "numbers"),
    Step("Abs", "arithmetic", _mapping("Abs"), 0.5, "numbers"),
    Step("Pow", "arithmetic", lambda x: x.combine("Pow", x.draft.dice.choice((2, 2, 1, 3))), 0.7),
    Step(
        "Sqrt",
        "arithmetic",
        lambda x: (x * x if x.draft.dice.random() < 0.5 else x.map("Abs")).map("Sqrt"),
        0.5,
    ),
    Step("Cast", "arithmetic", _cast, 2, "anything"),
    Step("Where", "arithmetic", _where, 1, "numbers"),
    Step("threshold", "activation", _threshold, 0.7, "numbers"),
    Step("Relu", "activation", _mapping("Relu"), 2.5),
    Step("Clip", "activation", _clip, 2, "numbers"),
    *(Step(op, "activation", partial(_arithmetic, op), 0.8, "numbers") for op in ("Max", "Min")),
    Step("LeakyRelu", "activation", _leaky, 0.7),
    *(Step(op, "activation", _mapping(op), 0.5) for op in ("Sigmoid", "Tanh", "HardSigmoid", "Floor")),
    Step("quantise", "activation", layers.through_codes, 1.5),
    Step("Transpose", "move", _permute, 4, "anything"),
    Step("Reshape", "move", _reshape, 2.5, "anything"),
    Step("Slice", "move", _slice, 2, "anything"),
    Step("Gather", "move", _take, 1.5, "anything"),
    Step("Concat", "move", _join, 2, "anything"),
    Step("Split", "move", _split, 0.8, "anything"),
    Step("Unsqueeze", "move", _unsqueeze, 0.8, "anything"),
    Step("Squeeze", "move", _squeeze, 0.8, "anything"),
    Step("Expand", "move", _expand, 0.8, "anything"),
    Step("Tile", "move", _tile, 0.5, "anything"),
    Step("Identity", "move", _mapping("Identity"), 0.3, "anything"),
    Step("Pad", "pad", _pad, 2.5, "numbers"),
    Step("ReduceSum", "reduction", partial(_reduce, "Sum"), 1.2, "numbers"),
    Step("ReduceMean", "reduction", partial(_reduce, "Mean"), 1.2),
    Step("ReduceMax", "reduction", partial(_reduce, "Max"), 1, "numbers"),
    Step("ReduceMin", "reduction", partial(_reduce, "Min"), 0.5, "numbers"),
    Step("CumSum", "reduction", _cumulate, 0.4, "numbers"),
    Step("Softmax", "reduction", lambda x: x.softmax(_axis(x)), 1),
    Step("LayerNormalization", "reduction", layers.layer_norm, 0.8),
    Step("BatchNormalization", "arithmetic", layers.batch_norm, 1.5),
    Step("MatMul", "product", _matmul, 3.5),
    Step("Gemm", "product", layers.linear, 2),
    Step("Conv", "product", layers.convolve, 3.5),
    Step("grouped Conv", "product", partial(layers.convolve, grouped=True), 1.5),
    Step("ConvTranspose", "product", layers.convolve_transposed, 0.8),
    Step("MaxPool", "window", partial(layers.pool, average=False), 1.5),
    Step("AveragePool", "window", partial(layers.pool, average=True), 1.5),
    Step("Resize", "window", layers.upsample, 0.8),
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
