"""The subgraphs that optimisers replace by one kernel. Each attribute off its default is a near miss."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..._program import Recipe
from ..draft import Draft
from ..form import ASSORTED, EVERY_DTYPE, ORDINARY, SIGNS, Data, Form
from . import layers
from .chains import DATA, ROLES, SHAPES, start
from .flow import Flow
from .steps import partner


def _shared(flow: Flow) -> Flow:
    """An inner value that may also be wanted outside the pattern."""
    return flow.keep() if flow.draft["shared"] else flow


def _axes(x: Flow) -> list[int]:
    choice = x.draft["axes"]
    return {"last": [-1], "positive": [x.rank - 1], "last two": [-2, -1], "inner": [-2], "first": [0]}[choice]


def _scaled(x: Flow) -> Flow:
    affine = x.draft["affine"]
    if affine == "any":
        return x * partner(x) + partner(x, numbers=(1, -2)) if x.draft.dice.random() < 0.5 else x * partner(x)
    shape = x.shape[-1:] if affine == "last" else (x.shape[-2], 1)
    return x if affine == "none" else x * x.beside(shape) + x.beside(shape)


def _normalise(draft: Draft) -> None:
    x = start(draft)
    x = (
        x + x.beside(x.shape if draft["skip"] == "full" else x.shape[-2:], constant=False)
        if draft["skip"]
        else x
    )
    axes = _axes(x)
    centred = _shared(x - x.reduce("Mean", axes)) if draft["centred"] else x
    squares = centred * centred if draft["power"] == "product" else centred.combine("Pow", draft["power"])
    variance = squares.reduce(draft["average"], [-2] if draft["other_axis"] else axes)
    epsilon = draft["epsilon"]
    deviation = (
        variance.map("Sqrt") + epsilon if draft["epsilon_outside"] else (variance + epsilon).map("Sqrt")
    )
    _scaled(centred * deviation.map("Reciprocal") if draft["reciprocal"] else centred / deviation)


def _nudged(draft: Draft, *constants: float) -> list[float]:
    """The pattern's constants, with one of them perhaps off."""
    place = draft["nudged"]
    factor = draft.dice.choice((2, 1.05, -1))
    return [
        c * factor if place is not None and index == place % len(constants) else c
        for index, c in enumerate(constants)
    ]


def _gated(x: Flow, gate: Flow, half: float) -> Flow:
    value = x.beside(x.shape, constant=False) if x.draft["other_value"] else x
    order = x.draft["order"]
    return (
        (value * half) * gate
        if order == 0
        else (value * gate) * half
        if order == 1
        else value * (gate * half)
    )


def _activation(draft: Draft) -> None:
    x = start(draft)
    x = x + partner(x) if draft["biased"] else x
    kind = draft["function"]
    if kind == "gelu":
        root, one, half = _nudged(draft, math.sqrt(2), 1, 0.5)
        _gated(x, _shared((x / root).map("Erf")) + one, half)
    elif kind == "tanh gelu":
        cubic, scale, one, half = _nudged(draft, 0.044715, math.sqrt(2 / math.pi), 1, 0.5)
        _gated(x, _shared(((x + x.combine("Pow", 3) * cubic) * scale).map("Tanh")) + one, half)
    elif kind == "hard swish":
        shift, top, sixth = _nudged(draft, 3, 6, 1 / 6)
        _gated(x, _shared((x + shift).clip(0, top)), sixth)
    else:
        slope = draft.dice.choice((1.702, 1, -0.5))
        gate = _shared((x if slope == 1 else x * slope).map("Sigmoid" if kind == "swish" else "HardSigmoid"))
        (x.beside(x.shape, constant=False) if draft["other_value"] else x) * gate


def _leak(draft: Draft) -> None:
    x = start(draft)
    x.combine(draft["choice"], _shared(x * draft["slope"]))


def _softmax(draft: Draft) -> None:
    x = start(draft)
    axes = _axes(x)
    shifted = x - x.reduce("Max", [-2] if draft["other_axis"] else axes) if draft["shifted"] else x
    powers = _shared(shifted.map("Exp"))
    total = powers.reduce("Sum", axes)
    shifted - total.map("Log") if draft["logarithm"] else powers / total


