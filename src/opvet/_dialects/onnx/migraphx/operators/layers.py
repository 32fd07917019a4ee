"""Products, windows and reductions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ...kernels.registry import axis_of, require
from ..builder import RULES, Builder, Shaped, rule
from ..instructions import Unmapped

_Ints = Sequence[int]
REDUCTIONS = {f"reduce_{name.lower()}": f"Reduce{name}" for name in ("Sum", "Mean", "Prod", "Max", "Min")}
POOLS = ("AveragePool", "MaxPool", "LpPool")  # in the order of `pooling_mode`


def _pads(x: Shaped, padding: _Ints, padding_mode: int, *others: _Ints) -> tuple[int, ...]:
    """MIGraphX's padding as ONNX's pads. It has one number for each axis, or two in ONNX's order."""
    if padding_mode:
        raise Unmapped("with a padding_mode, which is for dynamic shapes")
    axes = len(x.lens) - 2
    require(
        len(padding) in (axes, 2 * axes) and all(len(other) == axes for other in others),
        f"its attributes are not for the {axes} spatial axes of {list(x.lens)}",
    )
    require(min(padding) >= 0 and min(map(min, others)) > 0, "an attribute is out of range")
    return tuple(padding) * (2 if len(padding) == axes else 1)


def _convolution(
    op: str,
    g: Builder,
    x: Shaped,
    w: Shaped,
    /,
    *,
    padding: _Ints = (0, 0),
    stride: _Ints = (1, 1),
    dilation: _Ints = (1, 1),
    group: int = 1,
    padding_mode: int = 0,
) -> Shaped:
    pads = _pads(x, padding, padding_mode, stride, dilation)
    require(x.dtype == w.dtype, f"its operands are {x.dtype} and {w.dtype}")
    channels = w.lens[0] if op == "ConvTranspose" else w.lens[1] * group
    require(x.lens[1] == channels, f"the weights are for {channels} channels, and the input has {x.lens[1]}")
    if op == "ConvInteger" and not x.dtype.endswith("int8"):
        op, x, w = "Conv", g.cast(x, "float32"), g.cast(w, "float32")
    result = g.add(op, x, w, pads=pads, strides=tuple(stride), dilations=tuple(dilation), group=group)
    require(min(result.lens) > 0, "its result is empty")
    return result


RULES["convolution"] = partial(_convolution, "Conv")
RULES["quant_convolution"] = partial(_convolution, "ConvInteger")
RULES["convolution_backwards"] = RULES["deconvolution"] = partial(_convolution, "ConvTranspose")


@rule()
def dot(g: Builder, a: Shaped, b: Shaped) -> Shaped:
    return _product("MatMul", g, a, b)


def _product(op: str, g: Builder, a: Shaped, b: Shaped) -> Shaped:
    require(
        len(a.lens) == len(b.lens) >= 2 and a.lens[:-2] == b.lens[:-2] and a.dtype == b.dtype,
        f"{a.dtype}{list(a.lens)} and {b.dtype}{list(b.lens)} cannot be multiplied",
    )
    return g.add(op, a, b.source if b.source and b.source.lens[-2:] == b.lens[-2:] else b)


@rule()
def quant_dot(g: Builder, a: Shaped, b: Shaped) -> Shaped:
    if a.dtype.startswith("float8"):
        return dot(g, g.cast(a, "float32"), g.cast(b, "float32"))
    if not a.dtype.endswith("int8"):
        raise Unmapped(f"on {a.dtype}")
    return _product("MatMulInteger", g, a, b)


@rule()
def pooling(
    g: Builder,
    x: Shaped,
    *,
    mode: int = 0,
    padding: _Ints = (0, 0),
    stride: _Ints = (1, 1),
    lengths: _Ints = (1, 1),
    dilations: _Ints | None = None,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    lp_order: int = 2,
    padding_mode: int = 0,
    dyn_global: bool = False,
) -> Shaped:
    op, axes = POOLS[mode], len(x.lens) - 2
    settings = {"p": lp_order} if op == "LpPool" else {}
    if dyn_global:
        return g.add(f"Global{op}", x, **settings)
    dilations = dilations or (1,) * axes
    pads = _pads(x, padding, padding_mode, stride, lengths, dilations)
    overhangs = False
    for axis, extent in enumerate(x.lens[2:]):
        before, after = pads[axis], pads[axis + axes]
        room = extent + before + after - dilations[axis] * (lengths[axis] - 1) - 1
        require(room >= 0, "its window is larger than its input")
        windows = (room + (stride[axis] - 1) * bool(ceil_mode)) // stride[axis] + 1
        overhangs |= bool(ceil_mode and room % stride[axis])
        # MIGraphX keeps windows that ONNX drops or leaves open, and bounds a divisor by the leading pad.
        if (windows - 1) * stride[axis] >= extent + before or before >= lengths[axis]:
            raise Unmapped("with a window that lies in the padding alone")
        if op == "AveragePool" and count_include_pad and (after > before or (after < before and overhangs)):
            raise Unmapped("that counts unequal pads in an average")
    if op == "AveragePool" and count_include_pad:
        settings["count_include_pad"] = 1
    if overhangs:
        settings["ceil_mode"] = 1
    dilated = tuple(dilations) if max(dilations) > 1 else None
    window = {"kernel_shape": tuple(lengths), "strides": tuple(stride), "pads": pads, "dilations": dilated}
    return g.add(op, x, **window, **settings)


