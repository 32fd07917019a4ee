"""Formulas that optimisers replace by one kernel: normalisation, activations, softmax and attention."""

from __future__ import annotations

import math
from dataclasses import replace

from ..._program import Recipe
from ..draft import Draft
from ..form import ASSORTED, ORDINARY, SIGNS
from .chains import DATA, ORDINARY_DATA, start
from .pattern import FusionPattern, shared
from .steps import partner
from .value import GraphValue

_AXES = {"last": [-1], "inner": [-2], "last two": [-2, -1], "first": [0]}


def _reduced(x: GraphValue, how: str, second: bool = False) -> GraphValue:
    """One of a formula's two reductions. The `second` may be over other axes than the first."""
    draft = x.draft
    axes = _AXES["inner" if second and draft["other_axis"] else draft["axes"]]
    axes = [axis % x.rank for axis in axes] if draft["positive_axes"] else axes
    # Without its axes, the result broadcasts along other ones, which only a cube allows.
    return x.reduce(how, axes, keep=not (draft["dropped"] and len(set(x.shape)) == 1))


def _affine(x: GraphValue) -> None:
    affine = x.draft["affine"]
    if affine == "any":
        x * partner(x) + partner(x, numbers=(1, -2))
    elif affine != "none":
        shape = (x.shape[-2], 1) if affine == "inner" else x.shape[-1:]
        scaled = x * x.beside(shape)
        if affine != "scale":
            scaled + x.beside(shape)


def _normalise(draft: Draft) -> None:
    x = start(draft, cube=draft["dropped"])
    if draft["skip"]:
        x += x.beside(x.shape if draft["skip"] == "full" else x.shape[-2:], constant=False)
    centred = shared(x - _reduced(x, "Mean")) if draft["centred"] else x
    squares = centred * centred if draft["power"] == "product" else centred.combine("Pow", draft["power"])
    variance, epsilon = _reduced(squares, draft["average"], second=True), draft["epsilon"]
    if draft["epsilon_outside"]:
        deviation = variance.map("Sqrt") + epsilon
    else:
        deviation = (variance + epsilon).map("Sqrt")
    _affine(centred * deviation.map("Reciprocal") if draft["reciprocal"] else centred / deviation)


def _nudged(draft: Draft, *constants: float) -> list[float]:
    """The formula's constants. One may be changed, so that fusing the formula would be wrong."""
    found = list(constants)
    if draft["nudged"] is not None:
        found[draft["nudged"] % len(found)] *= draft.rng.choice((2, 1.05, -1))
    return found


def _gelu(x: GraphValue) -> tuple[GraphValue, float]:
    root, one, half = _nudged(x.draft, math.sqrt(2), 1, 0.5)
    return shared((x / root).map("Erf")) + one, half


def _tanh_gelu(x: GraphValue) -> tuple[GraphValue, float]:
    cubic, scale, one, half = _nudged(x.draft, 0.044715, math.sqrt(2 / math.pi), 1, 0.5)
    return shared(((x + x.combine("Pow", 3) * cubic) * scale).map("Tanh")) + one, half


def _hard_swish(x: GraphValue) -> tuple[GraphValue, float]:
    shift, top, sixth = _nudged(x.draft, 3, 6, 1 / 6)
    return shared((x + shift).clip(0, abs(top))), sixth


def _swish(x: GraphValue) -> tuple[GraphValue, float]:
    rng = x.draft.rng
    slope = rng.choice((1, 1.702, -0.5))
    return shared((x if slope == 1 else x * slope).map(rng.choice(("Sigmoid", "Sigmoid", "HardSigmoid")))), 1


def _gated(draft: Draft) -> None:
    """An activation of the form x · gate(x) · factor."""
    x = start(draft)
    if draft["biased"]:
        x += partner(x)
    gate, factor = draft.rng.choice((_gelu, _gelu, _tanh_gelu, _swish, _hard_swish))(x)
    value = x.beside(x.shape, constant=False) if draft["other_value"] else x
    if factor == 1:
        value * gate
    elif draft["factor_on"] == "value":
        value * factor * gate
    elif draft["factor_on"] == "gate":
        value * (gate * factor)
    else:
        value * gate * factor


