"""Eager PyTorch on the CPU."""

import torch
import torch.nn.functional as F

from .fault import Call

PACKAGES = ("torch",)

aten = torch.ops.aten
ROWS = [[1.0, 2], [3, 4]]
PAIR = [[[[1.0]]], [[[2]]]]  # two images of one pixel
BLOCK, SPACED = [9.0] * 4, [1, 9, 2, 9]  # the memory round a target, before and after
WINDOW = [1, 1], [1, 1], [0, 0], [1, 1]  # kernel size, dilation, padding, stride


def run(fault):
    return fault.function(*fault.inputs())


def strided(*shape):
    """A target for `out=` whose last two axes, both of 2, are transposed."""
    return torch.zeros(*shape, 2, 2).mT


def spaced(block, rank):
    """A target for `out=` in every other element of the block."""
    return block[::2].view(2, *[1] * (rank - 1))


def indices(*shape):
    return torch.zeros(*shape, 2, 2, dtype=torch.int64)


def stepped(param, grad):
    """The parameter after a step of `SGD(lr=1, fused=True)`."""
    flags = dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    torch._fused_sgd_([param], [grad], [], weight_decay=0, momentum=0, lr=1, dampening=0, **flags)
    return param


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
        [1.0], [[1.0], [2]], BLOCK, expected=SPACED,
    ),
    "adaptive-avg-pool2d-out-stray": Call(
        lambda x, block: (aten.adaptive_avg_pool2d(x, [1, 1], out=spaced(block, 4)), block)[1],
        PAIR, BLOCK, expected=SPACED,
    ),
    "max-pool3d-out-stray": Call(
        lambda x, block, at: (
            aten.max_pool3d_with_indices(x, [1, 1, 1], out=spaced(block, 5), indices=at), block
        )[1],
        [[image] for image in PAIR], BLOCK, [[[[[0]]]]] * 2, expected=SPACED,
    ),
    "max-unpool2d-out-stray": Call(
        lambda x, at, block: (aten.max_unpool2d(x, at, [1, 1], out=spaced(block, 4)), block)[1],
        PAIR, [[[[0]]]] * 2, BLOCK, expected=SPACED,
    ),
    "soft-margin-out-stray": Call(
        lambda x, y, block: (aten.soft_margin_loss(x, y, out=block[0]), block)[1],
        [0.0, 0], [1.0, 1], BLOCK, expected=[0.6931, 9, 9, 9],
    ),
    "binary-cross-entropy-out-stray": Call(
        lambda x, y, block: (aten.binary_cross_entropy(x, y, out=block[0]), block)[1],
        [0.5, 0.5], [1.0, 1], BLOCK, expected=[0.6931, 9, 9, 9],
    ),
    "median-broadcast": Call(lambda x: x[:1].expand(3).median(0).values, [1.0, 9, 9], expected=1),
    "kron-transposed": Call(
        torch.kron, torch.tensor(ROWS).T, [[1.0], [1]],
        throws="view size", expected=[[1, 3], [1, 3], [2, 4], [2, 4]],
    ),
    "matmul-out-throws": Call(
        lambda a, b, out: torch.matmul(a, b, out=out), [[[1.0], [2]], [[3], [4]]], [1.0], strided(),
        throws="must match the size", expected=ROWS,
    ),
    "flash-attention-strides": Call(
        lambda q, k: aten._scaled_dot_product_flash_attention_for_cpu(q.mT, k, k)[0],
        [[[[0.0, 0], [9, 9]]]], [[[[2.0, 0], [1, 3]]]], expected=[[[[1, 3], [1, 3]]]],
    ),
    "group-norm-channels-last": Call(
        lambda x: F.group_norm(x.permute(0, 3, 1, 2), 1).flatten(), [[[[3000.0, 3001], [3000, 3001]]]],
        expected=[-1, -1, 1, 1],
    ),
    "as-strided-scatter-gradient": Call(
        lambda x, y: torch.autograd.grad(x.requires_grad_().as_strided_scatter(y, [1], [1]).sum(), x)[0],
        [1.0, 2, 3], [9.0], expected=[0, 1, 1],
    ),
    "hardswish-overflow": Call(F.hardswish, [1e38], expected=[1e38]),
    "soft-margin-overflow": Call(F.soft_margin_loss, [-100.0], [1.0], expected=100),
    "cross-entropy-half": Call(
        F.cross_entropy, torch.tensor([[0.0, 20]] * 4096).half(), torch.tensor([[1.0, 0]] * 4096).half(),
        expected=20,
    ),
    "antialias-one-column": Call(
        lambda x: F.interpolate(x, (4, 1), mode="bilinear", antialias=True).flatten(), [[[[1.0], [-1]]]],
        expected=[1, 0.5, -0.5, -1],
    ),
    "cov-zeroes-input": Call(
        lambda x, counts: x + 0 * torch.cov(x, fweights=counts).sum(), [[1.0], [2]], [7], expected=[[1], [2]]
    ),
    "instance-norm-gradient-channels-last": Call(
        lambda x, g: torch.autograd.grad(
            F.instance_norm(x.requires_grad_(), eps=1.0), x, g.permute(0, 3, 1, 2)
        )[0].flatten(),
        torch.ones(1, 2, 2, 1), [[[[1.0, 0]], [[1, 0]]]], expected=[0] * 4,
    ),
    "cosh-overflow": Call(lambda x: x.cosh()[0], [89.0] * 16, expected=2.2448e38),
    "cosine-similarity-half": Call(
        F.cosine_similarity, torch.ones(1, 1).half(), torch.zeros(1, 1).half(), expected=[0]
    ),
    "batch-norm-gradient-half-count": Call(
        lambda x: torch.autograd.grad(
            F.batch_norm(x.requires_grad_(), None, None, training=True), x, (x / 4).repeat(1, 2)[:, :1]
        )[0][0].round(decimals=2),
        torch.tensor([[1.0], [-1]]).repeat(33_000, 1).half(), expected=[0],
    ),
    "fused-sgd-half": Call(stepped, torch.ones(32).half(), torch.ones(32).half(), expected=[0] * 32),
    "fused-step-strides": Call(
        lambda param, grad: stepped(param, grad.T), torch.zeros(2, 2), ROWS, expected=[[-1, -3], [-2, -4]]
    ),
}  # fmt: skip