def _attention(draft: Draft) -> None:
    keys, queries, size, heads = draft["width"], draft["height"], draft["channels"], 2
    if draft["cube"] and not draft.point.aimed:
        keys = queries = size
    query, key, value = (
        Flow.operand(draft, name, (2, length, heads, size)).permute(order)
        for name, length, order in (
            ("q", queries, (0, 2, 1, 3)),
            ("k", keys, (0, 2, 3, 1)),
            ("v", keys, (0, 2, 1, 3)),
        )
    )
    scale, where = draft["scale"] or size**-0.5, draft["scaled"]
    scores = (query * scale if where == "query" else query) @ key
    scores = scores * scale if where == "scores" else scores / (1 / scale) if where == "divided" else scores
    if draft["mask"]:
        shape = {"keys": (2, 1, 1, keys), "full": scores.shape, "queries": (queries, 1)}[draft["mask"]]
        if draft["selected"]:
            allowed = Flow(draft, draft.given("mask", shape, Recipe("mask"), "bool"), shape, "bool")
            scores = allowed.select(scores, scores.number(draft.dice.choice((-1e4, -1))))
        else:
            scores = scores + scores.beside(shape, ORDINARY, constant=False)
    scores = scores * scale if where == "after mask" else scores
    (_shared(scores.softmax(draft["axis"])) @ value).permute((0, 2, 1, 3))


def _shuffle(draft: Draft) -> None:
    """Reshape, transpose, reshape: depth to space, space to depth, a channel shuffle, or none of them."""
    channels, height, width = draft["channels"], draft["height"], draft["width"]
    before, inner, order, after = {
        "to space": (
            (4 * channels, height, width),
            (2, 2, channels, height, width),
            (0, 3, 4, 1, 5, 2),
            None,
        ),
        "to space by channel": (
            (4 * channels, height, width),
            (channels, 2, 2, height, width),
            (0, 1, 4, 2, 5, 3),
            None,
        ),
        "to depth": (
            (channels, 2 * height, 2 * width),
            (channels, height, 2, width, 2),
            (0, 3, 5, 1, 2, 4),
            "deep",
        ),
        "channels": ((2 * channels, height, width), (2, channels, height, width), (0, 2, 1, 3, 4), "same"),
    }[draft["shuffle"]]
    axes = list(order)
    if draft["swapped"]:
        one, other = draft.dice.sample(range(1, len(axes)), 2)
        axes[one], axes[other] = axes[other], axes[one]
    final = {None: (channels, 2 * height, 2 * width), "deep": (4 * channels, height, width), "same": before}[
        after
    ]
    _shared(Flow.operand(draft, "x", (1, *before)).reshape((1, *inner)).permute(axes)).reshape((1, *final))


def _casts(draft: Draft) -> None:
    shape = (draft["height"], draft["width"] + 8)
    middle = draft["middle"]
    unsigned = "uint" in middle or "uint" in (draft["last"] or draft.dtype)
    values = (
        Recipe("uniform", 0, 0 if unsigned else -100, 100)
        if "float" in draft.dtype
        else Recipe("integers", 0, -3000, 3000)
    )
    x = Flow(draft, draft.operand("x", shape, usual=values), shape, draft.dtype)
    inner = _shared(x.cast(middle))
    inner = inner.permute((1, 0)) if draft["between"] == "move" else inner
    inner = inner.cast(draft["between"]) if draft["between"] in EVERY_DTYPE else inner
    inner.cast(draft["last"] or draft.dtype)


def _sandwich(draft: Draft) -> None:
    """An operator between two transposes, which an optimiser pushes through it or cancels."""
    x = start(draft)
    order = draft.dice.sample(range(x.rank), x.rank)
    inner = _shared(x.permute(order))
    axis = draft.dice.randrange(-x.rank, x.rank)
    inner = {
        "softmax": lambda: inner.softmax(axis),
        "reduce": lambda: inner.reduce(draft.dice.choice(("Sum", "Max", "Mean")), [axis]),
        "add": lambda: inner + partner(inner),
        "both": lambda: inner - x.beside(x.shape, constant=False).permute(order),
        "pad": lambda: inner.pad((1, 0), (2, 1)),
        "slice": lambda: inner.slice(axis, 0, -1 if inner.shape[axis] > 1 else 1),
        "join": lambda: inner.join([x.beside(x.shape, constant=False).permute(order)], axis),
        "take": lambda: inner.take(axis, [0, -1]),
        "resize": lambda: layers.upsample(inner),
        "pool": lambda: layers.pool(inner, average=False),
    }[draft["inside"]]()
    undo = [order.index(axis) for axis in range(x.rank)] if inner.rank == x.rank else range(inner.rank)
    inner.permute(undo if draft["undone"] else draft.dice.sample(range(inner.rank), inner.rank))


