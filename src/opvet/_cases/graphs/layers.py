"""The layers of a network as steps of a graph, with random attributes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._program import Recipe
from ..draft import Draft
from ..form import POSITIVE, TIES
from .value import GraphValue


def as_image(x: GraphValue) -> GraphValue:
    if x.rank == 4:
        return x
    return x.reshape((math.prod(x.shape[:-3]), *(1, 1, 1, *x.shape)[-3:]))


def _window(
    x: GraphValue, kernels: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """A kernel that fits, its stride and its padding."""
    rng = x.draft.rng
    size = rng.choice(kernels)
    kernel = tuple(min(size, extent) for extent in x.shape[2:])
    stride = rng.choice(((1, 1), (1, 1), (2, 2), (1, 2)))
    padded = rng.choice(((0, 0), (0, 0), (1, 1), (1, 1), (0, 1)))
    return kernel, stride, tuple(pad * (k // 2) for pad, k in zip(padded, kernel, strict=True))


def _swept(x: GraphValue, *window: tuple[int, ...]) -> tuple[int, ...]:
    """The spatial extents of the result of a window: a kernel, a stride and a padding."""
    return tuple((n + 2 * pad - k) // s + 1 for n, k, s, pad in zip(x.shape[2:], *window, strict=True))


def _filters(x: GraphValue, grouped: bool) -> tuple[int, int]:
    """The number of groups, and of output channels in each."""
    channels, rng = x.shape[1], x.draft.rng
    if grouped:
        groups = rng.choice([channels, *(count for count in (2, 3) if channels % count == 0)])
        return groups, rng.choice((1, 1, 2))
    return 1, rng.choice((channels, 1, 3, 8, 16))


def convolve(
    x: GraphValue, grouped: bool = False, weigh: Callable[[Sequence[int]], GraphValue] | None = None
) -> GraphValue:
    """A 2-D convolution. `weigh` makes the weight from its shape; by default it is a constant."""
    x = as_image(x)
    kernel, stride, padding = _window(x, (1, 3, 3, 2))
    groups, each = _filters(x, grouped)
    weight = (weigh or x.beside)((groups * each, x.shape[1] // groups, *kernel))
    # An integer kernel rounds its bias to its operands' scales, so with quantised weights it is whole.
    bias = x.beside((groups * each,), TIES if weigh else None).ref if x.draft.rng.random() < 0.6 else None
    shape = (x.shape[0], groups * each, *_swept(x, kernel, stride, padding))
    if x.draft.aten:
        args = {"stride": stride, "padding": padding, "groups": groups}
        return x.then("aten.conv2d", shape, input=x.ref, weight=weight.ref, bias=bias, **args)
    operands = {"X": x.ref, "W": weight.ref, **({"B": bias} if bias else {})}
    return x.then(
        "Conv", shape, **operands, kernel_shape=kernel, strides=stride, pads=padding * 2, group=groups
    )


def convolve_transposed(x: GraphValue) -> GraphValue:
    x, rng = as_image(x), x.draft.rng
    size, step = rng.choice((2, 3)), rng.choice((1, 2))
    groups, each = _filters(x, rng.random() < 0.3)
    weight, bias = x.beside((x.shape[1], each, size, size)).ref, x.beside((groups * each,)).ref
    shape = (x.shape[0], groups * each, *((n - 1) * step + size for n in x.shape[2:]))
    if x.draft.aten:
        args = {"bias": bias, "stride": (step, step), "groups": groups}
        return x.then("aten.conv_transpose2d.input", shape, input=x.ref, weight=weight, **args)
    return x.then("ConvTranspose", shape, X=x.ref, W=weight, B=bias, strides=(step, step), group=groups)


def pool(x: GraphValue, average: bool) -> GraphValue:
    x = as_image(x)
    kernel, stride, padding = _window(x, (2, 3))
    shape = (*x.shape[:2], *_swept(x, kernel, stride, padding))
    counted = x.draft.rng.random() < 0.5
    if x.draft.aten:
        op, own = ("aten.avg_pool2d", {"count_include_pad": counted}) if average else ("aten.max_pool2d", {})
        return x.then(op, shape, self=x.ref, kernel_size=kernel, stride=stride, padding=padding, **own)
    op, attributes = ("AveragePool", {"count_include_pad": int(counted)}) if average else ("MaxPool", {})
    return x.then(op, shape, X=x.ref, kernel_shape=kernel, strides=stride, pads=padding * 2, **attributes)


def batch_norm(x: GraphValue) -> GraphValue:
    x = x if x.rank > 1 else as_image(x)
    scale, shift, mean = (x.beside(x.shape[1:2], Recipe()).ref for _ in range(3))
    variance, epsilon = x.beside(x.shape[1:2], POSITIVE).ref, x.draft.rng.choice((1e-5, 0.5))
    if x.draft.aten:
        mode = {"training": False, "momentum": 0.1, "eps": epsilon, "cudnn_enabled": True}
        statistics = {"running_mean": mean, "running_var": variance}
        return x.then("aten.batch_norm", input=x.ref, weight=scale, bias=shift, **statistics, **mode)
    statistics = {"input_mean": mean, "input_var": variance}
    return x.then("BatchNormalization", X=x.ref, scale=scale, B=shift, **statistics, epsilon=epsilon)


def layer_norm(x: GraphValue) -> GraphValue:
    count = x.draft.rng.choice((1, 1, min(2, x.rank)))
    scale, shift = (x.beside(x.shape[-count:]).ref for _ in range(2))
    epsilon = x.draft.rng.choice((1e-2, 0.5))  # a row may have become constant on its way here
    if x.draft.aten:
        args = {"weight": scale, "bias": shift, "eps": epsilon}
        return x.then("aten.layer_norm", input=x.ref, normalized_shape=x.shape[-count:], **args)
    return x.then("LayerNormalization", X=x.ref, Scale=scale, B=shift, axis=-count, epsilon=epsilon)


def upsample(x: GraphValue) -> GraphValue:
    x = as_image(x)
    factors = x.draft.rng.choice(((2, 2), (2, 2), (1, 2), (4, 1)))
    shape = (*x.shape[:2], *(n * factor for n, factor in zip(x.shape[2:], factors, strict=True)))
    mode = x.draft.rng.choice(("nearest", "linear"))
    if not x.draft.aten:
        scales = x.draft.literal("scales", (1, 1, *factors), "float32")
        return x.then("Resize", shape, X=x.ref, roi=None, scales=scales, mode=mode)
    args = {"input": x.ref, "output_size": shape[2:], "scale_factors": None}
    if mode == "nearest":
        return x.then("aten.upsample_nearest2d.vec", shape, **args)
    return x.then("aten.upsample_bilinear2d.vec", shape, **args, align_corners=False)


def linear(x: GraphValue) -> GraphValue:
    """A matrix product with its own addend."""
    rng, width = x.draft.rng, x.shape[-1]
    rows = math.prod(x.shape[:-1])
    x = x if x.rank == 2 else x.reshape((rows, width))
    columns = rng.choice((rows, width, 3, 8))
    alpha, beta = rng.choice(((1.0, 1.0), (1.0, 1.0), (2.0, 1.0), (-0.5, 2.0)))
    addend, shape = x.beside((columns,)).ref, (rows, columns)
    if x.draft.aten:
        weight = x.beside((width, columns)).ref
        return x.then("aten.addmm", shape, self=addend, mat1=x.ref, mat2=weight, alpha=alpha, beta=beta)
    transposed = rng.getrandbits(1)
    operands = {"A": x.ref, "B": x.beside((columns, width) if transposed else (width, columns)).ref}
    operands |= {"C": addend} if rng.random() < 0.6 else {}
    return x.then("Gemm", shape, **operands, transB=transposed, alpha=alpha, beta=beta)


class Coding(NamedTuple):
    """The parameters of a quantiser: its scale, its integer dtype and its zero point."""

    scale: float
    codes: str
    zero: int


def coding(draft: Draft) -> Coding:
    """A random quantiser. Its scale is a power of two, so that dividing by it is exact."""
    origins = (("uint8", 128), ("int8", 0), ("uint8", 0), ("uint8", 20), ("int8", -100))
    return Coding(draft.rng.choice((0.125, 0.125, 0.5, 2**-6)), *draft.rng.choice(origins))


def through_codes(x: GraphValue, how: Coding | None = None) -> GraphValue:
    """Quantise a value, and dequantise it again."""
    draft = x.draft
    scale, codes, zero = how or coding(draft)
    if draft.aten:
        least, most = (0, 255) if codes == "uint8" else (-128, 127)
        args = {"scale": scale, "zero_point": zero, "quant_min": least, "quant_max": most}
        return x.then("aten.fake_quantize_per_tensor_affine", self=x.ref, **args)
    step, origin = x.number(scale).ref, draft.literal("zero_point", zero, codes)
    quantised = x.then("QuantizeLinear", None, codes, x=x.ref, y_scale=step, y_zero_point=origin)
    return x.then("DequantizeLinear", x=quantised.ref, x_scale=step, x_zero_point=origin)
