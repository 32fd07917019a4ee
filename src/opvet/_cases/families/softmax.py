"""Softmax, and the losses that are built on it."""

from __future__ import annotations

from ..._program import Symbol
from ..._program.recipes import OVERFLOWING
from ..draft import Draft
from ..form import BATCH, NON_FINITE, POSITIVE, Data, Family, Form, Role, Seldom
from .axes import ALONG, PLACES, along

# Kernels subtract the largest score first; these classes show when they get that step wrong.
SCORES = Data(avoid=OVERFLOWING | {"subnormal"}, first=("far below zero", "large", "masked", "mostly -inf"))
_LOSS_DATA = Data(avoid=SCORES.avoid | NON_FINITE, first=("large",), sums=True)
_LOSS_ROLES = {"classes": Role((3, 12)), "batch": Role(BATCH.usual), "inner": Role()}
_LOSS = {
    "reduction": ("mean", "none", "sum"),
    "weighted": (False, True),
    "ignore_index": (None, 1, 0),
    "spatial": (False, True),
}


def _aten(draft: Draft) -> None:
    shape, axis = along(draft)
    dtype = {"dtype": Symbol("dtype", draft["result"])} if draft["result"] else {}
    draft.call(self=draft.operand("x", shape), dim=axis, **dtype)


def _onnx(draft: Draft) -> None:
    shape, axis = along(draft)
    default = 1 if draft.opset < 13 else len(shape) - 1
    implied = axis % len(shape) == default and axis >= 0
    draft.call(input=draft.operand("x", shape), **{} if implied else {"axis": axis})


def _loss(draft: Draft) -> None:
    batch, classes = draft["batch"], draft["classes"]
    inner = (draft["inner"],) if draft["spatial"] or "inner" in draft.point.aimed else ()
    scores = draft.operand("x", (batch, classes, *inner))
    target = draft.indices("target", (batch, *inner), classes)
    weights = {"weight": draft.parameter("w", (classes,), POSITIVE)} if draft["weighted"] else {}
    reduction = draft["reduction"]
    if reduction == "mean" and draft["ignore_index"] is not None and batch < 8:
        reduction = "sum"  # the mean of no target at all is not specified
    options = draft.pick("ignore_index", "label_smoothing")
    if draft.aten:
        code = ("none", "mean", "sum").index(reduction)
        draft.call(self=scores, target=target, **weights, reduction=code, **options)
    elif draft.op == "SoftmaxCrossEntropyLoss":
        named = {"weights": weights["weight"]} if weights else {}
        draft.call(scores=scores, labels=target, **named, reduction=reduction, **options)
    else:
        draft.call(input=scores, target=target, **weights, reduction=reduction, **options)


_ATEN = PLACES | {"result": Seldom((None, "float32"))}
_ONNX = PLACES | {"opset": (19, 11)}
_SMOOTHED = _LOSS | {"label_smoothing": (None, 0.25)}

FAMILY = Family(
    "softmax",
    (
        Form("aten.softmax.int", _aten, ALONG, _ATEN, data=SCORES, weight=14),
        Form("aten.log_softmax.int", _aten, ALONG, _ATEN, data=SCORES, weight=6),
        Form("aten.cross_entropy_loss", _loss, _LOSS_ROLES, _SMOOTHED, data=_LOSS_DATA, weight=2),
        Form("aten.nll_loss_nd", _loss, _LOSS_ROLES, _LOSS, data=_LOSS_DATA),
        Form("Softmax", _onnx, ALONG, _ONNX, data=SCORES, weight=8),
        Form("LogSoftmax", _onnx, ALONG, _ONNX, data=SCORES, weight=3),
        Form("Hardmax", _onnx, ALONG, _ONNX, data=Data(avoid=_LOSS_DATA.avoid, first=("ties",))),
        Form("SoftmaxCrossEntropyLoss", _loss, _LOSS_ROLES, _LOSS, data=_LOSS_DATA, weight=0.7),
        Form("NegativeLogLikelihoodLoss", _loss, _LOSS_ROLES, _LOSS, data=_LOSS_DATA, weight=0.7),
    ),
    backward_kernels=True,
)