def _transposed_product(draft: Draft) -> None:
    x = start(draft)
    other = x.beside((*x.shape[:-2], x.shape[-1], x.shape[-2]), constant=draft.dice.random() < 0.3)

    def arriving(flow: Flow, how: str | None) -> Flow:
        """The same shape, as the result of a transpose or a scaling."""
        axes = list(range(flow.rank))
        orders = {"last two": [*axes[:-2], *axes[:-3:-1]], "rotated": [*axes[1:], 0], "reversed": axes[::-1]}
        orders["batch"] = [*axes[1:-1], 0, axes[-1]]
        if how not in orders:
            return flow * partner(flow, numbers=(2, -0.5)) if how else flow
        shape = [flow.shape[orders[how].index(axis)] for axis in axes]
        return _shared(flow.beside(shape, constant=False).permute(orders[how]))

    left, right = arriving(x, draft["left"]), arriving(other, draft["right"])
    if left.shape[-1] == right.shape[-2] and (left.shape[:-2], right.shape[:-2]) == (x.shape[:-2],) * 2:
        x, other = left, right
    product = x @ other
    product.combine(draft["after"], partner(product, Recipe("spread", 0, 1, 2), (2, -4))) if draft[
        "after"
    ] else None


def _quantised(draft: Draft) -> None:
    """An operator between dequantisers and a quantiser, which becomes one integer kernel."""
    x = layers.through_codes(start(draft))

    def codes(shape: Sequence[int]) -> Flow:
        if draft.aten:
            return x.beside(shape)
        weights = draft.given("w", shape, Recipe("integers", 0, -8, 8), "int8", constant=True)
        axis = draft["weight_axis"]
        steps = x.beside(() if axis is None else (shape[axis],), Recipe("mask", 0, 0.125, 0.25))
        return x.then(
            "DequantizeLinear", shape, x=weights, x_scale=steps.ref, **{} if axis is None else {"axis": axis}
        )

    def second() -> Flow:
        return layers.through_codes(x.beside(x.shape, constant=False))

    inner = {
        "conv": lambda: layers.convolve(x, weigh=codes),
        "grouped conv": lambda: layers.convolve(x, grouped=True, weigh=codes),
        "matmul": lambda: x @ codes((x.shape[-1], draft.dice.choice((x.shape[-1], 5)))),
        "add": lambda: x + second(),
        "mul": lambda: x * second(),
        "join": lambda: x.join([second()], 1),
        "max pool": lambda: layers.pool(x, average=False),
        "average pool": lambda: layers.pool(x, average=True),
        "transpose": lambda: x.permute(range(x.rank)[::-1]),
        "pad": lambda: x.pad((1, 1), (1, 0), draft.dice.choice((0, 1))),
        "nothing": lambda: x,
    }[draft["inside"]]()
    activation = draft["activation"]
    inner = inner.map("Relu") if activation == "relu" else inner.clip(*activation) if activation else inner
    layers.through_codes(_shared(inner))


def _parts(draft: Draft) -> None:
    """Several slices or gathers of one value, which may be merged into a split."""
    x = start(draft)
    axis = draft.dice.randrange(-x.rank, x.rank)
    count = min(x.shape[axis], 4)
    places = {
        "in order": list(range(count)),
        "reversed": list(range(count))[::-1],
        "negative": list(range(-count, 0)),
    }
    chosen = places.get(draft["places"]) or draft.dice.choices(range(count), k=count)
    parts = [
        x.take(axis, [place]) if draft["gathered"] else x.slice(axis, place, place + 1 or x.shape[axis])
        for place in chosen
    ]
    parts[0].join(parts[1:], axis) if draft["joined"] else [part.map("Neg") for part in parts]