def _leak(draft: Draft) -> None:
    x = start(draft)
    x.combine(draft["choice"], shared(x * draft["slope"]))


def _softmax(draft: Draft) -> None:
    x = start(draft, cube=draft["dropped"])
    shifted = x - _reduced(x, "Max") if draft["shifted"] else x
    powers = shared(shifted.map("Exp"))
    total = _reduced(powers, "Sum", second=True)
    if draft["logarithm"]:
        shifted - total.map("Log")
    else:
        powers / total


def _masked(scores: GraphValue) -> GraphValue:
    draft, (batch, _, queries, keys) = scores.draft, scores.shape
    shape = {"keys": (batch, 1, 1, keys), "full": scores.shape, "queries": (queries, 1)}[draft["mask"]]
    if not draft["selected"]:
        return scores + scores.beside(shape, ORDINARY, constant=False)
    allowed = GraphValue(draft, draft.given("mask", shape, Recipe("mask"), "bool"), shape, "bool")
    return allowed.select(scores, scores.number(draft.rng.choice((-1e4, -1))))


def _attention(draft: Draft) -> None:
    keys, queries, size = draft["width"], draft["height"], draft["channels"]
    if draft["cube"] and not draft.point.aimed:
        keys = queries = size
    query = GraphValue.operand(draft, "q", (2, queries, 2, size)).permute((0, 2, 1, 3))
    key = GraphValue.operand(draft, "k", (2, keys, 2, size)).permute((0, 2, 3, 1))
    value = GraphValue.operand(draft, "v", (2, keys, 2, size)).permute((0, 2, 1, 3))
    scale, scaled = draft["scale"] or size**-0.5, draft["scaled"]
    scores = (query * scale if scaled == "query" else query) @ key
    if scaled == "scores":
        scores *= scale
    if scaled == "divided":
        scores /= 1 / scale
    if draft["mask"]:
        scores = _masked(scores)
    if scaled == "after mask":
        scores *= scale
    (shared(scores.softmax(draft["axis"])) @ value).permute((0, 2, 1, 3))


_REDUCTIONS = {
    "axes": tuple(_AXES),
    "dropped": (False, True),
    "other_axis": (False, True),
    "positive_axes": (False, True),
}
_NORMALISE = _REDUCTIONS | {
    "centred": (True, False),
    "power": (2, 4, "product"),
    "epsilon": (1e-5, 0.5),
    "epsilon_outside": (False, True),
    "affine": ("last", "any", "scale", "inner", "none"),
    "skip": (None, "full", "broadcast"),
    "average": ("Mean", "Sum"),
    "reciprocal": (False, True),
}
_GATED = {
    "nudged": (None, 0, 1, 2, 3),
    "factor_on": ("value", "product", "gate"),
    "other_value": (False, True),
    "biased": (False, True),
}
_ATTENTION = {
    "axis": (-1, -2, 1),
    "scale": (None, 1, -0.5),
    "scaled": ("scores", "divided", "query", "after mask", "nowhere"),
    "mask": (None, "keys", "full", "queries"),
    "selected": (False, True),
}

PATTERNS = (
    FusionPattern(_normalise, 4, _NORMALISE, ORDINARY_DATA),
    FusionPattern(_gated, 4, _GATED, replace(DATA, usual=(ORDINARY, ASSORTED))),
    FusionPattern(_leak, 0.7, {"slope": (0.25, 2, -1), "choice": ("Max", "Min")}),
    FusionPattern(
        _softmax, 1.2, _REDUCTIONS | {"shifted": (True, False), "logarithm": (False, True)}, ORDINARY_DATA
    ),
    FusionPattern(_attention, 3, _ATTENTION, replace(DATA, usual=(ORDINARY, SIGNS))),
)