@rule()
def lrn(
    g: Builder, x: Shaped, *, alpha: float = 0.0001, beta: float = 0.75, bias: float = 1.0, size: int = 1
) -> Shaped:
    return g.add("LRN", x, alpha=alpha, beta=beta, bias=bias, size=size)


@rule()
def resize(
    g: Builder,
    x: Shaped,
    *,
    scales: Sequence[float] = (),
    sizes: _Ints = (),
    mode: str = "nearest",
    nearest_mode: str = "floor",
    coordinate_transformation_mode: str = "",
) -> Shaped:
    transformation = coordinate_transformation_mode
    if transformation not in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"):
        raise Unmapped(f"with coordinate_transformation_mode {transformation!r}")
    if mode not in ("nearest", "linear") or (mode == "linear" and "float" not in x.dtype):
        raise Unmapped(f"with mode {mode!r} on {x.dtype}")
    require(bool(scales) != bool(sizes), "it takes either scales or sizes")
    # MIGraphX multiplies in float32, where 0.7 * 10 is 7.
    lens = list(sizes) or [int(n) for n in np.array(scales, np.float32) * np.array(x.lens, np.float32)]
    settings = {"mode": mode, "coordinate_transformation_mode": transformation}
    settings |= {"nearest_mode": nearest_mode} if mode == "nearest" else {}
    if sizes or transformation == "align_corners":
        return g.add("Resize", x, None, None, g.constant(lens), **settings)
    result = g.add("Resize", x, None, g.constant(scales, "float32"), **settings)
    if list(result.lens) != lens:
        raise Unmapped(f"with scales {list(scales)}, from which ONNX gets another shape")
    return result


def _along(op: str, g: Builder, x: Shaped, /, *, axis: int = 1) -> Shaped:
    return g.add(op, x, axis=axis_of(axis, len(x.lens)))


def _reduce(op: str, g: Builder, x: Shaped, /, *, axes: _Ints = ()) -> Shaped:
    require(axes, "it has no axes")
    return g.add(op, x, g.constant(sorted({axis_of(axis, len(x.lens)) for axis in axes})))


def _quantifier(op: str, g: Builder, x: Shaped, /, *, axes: _Ints = ()) -> Shaped:
    return g.cast(_reduce(op, g, g.cast(g.cast(x, "bool"), "int32"), axes=axes), x.dtype)


def _position(op: str, g: Builder, x: Shaped, /, *, axis: int = 0, select_last_index: bool = False) -> Shaped:
    return g.add(op, x, axis=axis, select_last_index=int(select_last_index))


RULES.update({name: partial(_reduce, op) for name, op in REDUCTIONS.items()})
RULES.update(
    softmax=partial(_along, "Softmax"),
    logsoftmax=partial(_along, "LogSoftmax"),
    reduce_any=partial(_quantifier, "ReduceMax"),
    reduce_all=partial(_quantifier, "ReduceMin"),
    argmax=partial(_position, "ArgMax"),
    argmin=partial(_position, "ArgMin"),
)


@rule()
def topk(g: Builder, x: Shaped, *, k: int = 1, axis: int = 0, largest: bool = True) -> tuple[Shaped, ...]:
    return tuple(g.add_all("TopK", 2, x, g.constant([k]), axis=axis, largest=int(largest)))


@rule()
def prefix_scan_sum(
    g: Builder, x: Shaped, *, axis: int = 0, exclusive: bool = False, reverse: bool = False
) -> Shaped:
    along = g.constant(axis_of(axis, len(x.lens)))
    return g.add("CumSum", x, along, exclusive=int(exclusive), reverse=int(reverse))
