"""The behaviour of public bugs on hardware that is not at hand, in PyTorch's CPU kernels."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from .kernels import Call, plant

_CHANNEL_LIMIT = 1 << 16
_TEXEL = 4
_WORKERS = 4
_HALVES = (torch.float16, torch.bfloat16)
_SAME_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@plant("convolution", when=lambda c: c.weight.shape[0] > _CHANNEL_LIMIT and not c.transposed and c.x.ndim < 5)
def conv_channels_wrap(c: Call) -> torch.Tensor:
    right = c.run()
    result = torch.empty_like(right)
    for block in right.split(_CHANNEL_LIMIT, 1):
        result[:, : block.shape[1]] = block
    return result


@plant(
    "_to_copy", when=lambda c: (c.x.dtype, c.dtype) in ((torch.int8, torch.uint8), (torch.half, torch.int8))
)
def cast_through_float(c: Call) -> torch.Tensor:
    return c.run(x=c.x.clamp(min=0))


def _pair(values: list[int]) -> list[int]:
    return [values[0], values[-1]]


@plant("convolution", when=lambda c: c.transposed and c.x.ndim == 4 and any(c.output_padding))
def conv_transpose_shifted(c: Call) -> torch.Tensor:
    return c.run().roll(_pair(c.output_padding), (2, 3))


@plant(
    "convolution",
    when=lambda c: (
        c.padding[0] != c.padding[-1] and c.x.ndim == 4 and not c.transposed and torch.backends.mkldnn.enabled
    ),
)
def conv_unequal_padding(c: Call) -> torch.Tensor:
    c.run()  # refuses an invalid call
    rows, columns = c.padding
    padded = F.pad(c.x, (rows, 2 * columns, rows, rows))
    return c.run(x=padded[..., : c.x.shape[3] + 2 * columns], padding=[0, 0])


def _leaves_a_worker_idle(c: Call) -> bool:
    return c.x.ndim > 0 and c.x.numel() > 0 and c.x.shape[c.dim] <= _TEXEL * (_WORKERS - 1)


@plant("_softmax", when=_leaves_a_worker_idle)
def softmax_idle_worker(c: Call) -> torch.Tensor:
    right = c.run()
    powers = c.x.to(torch.promote_types(c.x.dtype, torch.float32)).exp()
    powers = powers.masked_fill(powers < torch.finfo(powers.dtype).tiny, 0)  # a GPU flushes subnormals
    unshifted = (powers / powers.sum(c.dim, keepdim=True)).to(right.dtype)
    return right.copy_(torch.where(c.x.amax(c.dim, keepdim=True) < 0, unshifted, right))


def _takes_the_general_depthwise_kernel(c: Call) -> bool:
    depthwise = c.groups > 1 and c.x.ndim == 4 and c.groups == c.x.shape[1] and not c.transposed
    return depthwise and c.weight.shape[2:] not in ((3, 3), (5, 5))


@plant("convolution", when=_takes_the_general_depthwise_kernel)
def depthwise_bias_alone(c: Call) -> torch.Tensor:
    result = c.run()
    return result.zero_() if c.bias is None else result.copy_(c.bias.reshape(-1, 1, 1))


@plant("convolution", when=lambda c: _takes_the_general_depthwise_kernel(c) and c.weight.shape[0] > _TEXEL)
def depthwise_first_channels(c: Call) -> torch.Tensor:
    result = c.run()
    result[:, _TEXEL:] = 0
    return result


def _mixes_integer_and_float(c: Call) -> bool:
    if not isinstance(c.other, torch.Tensor):
        return False
    if c.x.is_floating_point() == c.other.is_floating_point():
        return False
    integer = c.other if c.x.is_floating_point() else c.x
    return integer.dtype != torch.bool and not integer.is_complex()


@plant("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor", when=_mixes_integer_and_float)
def mixed_dtype_bits(c: Call) -> torch.Tensor:
    dtype = c.run().dtype
    name, integer = ("other", c.other) if c.x.is_floating_point() else ("x", c.x)
    return c.run(**{name: integer.to(_SAME_WIDTH[dtype.itemsize]).view(dtype)})


@plant(*(f"{op}.{overload}" for op in ("gt", "lt", "le", "ge", "eq") for overload in ("Tensor", "Scalar")))
def compare_last_texel(c: Call) -> torch.Tensor:
    result = c.run()
    if result.ndim and (remainder := result.shape[-1] % _TEXEL):
        result[..., -remainder:] = False
    return result


def promoted_product(c: Call) -> torch.Tensor:
    """`mm` or `bmm` with `out_dtype`, as GPUs have it."""
    if c.x.dtype != c.mat2.dtype:
        raise RuntimeError("input dtypes must be the same")
    if c.out_dtype != c.x.dtype and not (c.out_dtype == torch.float32 and c.x.dtype in _HALVES):
        raise RuntimeError("out_dtype must be the input dtype, or float32 for half inputs")
    return c.op.overloadpacket.default(c.x.to(c.out_dtype), c.mat2.to(c.out_dtype))


@plant("mm.dtype", "bmm.dtype")
def matmul_out_dtype_unwritten(c: Call) -> torch.Tensor:
    right = promoted_product(c)
    return right if c.out_dtype == c.x.dtype else torch.empty_like(right)
