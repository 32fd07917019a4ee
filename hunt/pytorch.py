"""Eager PyTorch on the CPU."""

import torch
import torch.nn.functional as F

from .fault import Call

PACKAGES = ("torch",)

aten = torch.ops.aten
ROWS = [[1.0, 2], [3, 4]]
WINDOW = [1, 1], [1, 1], [0, 0], [1, 1]  # kernel size, dilation, padding, stride


def run(fault):
    return fault.function(*fault.inputs())


def strided(*shape):
    """A target for `out=` whose last two axes, both of 2, are transposed."""
    return torch.zeros(*shape, 2, 2).mT


def indices(*shape):
    return torch.zeros(*shape, 2, 2, dtype=torch.int64)


FAULTS = {
    "gelu-out": Call(lambda x: F.gelu(x, out=strided()), ROWS, expected=[[0.8413, 1.954], [2.996, 4]]),
    "avg-pool3d-out": Call(lambda x: F.avg_pool3d(x, 1, out=strided(1, 1)), [[ROWS]], expected=[[ROWS]]),
    "adaptive-avg-pool3d-out": Call(
        lambda x: aten.adaptive_avg_pool3d(x, [1, 2, 2], out=strided(1, 1)), [[ROWS]], expected=[[ROWS]]
    ),
    "adaptive-max-pool3d-out": Call(
        lambda x: aten.adaptive_max_pool3d(x, [1, 2, 2], out=strided(1, 1), indices=indices(1, 1))[0],
        [[ROWS]], expected=[[ROWS]],
    ),
    "fractional-max-pool-out": Call(
        lambda x, at: aten.fractional_max_pool2d(
            x, [1, 1], [2, 2], at, output=strided(1), indices=indices(1)
        )[0],
        [[[1.0, 0, 2], [0, 0, 0], [3, 0, 4]]], [[[0.0, 0]]], expected=[ROWS],
    ),
    "softmax-out": Call(
        lambda x: aten._softmax(x, 1, False, out=strided()), ROWS, expected=[[0.2689, 0.7311]] * 2
    ),
    "softmax-backward-out": Call(
        lambda g, y: aten._softmax_backward_data(g, y, 1, torch.float32, grad_input=strided()),
        ROWS, [[0.5, 0.5]] * 2, expected=[[-0.25, 0.25]] * 2,
    ),
    "im2col-out": Call(
        lambda x: aten.im2col(x, *WINDOW, out=strided(1)), [[[[1.0, 2]], [[3, 4]]]], expected=[ROWS]
    ),
    "col2im-out": Call(
        lambda x: aten.col2im(x, [2, 2], *WINDOW, out=strided(1, 1)), [[[1.0, 2, 3, 4]]], expected=[[ROWS]]
    ),
    "narrow-copy-out": Call(lambda x: torch.narrow_copy(x, 0, 0, 2, out=strided()), ROWS, expected=ROWS),
    "linear-out-stray": Call(
        lambda x, w, block: (F.linear(x, w, out=block[::2]), block)[1],
        [1.0], [[1.0], [2]], [9.0] * 4, expected=[1, 9, 2, 9],
    ),
    "matmul-out-throws": Call(
        lambda a, b: torch.matmul(a, b, out=strided()), [[[1.0], [2]], [[3], [4]]], [1.0],
        throws="must match the size", expected=ROWS,
    ),
    "flash-attention-strides": Call(
        lambda q, k: aten._scaled_dot_product_flash_attention_for_cpu(q.mT, k, k)[0],
        [[[[0.0, 0], [9, 9]]]], [[[[2.0, 0], [1, 3]]]], expected=[[[[1, 3], [1, 3]]]],
    ),
    "hardswish-overflow": Call(F.hardswish, [1e38], expected=[1e38]),
}  # fmt: skip
