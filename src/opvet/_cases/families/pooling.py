"""Pooling over windows: fixed, adaptive and global."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..._program import Ref
from ..draft import Draft
from ..form import BATCH, FILTERED, FLOATS, NORMALISED, SELECTED, Family, Form, Role, Seldom, per_axis
from .axes import at_least, spatial, spatial_roles

_MAXIMUM = replace(SELECTED, first=("all negative", "nan", "ties", "masked", "mostly -inf"))


def _image(draft: Draft, extents: tuple[int, ...]) -> Ref:
    return draft.operand("x", (draft["batch"], draft["channels"], *extents))


def _window(draft: Draft) -> tuple[Ref, tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """The input, the kernel, and the padding before and after, such that no window is all padding."""
    kernel = draft["kernel"]
    dilation = draft.get("dilation", (1,) * len(kernel))
    before = tuple(min(pad, k // 2) for pad, k in zip(draft.get("padding", kernel), kernel, strict=True))
    more = draft.get("more_after", 0)
    after = tuple(min(max(pad + more, 0), k - 1) for pad, k in zip(before, kernel, strict=True))
    spans = tuple((k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True))
    extents = at_least(spatial(draft), spans)
    positions = math.prod(n - span + 2 for n, span in zip(extents, spans, strict=True))
    draft.work = draft["batch"] * draft["channels"] * positions * math.prod(kernel) // 8
    return _image(draft, extents), kernel, before, after


def _aten(draft: Draft) -> None:
    x, kernel, padding, _ = _window(draft)
    options = draft.pick("stride", "dilation", "ceil_mode", "count_include_pad", "divisor_override")
    draft.call_many(2 if "indices" in draft.op else 1, self=x, kernel_size=kernel, padding=padding, **options)


def _onnx(draft: Draft) -> None:
    x, kernel, before, after = _window(draft)
    args: dict[str, Any] = {"kernel_shape": kernel, "strides": draft["stride"], **draft.pick("p")}
    if draft["auto_pad"]:
        args["auto_pad"] = draft["auto_pad"]
    else:
        args |= {"pads": before + after, "ceil_mode": int(draft["ceil_mode"])}
        if max(draft["dilation"]) > 1:
            args["dilations"] = draft["dilation"]
    if "count_include_pad" in draft.point.settings:
        args["count_include_pad"] = int(draft["count_include_pad"])
    indices = draft.get("indices")
    order = {"storage_order": 1} if indices == "column-major" and len(kernel) == 2 else {}
    draft.call_many(2 if indices else 1, X=x, **args, **order)


def _adaptive(draft: Draft) -> None:
    extents = spatial(draft)
    sizes = tuple(size or extent for size, extent in zip(draft["output_size"], extents, strict=True))
    draft.work = draft["batch"] * draft["channels"] * math.prod(sizes)
    draft.call_many(2 if "max" in draft.op else 1, self=_image(draft, extents), output_size=sizes)


def _global(draft: Draft) -> None:
    draft.call(X=_image(draft, spatial(draft)), **draft.pick("p"))


def _unpool(draft: Draft) -> None:
    kernel, extents = draft["kernel"], spatial(draft)
    whole = tuple(n * k for n, k in zip(extents, kernel, strict=True))
    x, shape = _image(draft, extents), (draft["batch"], draft["channels"], *extents)
    draft.work = math.prod(shape) * math.prod(kernel)
    if draft.aten:  # its indices count within one channel
        index = draft.indices("index", shape, math.prod(whole), unique=True)
        draft.call(self=x, indices=index, output_size=whole)
    else:
        index = draft.indices("index", shape, draft.work, unique=True)
        draft.call(X=x, I=index, kernel_shape=kernel, strides=kernel)


def _forms() -> Iterator[Form]:
    for rank, share in ((2, 1.0), (1, 0.4), (3, 0.3)):
        roles = {**spatial_roles(rank, (3, 6) if rank == 3 else (4, 11)), "channels": Role(), "batch": BATCH}
        window = {
            "ceil_mode": (False, True),
            "padding": per_axis(rank, 0, 1, 2),
            "stride": per_axis(rank, 2, 1, 3, 4),
            "kernel": (*per_axis(rank, 3, 2, 4, 5, 1), (9,) * rank),
        }
        dilated = window | {"dilation": per_axis(rank, 1, 2, 3)}
        counted = {"count_include_pad": (False, True)}
        divided = {"divisor_override": Seldom((None, 2))} if rank > 1 else {}
        padded = dilated | {"more_after": (0, 1, -1), "auto_pad": (None, "SAME_UPPER", "SAME_LOWER", "VALID")}
        sizes = {"output_size": per_axis(rank, 1, 3, 2, 0, 7, 13)}  # 0 keeps the extent
        indices = {"indices": (None, "row-major", "column-major")}
        for op, write, attributes, data, weight in (
            (f"aten.max_pool{rank}d", _aten, dilated, _MAXIMUM, 6),
            (f"aten.max_pool{rank}d_with_indices", _aten, dilated, _MAXIMUM, 2),
            (f"aten.avg_pool{rank}d", _aten, window | counted | divided, FILTERED, 7),
            (f"aten.adaptive_avg_pool{rank}d", _adaptive, sizes, FILTERED, 4),
            (f"aten.adaptive_max_pool{rank}d", _adaptive, sizes, _MAXIMUM, 1.5),
            ("MaxPool", _onnx, padded | indices, _MAXIMUM, 7),
            ("AveragePool", _onnx, padded | counted, FILTERED, 7),
            ("LpPool", _onnx, padded | {"p": (None, 1, 3)}, NORMALISED, 1),
            ("GlobalAveragePool", _global, {}, FILTERED, 1.5),
            ("GlobalMaxPool", _global, {}, _MAXIMUM, 1),
            ("GlobalLpPool", _global, {"p": (None, 1)}, NORMALISED, 0.4),
        ):
            dtypes = (*FLOATS, "int8", "uint8") if op == "MaxPool" else FLOATS
            yield Form(op, write, roles, attributes, dtypes, data, weight * share, name=f"{rank}d")


def _unpooling() -> Iterator[Form]:
    roles = {**spatial_roles(2, (2, 5)), "channels": Role((1, 3)), "batch": Role((1, 2))}
    for op in ("aten.max_unpool2d", "MaxUnpool"):
        yield Form(op, _unpool, roles, {"kernel": per_axis(2, 2, 3)}, weight=0.6)


FAMILY = Family("pooling", (*_forms(), *_unpooling()), ("pool",), backward_kernels=True)