_AXES = {"axes": ("last", "inner", "last two", "positive", "first"), "other_axis": (False, True)}
_NORMALISE = _AXES | {
    "centred": (True, False),
    "power": (2, 4, "product"),
    "epsilon": (1e-5, 0.5),
    "epsilon_outside": (False, True),
    "affine": ("last", "any", "none", "inner"),
    "skip": (None, "full", "broadcast"),
    "average": ("Mean", "Sum"),
    "reciprocal": (False, True),
}
_ACTIVATION = {
    "function": ("gelu", "tanh gelu", "swish", "hard swish", "hard gate"),
    "nudged": (None, 0, 1, 2, 3),
    "order": (0, 1, 2),
    "other_value": (False, True),
    "biased": (False, True),
}
_LEAK = {"slope": (0.25, 2, -1), "choice": ("Max", "Min")}
_SOFTMAX = _AXES | {"shifted": (True, False), "logarithm": (False, True)}
_ATTENTION = {
    "scale": (None, 1, -0.5),
    "scaled": ("scores", "divided", "query", "after mask", "nowhere"),
    "mask": (None, "keys", "full", "queries"),
    "selected": (False, True),
    "axis": (-1, -2, 1),
}
_SHUFFLE = {"shuffle": ("to space", "to depth", "channels", "to space by channel"), "swapped": (False, True)}
_CASTS = {
    "middle": ("int32", "bool", "float16", "uint8", "int8", "float32", "int64", "bfloat16", "float64"),
    "last": (None, "float32", "int32", "bool", "int64", "float16", "uint8"),
    "between": (None, "move", "float32", "int64"),
}
_SANDWICH = {
    "inside": ("softmax", "reduce", "add", "pad", "slice", "join", "both", "take", "resize", "pool"),
    "undone": (True, False),
}
_ARRIVALS = ("last two", "rotated", "batch", "reversed", "scaled")
_PRODUCT = {"left": (None, *_ARRIVALS), "right": (*_ARRIVALS, None), "after": (None, "Add", "Mul", "Div")}
_QUANTISED = {
    "inside": (
        *("conv", "matmul", "nothing", "add", "max pool", "average pool"),
        *("join", "grouped conv", "mul", "transpose", "pad"),
    ),
    "activation": (None, "relu", (0, 6), (-1, 1)),
    "weight_axis": (None, 0, 1),
}
_PARTS = {
    "places": ("in order", "reversed", "negative", "any"),
    "gathered": (True, False),
    "joined": (False, True),
}

_FLOATS = ("float32", "float16")
_ORDINARY = replace(DATA, usual=(ORDINARY,))
_PATTERNS: tuple[
    tuple[Callable[[Draft], None], float, Mapping[str, Sequence[Any]], Sequence[str], Data], ...
] = (
    (_normalise, 6, _NORMALISE, _FLOATS, _ORDINARY),
    (_activation, 5, _ACTIVATION, _FLOATS, replace(DATA, usual=(ORDINARY, ASSORTED))),
    (_leak, 0.7, _LEAK, _FLOATS, DATA),
    (_softmax, 1.5, _SOFTMAX, _FLOATS, _ORDINARY),
    (_attention, 4, _ATTENTION, _FLOATS, replace(DATA, usual=(ORDINARY, SIGNS))),
    (_shuffle, 1.5, _SHUFFLE, _FLOATS, _ORDINARY),
    (_casts, 5, _CASTS, EVERY_DTYPE, replace(DATA, avoid=frozenset(), sums=False)),
    (_sandwich, 4, _SANDWICH, _FLOATS, DATA),
    (_transposed_product, 5, _PRODUCT, _FLOATS, DATA),
    (_quantised, 7, _QUANTISED, ("float32",), replace(DATA, usual=(ORDINARY,))),
    (_parts, 1.5, _PARTS, ("float32", "int64"), _ORDINARY),
)


def forms(op: str) -> Iterator[Form]:
    for write, weight, attributes, dtypes, data in _PATTERNS:
        every = {**attributes, "shared": (False, True), **SHAPES}
        yield Form(
            op, write, ROLES, every, dtypes, data, weight, name=write.__name__.strip("_").replace("_", " ")
        )
