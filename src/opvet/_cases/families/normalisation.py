"""Layer, RMS, group, instance and batch normalisation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..._program import Recipe, Ref
from ..draft import Draft
from ..form import BATCH, FLOATS, NORMALISED, POSITIVE, Family, Form, Role, Seldom, with_large_squares
from .axes import ALONG, PLACES, along, with_extent

_EPSILON = {"epsilon": (1e-5, 0.5, 1e-2, 1e-12)}
_AFFINE = {"affine": ("both", "none", "scale", "shift")}
_ROWS = {"width": Role((3, 17), least=2), "rows": Role((2, 6), least=0)}
_LAYER = {"axes": ("last", "last of 3", "last two", "all"), **_EPSILON, **_AFFINE}
_MAPS = {"channels": Role((2, 6)), "width": Role((3, 9), least=2), "batch": Role(BATCH.usual)}
_IMAGE = {"rank": (4, 3, 5), **_EPSILON, **_AFFINE}
_GROUPS = _IMAGE | {"groups": (2, 1, 3, 8)}


def _parameter(draft: Draft, name: str, shape: tuple[int, ...], recipe: Recipe | None = None) -> Ref:
    """Under autocast, the parameters stay in float32 beside an input in half precision."""
    wide = draft.get("autocast") and draft.dtype.endswith("float16")
    return draft.parameter(name, shape, recipe, "float32" if wide else "")


def _affine(draft: Draft, shape: tuple[int, ...]) -> tuple[Ref | None, Ref | None]:
    """ONNX always has a scale, and only LayerNormalization may lack a shift."""
    affine = draft["affine"]
    scaled = affine in ("both", "scale") or not draft.aten
    shifted = affine in ("both", "shift") or not (draft.aten or draft.op == "LayerNormalization")
    return (
        _parameter(draft, "scale", shape) if scaled else None,
        _parameter(draft, "shift", shape) if shifted else None,
    )


def _layer(draft: Draft) -> None:
    rows, width = draft["rows"], draft["width"]
    shape, count = {
        "last": ((rows, width), 1),
        "last of 3": ((2, rows, width), 1),
        "last two": ((rows, 3, width), 2),
        "all": ((max(rows, 1), width), 2),
    }[draft["axes"]]
    x, epsilon = draft.operand("x", shape), draft["epsilon"]
    scale, shift = _affine(draft, shape[-count:])
    if draft.op == "aten.rms_norm":
        draft.call(input=x, normalized_shape=shape[-count:], weight=scale, eps=epsilon)
    elif draft.aten:
        results = 3 if "native" in draft.op else 1
        draft.call_many(
            results, input=x, normalized_shape=shape[-count:], weight=scale, bias=shift, eps=epsilon
        )
    else:
        axis = -count if draft["negative_axis"] else len(shape) - count
        if draft.op == "RMSNormalization":
            draft.call(X=x, scale=scale, axis=axis, epsilon=epsilon)
        else:
            shifts = {"B": shift} if shift else {}
            draft.call_many(draft["results"], X=x, Scale=scale, **shifts, axis=axis, epsilon=epsilon)


def _image(draft: Draft) -> tuple[Ref, int]:
    channels, width = draft["channels"] * draft.get("groups", 1), draft["width"]
    extents = {2: (), 3: (width,), 4: (3, width), 5: (2, 2, width)}[draft.get("rank", 4)]
    return draft.operand("x", (draft["batch"], channels, *extents)), channels


def _group(draft: Draft) -> None:
    x, channels = _image(draft)
    scale, shift = _affine(draft, (channels,))
    if draft.aten:
        draft.call(input=x, num_groups=draft["groups"], weight=scale, bias=shift, eps=draft["epsilon"])
    else:
        draft.call(X=x, scale=scale, bias=shift, num_groups=draft["groups"], epsilon=draft["epsilon"])


def _by_channel(draft: Draft) -> None:
    """Batch and instance normalisation, by running statistics or by the input's own."""
    x, channels = _image(draft)
    scale, shift = _affine(draft, (channels,))
    own = draft.get("training", "nstance" in draft.op)
    mean = None if own else _parameter(draft, "mean", (channels,))
    variance = None if own else _parameter(draft, "variance", (channels,), POSITIVE)
    if draft.aten:
        statistics = {"running_mean": mean, "running_var": variance}
        mode = {"training" if "batch" in draft.op else "use_input_stats": own, "momentum": 0.1}
        draft.call(
            input=x, weight=scale, bias=shift, **statistics, **mode, eps=draft["epsilon"], cudnn_enabled=True
        )
    elif own:
        draft.call(input=x, scale=scale, B=shift, epsilon=draft["epsilon"])
    else:
        draft.call(X=x, scale=scale, B=shift, input_mean=mean, input_var=variance, epsilon=draft["epsilon"])


