"""Subgraphs in which optimisers fold or drop nodes: padding, transposes, casts and quantisation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ..._program import Recipe, dtypes
from ..._program.recipes import OVERFLOWING, value_classes
from ..draft import Draft
from ..form import EVERY_DTYPE, Data
from . import layers
from .chains import DATA, ORDINARY_DATA, start
from .pattern import FusionPattern, shared
from .steps import STEPS, partner
from .value import GraphValue

_STEPS = {step.name: step for step in STEPS}


def _padded(draft: Draft) -> None:
    """Padding that may be folded into the window that reads it."""
    x = layers.as_image(start(draft))
    before = (1, *draft["before"]) if draft["channels_too"] else draft["before"]
    after = (0, *draft["after"]) if draft["channels_too"] else draft["after"]
    after = tuple(
        pad if extent > 1 else abs(pad) for pad, extent in zip(after, x.shape[-len(after) :], strict=True)
    )
    edge = draft["filling"] == "edge" and not draft["channels_too"] and min(after) >= 0
    padded = shared(x.pad(before, after, 0 if draft["filling"] == "edge" else draft["filling"], edge))
    _STEPS[draft.rng.choice(("MaxPool", "AveragePool", "Conv", "MaxPool", "AveragePool", "grouped Conv"))](
        padded
    )


def _shuffle(draft: Draft) -> None:
    """Reshape, transpose, reshape: depth to space, space to depth, a channel shuffle, or none of them."""
    c, h, w = draft["channels"], draft["height"], draft["width"]
    deep, wide = (4 * c, h, w), (c, 2 * h, 2 * w)
    before, inner, order, after = draft.rng.choice(
        (
            (deep, (2, 2, c, h, w), [0, 3, 4, 1, 5, 2], wide),
            (deep, (c, 2, 2, h, w), [0, 1, 4, 2, 5, 3], wide),
            (wide, (c, h, 2, w, 2), [0, 3, 5, 1, 2, 4], deep),
            (deep, (4, c, h, w), [0, 2, 1, 3, 4], deep),
        )
    )
    if draft["swapped"]:
        one, other = draft.rng.sample(range(1, len(order)), 2)
        order[one], order[other] = order[other], order[one]
    x = GraphValue.operand(draft, "x", (1, *before))
    shared(x.reshape((1, *inner)).permute(order)).reshape((1, *after))


def _lost_in_casts(dtype: str, unsigned: bool) -> Recipe | None:
    """Values that a narrower type changes: fractions, or the bits at any height."""
    if dtypes.is_float(dtype):
        return Recipe("uniform", 0, 0, 3) if unsigned else Recipe("spread", 0, 0.1, 100)
    return value_classes(dtype).get("all widths")


def _casts(draft: Draft) -> None:
    """A lossy cast, then a second one. An optimiser may wrongly cancel or merge the two."""
    rng, shape = draft.rng, (draft["height"] + 4, draft["width"] + 8)
    middle = rng.choice([dtype for dtype in (*EVERY_DTYPE, "int32", "float16") if dtype != draft.dtype])
    last = rng.choice((draft.dtype, draft.dtype, "bool", "bool", "float32", rng.choice(EVERY_DTYPE)))
    values = _lost_in_casts(draft.dtype, "uint8" in (middle, last))
    inner = shared(
        GraphValue(draft, draft.operand("x", shape, usual=values), shape, draft.dtype).cast(middle)
    )
    if draft["between"] == "move":
        inner = inner.permute((1, 0))
    elif draft["between"]:
        inner = inner.cast(draft["between"])
    inner.cast(last)


def _wrapped(draft: Draft) -> None:
    """Integer casts whose middle value must wrap, though a device may keep it in a wider register."""
    source, shape = draft.dtype, (draft["height"] + 4, draft["width"] + 8)
    other_sign = source[1:] if source.startswith("u") else f"u{source}"
    middle = other_sign if draft["through"] in ("the other sign", source) else draft["through"]
    x = draft.operand("x", shape, usual=Recipe("extremes", 0, 0, 0.5))
    shared(GraphValue(draft, x, shape, source).cast(middle)).cast(draft["to"])


def _sandwich(draft: Draft) -> None:
    """An operator between two transposes, which an optimiser pushes through it or cancels."""
    x, rng = start(draft), draft.rng
    order = rng.sample(range(x.rank), x.rank)
    inner = shared(x.permute(order))
    if draft["two_operands"]:
        other = x.beside(x.shape, constant=False).permute(order)
        inner = rng.choice((other.__sub__, lambda value: value.join([other], rng.randrange(x.rank))))(inner)
    else:
        inner = rng.choice([step for step in STEPS if step.group not in ("product", "activation")])(inner)
    undone = draft["undone"] and inner.rank == x.rank
    inner.permute(
        [order.index(axis) for axis in range(x.rank)] if undone else rng.sample(range(inner.rank), inner.rank)
    )


_ORDERS: Mapping[str, Callable[[list[int]], list[int]]] = {
    "last two": lambda axes: [*axes[:-2], axes[-1], axes[-2]],
    "rotated": lambda axes: [*axes[1:], axes[0]],
    "batch": lambda axes: [*axes[1:-1], axes[0], axes[-1]],
    "reversed": lambda axes: axes[::-1],
}


def _arriving(draft: Draft, name: str, shape: Sequence[int]) -> GraphValue:
    """An operand of this shape: as it is, or the result of a transpose or a scaling."""
    how, axes = draft[name], list(range(len(shape)))
    if how in _ORDERS:
        order = _ORDERS[how](axes)
        return shared(
            GraphValue.operand(draft, name, [shape[order.index(axis)] for axis in axes]).permute(order)
        )
    x = GraphValue.operand(draft, name, shape)
    return x * x.number(draft.rng.choice((2, -0.5)), draft.rng.choice(((), (1,)))) if how else x


def _transposed_product(draft: Draft) -> None:
    *batch, rows, columns = start(draft).shape
    product = _arriving(draft, "left", (*batch, rows, columns)) @ _arriving(
        draft, "right", (*batch, columns, rows)
    )
    if draft["after"]:
        product.combine(draft["after"], partner(product, Recipe("spread", 0, 1, 2), (2, -4)))


def _weights(x: GraphValue, shape: Sequence[int]) -> GraphValue:
    """Constant quantised weights, dequantised."""
    draft, axis = x.draft, x.draft["weight_axis"]
    if draft.aten:
        return x.beside(shape)
    codes = draft.given("w", shape, Recipe("integers", 0, -8, 8), "int8", constant=True)
    steps = x.beside(() if axis is None else (shape[axis],), Recipe("mask", 0, 0.125, 0.25))
    return x.then(
        "DequantizeLinear", shape, x=codes, x_scale=steps.ref, **{} if axis is None else {"axis": axis}
    )


def _quantised_product(draft: Draft) -> None:
    """A product between dequantisers and a quantiser, which becomes one integer kernel."""
    x, rng = layers.through_codes(start(draft)), draft.rng
    if rng.random() < 0.6:
        inner = layers.convolve(x, rng.random() < 0.3, partial(_weights, x))
    else:
        inner = x @ _weights(x, (x.shape[-1], rng.choice((x.shape[-1], 5))))
    _requantised(inner, layers.coding(draft))


def _quantised_step(draft: Draft) -> None:
    """Any step between a dequantiser and a quantiser. If those two agree, both may be dropped."""
    coding, rng = layers.coding(draft), draft.rng
    x = layers.through_codes(start(draft), coding)
    if draft["two_operands"]:
        other = layers.through_codes(x.beside(x.shape, constant=False))
        inner = rng.choice((x.__add__, x.__mul__, lambda value: x.join([value], 1)))(other)
    else:
        steps = [step for step in STEPS if step.group not in ("product", "arithmetic")]
        inner = rng.choices(steps, [6 if step.group == "window" else 1 for step in steps])[0](x)
    _requantised(inner, layers.coding(draft) if draft["recoded"] else coding)


def _requantised(x: GraphValue, coding: layers.Coding) -> None:
    if activation := x.draft["activation"]:
        x = x.map("Relu") if activation == "relu" else x.clip(*activation)
    layers.through_codes(shared(x), coding)


def _parts(draft: Draft) -> None:
    """Several slices or gathers of one value, which may be merged into a split."""
    x = start(draft)
    axis = draft.rng.randrange(-x.rank, x.rank)
    count = min(x.shape[axis], 4)
    places = {
        "in order": range(count),
        "reversed": range(count)[::-1],
        "negative": range(-count, 0),
        "any": draft.rng.choices(range(count), k=count),
    }[draft["places"]]
    if draft["gathered"]:
        parts = [x.take(axis, [place]) for place in places]
    else:
        parts = [x.slice(axis, place, place + 1 or x.shape[axis]) for place in places]
    if draft["joined"]:
        parts[0].join(parts[1:], axis)
    else:
        for part in parts:
            part.map("Neg")


def _like(x: GraphValue) -> GraphValue:
    return GraphValue.operand(x.draft, "other", x.shape)


def _chosen_by(comparison: str, x: GraphValue) -> GraphValue:
    other = _like(x)
    return x.combine(comparison, other).select(x, other)


# Each looks like an identity of algebra, and is none for NaN, infinities, or whole numbers.
_IDENTITIES: Mapping[str, Callable[[GraphValue], object]] = {
    "x * 0": lambda x: x * 0,
    "x - x": lambda x: x - x,
    "x == x": lambda x: x.combine("Equal", x),
    "not x < y": lambda x: x.combine("Less", _like(x)).map("Not"),
    "not x > y": lambda x: x.combine("Greater", _like(x)).map("Not"),
    "x if x > y else y": partial(_chosen_by, "Greater"),
    "x if x < y else y": partial(_chosen_by, "Less"),
    "x / 4 * 4": lambda x: x / 4 * 4,
    "x / 2 / -2": lambda x: x / 2 / -2,
    "-x / 2": lambda x: x.map("Neg") / 2,
    "(x + 3) / 2": lambda x: (x + 3) / 2,
    "x * -2 < 3": lambda x: (x * -2).combine("Less", 3),
    "x / 2 < 0": lambda x: (x / 2).combine("Less", 0),
}


def _identities(draft: Draft) -> None:
    """A few of them side by side, each on an input of its own."""
    shape = (draft["height"] + 2, draft["width"] + 8)
    for name in dict.fromkeys((draft["identity"], *draft.rng.sample(list(_IDENTITIES), 3))):
        _IDENTITIES[name](GraphValue.operand(draft, "x", shape))


_FLAG = (False, True)
_PADDED = {
    "filling": (0, 2, "edge", -3),
    "before": ((1, 1), (0, 0), (2, 1), (0, 1)),
    "after": ((1, 1), (0, 1), (2, 2), (-1, 0)),
    "channels_too": _FLAG,
}
_ARRIVALS = (*_ORDERS, "scaled")
_PRODUCT = {"left": (None, *_ARRIVALS), "right": (*_ARRIVALS, None), "after": (None, "Add", "Mul", "Div")}
_ACTIVATED = {"activation": (None, "relu", (0, 6), (-1, 1))}
_PARTS = {"places": ("in order", "reversed", "negative", "any"), "gathered": (True, False), "joined": _FLAG}
_WRAPPED = {"through": ("the other sign", "int8", "uint8", "int16"), "to": ("int32", "float32", "int64")}
_CAST = replace(DATA, avoid=frozenset(), sums=False)
_SPECIAL = Data(DATA.usual, OVERFLOWING | {"subnormal"}, ("non-finite", "all negative"))

PATTERNS = (
    FusionPattern(_padded, 5, _PADDED, replace(DATA, first=("all negative",))),
    FusionPattern(_shuffle, 1.5, {"swapped": _FLAG}, ORDINARY_DATA),
    *(
        FusionPattern(_casts, 3, {"between": (None, "move", "float32", "int64")}, _CAST, types)
        for types in (
            ("float32", "float16", "float64", "bfloat16"),
            ("int64", "int32", "int8", "uint8", "int16", "bool"),
        )
    ),
    FusionPattern(_wrapped, 3, _WRAPPED, _CAST, ("int8", "uint8", "int16", "int32", "int64")),
    FusionPattern(_sandwich, 4, {"undone": (True, False), "two_operands": _FLAG}),
    FusionPattern(_transposed_product, 4, _PRODUCT),
    FusionPattern(
        _quantised_product, 3, _ACTIVATED | {"weight_axis": (None, 0, 1)}, ORDINARY_DATA, ("float32",)
    ),
    FusionPattern(
        _quantised_step,
        5,
        _ACTIVATED | {"recoded": _FLAG, "two_operands": _FLAG},
        ORDINARY_DATA,
        ("float32",),
    ),
    FusionPattern(_identities, 2, {"identity": tuple(_IDENTITIES)}, _SPECIAL, ("float32", "int32", "int64")),
    FusionPattern(_parts, 1.5, _PARTS, ORDINARY_DATA, ("float32", "int64")),
)
