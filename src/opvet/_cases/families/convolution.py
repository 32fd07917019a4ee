"""Convolutions: plain, grouped, depthwise and transposed, in one to three dimensions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..draft import Draft
from ..form import BATCH, FILTERED, Family, Form, Role, Seldom, per_axis
from .axes import at_least, spatial, spatial_roles


@dataclass(frozen=True)
class Geometry:
    """A convolution's shapes and attributes, in no dialect."""

    input: tuple[int, ...]
    weight: tuple[int, ...]
    out_channels: int
    groups: int
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]  # padding
    after: tuple[int, ...]
    output_padding: tuple[int, ...]


def geometry(draft: Draft, transposed: bool = False) -> Geometry:
    groups = draft.get("channels", draft.get("groups", 1))
    inner, outer = draft.get("in_channels", 1), draft.get("out_channels", draft.get("multiplier"))
    kernel = draft.get("kernel") or (draft["kernel_width"],)
    stride, dilation, before = draft["stride"], draft["dilation"], draft["padding"]
    after = tuple(max(pad + draft.get("more_after", 0), 0) for pad in before)
    spans = tuple((k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True))
    pads = tuple(b + a for b, a in zip(before, after, strict=True))
    output_padding: tuple[int, ...] = ()
    if transposed:
        output_padding = draft["output_padding"]
        stride = tuple(max(s, extra + 1) for s, extra in zip(stride, output_padding, strict=True))
        least = tuple(
            max(pad - span + s, 0) // s + 1 for pad, span, s in zip(pads, spans, stride, strict=True)
        )
        weight = (inner * groups, outer, *kernel)
    else:
        least = spans if draft.get("auto_pad") else tuple(s - pad for s, pad in zip(spans, pads, strict=True))
        weight = (outer * groups, inner, *kernel)
    extents = at_least(spatial(draft), least)
    if transposed or draft.get("auto_pad"):
        positions = math.prod(n * s for n, s in zip(extents, stride, strict=True))
    else:
        positions = math.prod(max(n - low, 0) + 1 for n, low in zip(extents, least, strict=True))
    unfolded = math.prod(kernel) * (outer if transposed else inner)
    draft.work = draft["batch"] * groups * positions * (outer + unfolded // 8)
    draft.work += groups * (400 + 40 * draft["batch"])  # the reference loops over groups and images
    shape = (draft["batch"], inner * groups, *extents)
    return Geometry(shape, weight, outer * groups, groups, stride, dilation, before, after, output_padding)


def _aten(draft: Draft) -> None:
    transposed = "output_padding" in draft.point.settings
    call = geometry(draft, transposed)
    unbatched = draft["unbatched"] and "batch" not in draft.point.aimed
    args: dict[str, Any] = {
        "input": draft.operand("x", call.input[unbatched:]),
        "weight": draft.weight("w", call.weight),
        "bias": draft.parameter("b", (call.out_channels,)) if draft["bias"] else None,
        "stride": call.stride,
        "padding": call.before,
        "dilation": call.dilation,
        "groups": call.groups,
    }
    if transposed:
        draft.call(**args, output_padding=call.output_padding)
    elif draft["auto_pad"]:
        draft.call(f"{draft.op}.padding", **args | {"stride": (1,) * len(call.stride), "padding": "same"})
    else:
        draft.call(**args)


def onnx_attributes(draft: Draft, call: Geometry) -> dict[str, Any]:
    attributes = {"strides": call.stride, "group": call.groups, "kernel_shape": call.weight[2:]}
    if draft.get("auto_pad"):  # runtimes are free to refuse it together with dilation
        return attributes | {"auto_pad": draft["auto_pad"]}
    return attributes | {"dilations": call.dilation, "pads": call.before + call.after}


def _onnx(draft: Draft) -> None:
    call = geometry(draft, draft.op == "ConvTranspose")
    args = {"X": draft.operand("x", call.input), "W": draft.weight("w", call.weight)}
    if draft["bias"]:
        args["B"] = draft.parameter("b", (call.out_channels,))
    specified = not (draft["auto_pad"] or "").startswith("SAME")
    extra = {"output_padding": call.output_padding} if any(call.output_padding) and specified else {}
    draft.call(**args, **onnx_attributes(draft, call), **extra)


_CHANNELS: dict[str, tuple[dict[str, Role], dict[str, Any]]] = {
    "": ({"out_channels": Role((2, 6)), "in_channels": Role((2, 5))}, {}),
    "pointwise": ({"in_channels": Role((2, 20)), "out_channels": Role((2, 12))}, {}),
    "depthwise": ({"channels": Role((2, 9))}, {"multiplier": (1, 2, 3)}),
    "grouped": ({"out_channels": Role((1, 4)), "in_channels": Role((2, 4))}, {"groups": (2, 3, 4, 8)}),
}


def space(rank: int, grouping: str = "") -> tuple[dict[str, Role], dict[str, Any]]:
    """The roles and attributes that convolutions share in both dialects."""
    channels, grouped = _CHANNELS[grouping]
    roles = {**channels, **spatial_roles(rank, (3, 6) if rank == 3 else (4, 11)), "batch": BATCH}
    attributes: dict[str, Any] = {
        "padding": per_axis(rank, 0, 1, 2, 3),
        "stride": per_axis(rank, 1, 2, 3, 4),
        "dilation": per_axis(rank, 1, 2, 3),
        "bias": (True, False),
        **grouped,
    }
    if rank == 1:
        roles["kernel_width"] = Role((1, 7))
    else:
        attributes["kernel"] = per_axis(2, 3, 1, 2, 5, 7, 4) + _LONG if rank == 2 else per_axis(3, 3, 1, 2, 4)
    if grouping == "pointwise":  # backends compute it as a matrix product, in a separate kernel
        ones = (1,) * rank
        attributes |= {
            "kernel": (ones,),
            "dilation": (ones,),
            "padding": ((0,) * rank,),
            "stride": (ones, (2,) * rank),
        }
        roles.pop("kernel_width", None)
    return roles, attributes


_LONG = ((11, 11), (16, 16), (1, 17), (33, 1))
_ONNX_PADDING = {"more_after": (0, 1, -1, 2), "auto_pad": Seldom((None, "SAME_UPPER", "SAME_LOWER", "VALID"))}


def _forms() -> Iterator[Form]:
    for rank, share in ((2, 1), (1, 0.5), (3, 0.25)):
        for grouping, weight in (("", 20), ("depthwise", 10), ("grouped", 6), ("pointwise", 5)):
            roles, shared = space(rank, grouping)
            transposed = {"output_padding": per_axis(rank, 0, 1, 2)}
            unbatched = {"unbatched": Seldom((False, True))}
            transpose = f"aten.conv_transpose{rank}d" + (".input" if rank > 1 else "")
            for op, write, own, part in (
                (f"aten.conv{rank}d", _aten, unbatched | {"auto_pad": Seldom((None, "same"))}, 1),
                (transpose, _aten, unbatched | transposed, 0.4),
                ("Conv", _onnx, _ONNX_PADDING, 0.6),
                ("ConvTranspose", _onnx, _ONNX_PADDING | transposed, 0.3),
            ):
                if grouping == "pointwise" and "output_padding" in own:
                    continue
                yield Form(
                    op,
                    write,
                    roles,
                    {**shared, **own},
                    data=FILTERED,
                    weight=weight * share * part,
                    operands=2,
                    name=f"{rank}d {grouping}".strip(),
                )


FAMILY = Family("convolution", tuple(_forms()), ("conv",), backward_kernels=True)
