"""PyTorch's losses on two operands, and the distances that others are made of."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..._program import Recipe
from ..draft import Draft
from ..form import FILTERED, FLOATS, ORDINARY, POSITIVE, TIES, Data, Family, Form, Role
from .axes import ALONG, PLACES, RANKS, along, elements

_ELEMENTS = {"length": Role((3, 19)), "rows": Role((3, 7))}
_POINTS = {"width": Role((2, 9)), "rows": Role((2, 9)), "others": Role((2, 9))}
_REDUCTIONS = {"reduction": (1, 0, 2), **RANKS}  # the mean, none, and the sum
_WEIGHTED = {"weighted": (False, True)}
_PROBABILITIES = Recipe("uniform", 0, 0.02, 0.98)
_LABELS = Recipe("integers", 0, 0, 1)
_DIFFERENCES = replace(FILTERED, usual=(ORDINARY, TIES), first=("large",))
_GIVEN = replace(_DIFFERENCES, first=())


def _of_differences(draft: Draft) -> None:
    shape = elements(draft)
    x, target = draft.operand("x", shape), draft.operand("target", shape)
    draft.call(self=x, target=target, **draft.pick("reduction", "beta", "delta"))


def _cross_entropy(draft: Draft) -> None:
    shape, logits = elements(draft), "logits" in draft.op
    x = draft.operand("x", shape) if logits else draft.given("x", shape, _PROBABILITIES)
    target = draft.given("target", shape, _PROBABILITIES if draft["soft"] else _LABELS)
    weights = {"weight": draft.parameter("w", shape, POSITIVE)} if draft["weighted"] else {}
    if draft.get("by_class"):
        weights["pos_weight"] = draft.parameter("pos_weight", shape[-1:], POSITIVE)
    draft.call(self=x, target=target, **weights, reduction=draft["reduction"])


def _divergence(draft: Draft) -> None:
    shape = elements(draft)
    target = draft.given("target", shape, ORDINARY if draft["log_target"] else _PROBABILITIES)
    draft.call(self=draft.operand("x", shape), target=target, **draft.pick("reduction", "log_target"))


def _similarity(draft: Draft) -> None:
    shape, axis = along(draft)
    draft.call(x1=draft.operand("a", shape), x2=draft.operand("b", shape), dim=axis)


def _distances(draft: Draft) -> None:
    batch, width = draft["batch"], draft["width"]
    draft.work = math.prod(batch) * draft["rows"] * draft["others"] * width
    a, b = (
        draft.operand("a", (*batch, draft["rows"], width)),
        draft.operand("b", (*batch, draft["others"], width)),
    )
    draft.call(x1=a, x2=b, **draft.pick("p", "compute_mode"))


def _form(
    name: str,
    write: Callable[[Draft], None],
    weight: float,
    attributes: Mapping[str, Sequence[Any]],
    data: Data = _DIFFERENCES,
) -> Form:
    return Form(f"aten.{name}", write, _ELEMENTS, {**attributes, **_REDUCTIONS}, FLOATS, data, weight)


_BINARY = _WEIGHTED | {"soft": (False, True)}
_NORMS = {"p": (2.0, 1.0, math.inf, 3.0), "compute_mode": (2, None, 1), "batch": ((), (2,))}

FAMILY = Family(
    "losses",
    (
        _form("mse_loss", _of_differences, 1.5, {}),
        _form("l1_loss", _of_differences, 0.5, {}),
        _form("smooth_l1_loss", _of_differences, 0.7, {"beta": (None, 0.25, 2.5, 0.0)}),
        _form("huber_loss", _of_differences, 0.7, {"delta": (None, 0.25, 2.5)}),
        _form("binary_cross_entropy", _cross_entropy, 0.7, _BINARY, _GIVEN),
        _form("binary_cross_entropy_with_logits", _cross_entropy, 1, _BINARY | {"by_class": (False, True)}),
        _form("kl_div", _divergence, 0.4, {"log_target": (False, True)}),
        Form("aten.cosine_similarity", _similarity, ALONG, PLACES, FLOATS, _GIVEN, 0.5),
        Form("aten.cdist", _distances, _POINTS, _NORMS, ("float32", "float64"), _GIVEN, 0.7),
    ),
    ("loss",),
    backward_kernels=True,
)
