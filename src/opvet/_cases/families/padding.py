"""Padding with a constant or with the tensor's own edge, and cropping."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..._program import dtypes
from ..draft import Draft
from ..form import BATCH, EVERY_DTYPE, NUMBERS, Family, Form, Role, per_axis
from .axes import at_least, spatial, spatial_roles

_ONNX_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _pad(draft: Draft) -> None:
    mode, before, after = draft["mode"], draft["before"], draft["after"]
    if mode != "constant":  # cropping is specified only beside a constant
        before, after = tuple(map(abs, before)), tuple(map(abs, after))
    least = tuple(
        max(b, a) + 1 if mode in ("reflect", "circular") else 1 - min(b, 0) - min(a, 0)
        for b, a in zip(before, after, strict=True)
    )
    x = draft.operand("x", (draft["batch"], draft["channels"], *at_least(spatial(draft), least)))
    value = draft["value"] if mode == "constant" else None
    if value is not None and not dtypes.is_float(draft.dtype):
        value = abs(int(value))
    if draft.aten:
        pairs = zip(reversed(before), reversed(after), strict=True)
        draft.call(self=x, pad=tuple(pad for pair in pairs for pad in pair), mode=mode, value=value)
        return
    args: dict[str, Any] = {"data": x}
    leading = () if draft["with_axes"] else (0, int(draft["pad_channels"] and mode == "constant"))
    args["pads"] = draft.literal("pads", leading + before + leading + after)
    if value is not None or draft["with_axes"]:
        args["constant_value"] = None if value is None else draft.literal("value", value, draft.dtype)
    if draft["with_axes"]:
        args["axes"] = draft.literal("axes", range(-len(before), 0))
    draft.call(**args, mode=_ONNX_MODES[mode])


def _forms() -> Iterator[Form]:
    for rank, weight in ((2, 6.0), (1, 4.0), (3, 1.0)):
        roles = {**spatial_roles(rank, (3, 8)), "channels": Role((1, 4)), "batch": BATCH}
        attributes: dict[str, tuple[Any, ...]] = {
            "before": per_axis(rank, 1, 0, 2, -1, 5),
            "after": per_axis(rank, 1, 2, 0, -2, 4),
            "value": (None, 1.5, -7.0),
        }
        for mode, share in zip(
            _ONNX_MODES, (0.4, 0.3, 0.2, 0.1), strict=True
        ):  # each has a kernel of its own
            aten, name = {**attributes, "mode": (mode,)}, f"{rank}d {mode}"
            onnx = aten | {"with_axes": (False, True), "pad_channels": (False, True)}
            yield Form("aten.pad", _pad, roles, aten, NUMBERS, weight=weight * share, name=name)
            yield Form("Pad", _pad, roles, onnx, EVERY_DTYPE, weight=weight * share * 0.6, name=name)


FAMILY = Family("padding", tuple(_forms()), ("pad",), backward_kernels=True)