def _weight_norm(draft: Draft) -> None:
    shape, axis = along(draft)
    axis %= len(shape)
    if len(shape) == 1:
        shape = (*shape, 3)
    gain = draft.parameter("g", with_extent((1,) * len(shape), axis, shape[axis]), POSITIVE)
    draft.call(v=draft.operand("v", shape), g=gain, dim=axis)


def _lp(draft: Draft) -> None:
    shape, axis = along(draft)
    draft.call(input=draft.operand("x", shape), axis=axis, p=draft["p"])


def _by_attributes(draft: Draft) -> None:
    draft.call(X=_image(draft)[0], **draft.pick("size", "alpha", "beta", "bias", "axes"))


def _form(
    op: str,
    write: Callable[[Draft], None],
    roles: Mapping[str, Role],
    attributes: Mapping[str, Sequence[Any]],
    weight: float,
    opset: int = 19,
) -> Form:
    data = with_large_squares(NORMALISED) if "epsilon" in attributes else NORMALISED
    return Form(op, write, roles, attributes, FLOATS, data, weight, opset=opset)


_ONNX_LAYER = _LAYER | {"negative_axis": (True, False)}
_BATCH_RANKS = {"rank": (4, 2, 3, 5)}
_BATCH_MODES = {"training": (False, True), "autocast": Seldom((False, True))}
_NOT_EMPTY = ALONG | {"outer": Role((2, 3), least=2), "inner": Role(least=2)}
_FIRST_AXIS = PLACES | {"place": ("first of 2", "last of 2", "last of 3", "middle of 3")}
_LRN = {"size": (3, 5, 1, 7), "alpha": (0.5, None, 2.0), "beta": (None, 0.5, 1.0), "bias": (None, 2.0)}

FAMILY = Family(
    "normalisation",
    (
        _form("aten.layer_norm", _layer, _ROWS, _LAYER, 12),
        _form("aten.native_layer_norm", _layer, _ROWS, _LAYER, 1),
        _form("aten.rms_norm", _layer, _ROWS, _LAYER, 4),
        _form("aten.group_norm", _group, _MAPS, _GROUPS | _BATCH_RANKS, 6),
        _form("aten.batch_norm", _by_channel, _MAPS, _IMAGE | _BATCH_RANKS | _BATCH_MODES, 10),
        _form("aten.instance_norm", _by_channel, _MAPS, _IMAGE, 3),
        _form("aten._weight_norm", _weight_norm, _NOT_EMPTY, _FIRST_AXIS, 0.5),
        _form("LayerNormalization", _layer, _ROWS, _ONNX_LAYER | {"results": (1, 3)}, 6),
        _form("RMSNormalization", _layer, _ROWS, _ONNX_LAYER, 1.5, opset=23),
        _form("GroupNormalization", _group, _MAPS, _GROUPS, 2, opset=21),
        _form("BatchNormalization", _by_channel, _MAPS, _IMAGE | _BATCH_RANKS, 3),
        _form("InstanceNormalization", _by_channel, _MAPS, _IMAGE, 3),
        _form("LpNormalization", _lp, ALONG, PLACES | {"p": (2, 1)}, 1.5),
        _form("LRN", _by_attributes, _MAPS, _LRN, 1.5),
        _form("MeanVarianceNormalization", _by_attributes, _MAPS, {"axes": (None, (2, 3), (1, 2, 3))}, 0.7),
    ),
    ("normalization", "norm"),
    backward_kernels=True,
)
