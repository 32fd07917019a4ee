"""Eager PyTorch on an NVIDIA GPU. The giant cases need 40 GB of its memory."""

import torch
import torch.nn.functional as F

from .fault import Call

PACKAGES = ("torch",)

aten = torch.ops.aten
ROWS = [[1.0, 2], [3, 4]]


class Giant(Call):
    """A function that repeats its operands `count` times. Its result is the same for any count."""

    def __init__(self, function, *operands, count, **more):
        super().__init__(function, *operands, **more)
        self.count = count


def run(fault):
    count = {"count": fault.count} if isinstance(fault, Giant) else {}
    result = fault.function(*(operand.cuda() for operand in fault.inputs()), **count).cpu()
    torch.cuda.empty_cache()
    return result.float() if result.dtype == torch.bfloat16 else result


def half(values):
    return torch.as_tensor(values).half()


def gradient(function, x):
    y = function(x.requires_grad_())
    return torch.autograd.grad(y, x, torch.ones_like(y))[0]


def attend_to_unaligned_values(query, values, mask):
    return F.scaled_dot_product_attention(query, query, values[5:].view(1, 1, 2, 8), mask)[0, 0, :, 0]


SIGNS = half([1.0, -1] * 512)

FAULTS = {
    "pool-out": Call(lambda x: F.avg_pool2d(x, 1, out=x.new_zeros(1, 2, 2).mT), [ROWS], expected=[ROWS]),
    "embedding-renorm-strided": Call(
        lambda w, at: aten.embedding_renorm_(w.mT, at, 1.0, 1.0), [[1.0, 3], [1, 1]], [0],
        expected=[[0.5, 0.5], [3, 1]],
    ),
    "avg-pool-gradient-channels-last": Call(
        lambda x: gradient(lambda x: F.avg_pool2d(x.permute(0, 3, 1, 2), 4, 1, 2), x).flatten(),
        torch.ones(1, 1, 1, 2), expected=[0.25, 0.25],
    ),
    "eigvals-changes-input": Call(
        lambda x: x + 0 * torch.linalg.eigvals(x).real.sum(), torch.tensor(ROWS).T, expected=[[1, 3], [2, 4]]
    ),
    "hardsigmoid-float64": Call(F.hardsigmoid, torch.ones(1).double(), expected=[2 / 3], rtol=1e-12),
    "logcumsumexp-half": Call(
        lambda x: x.logcumsumexp(0)[-1, 0], torch.zeros(4096, 2).half(), expected=8.318, rtol=1e-2
    ),
    "label-smoothing-half": Call(
        lambda x, target: F.cross_entropy(x, target, label_smoothing=0.5), torch.zeros(64, 512).half(),
        [0] * 64, expected=6.238, rtol=1e-2,
    ),
    "group-norm-half-mean": Call(
        lambda x: F.group_norm(x, 1).flatten(), half([[[2048.0, 2050]]]), expected=[-1, 1], rtol=1e-2
    ),
    "attention-unaligned": Call(
        attend_to_unaligned_values, torch.zeros(1, 1, 2, 8).half(), half([99.0] * 5 + [1] * 8 + [3] * 8),
        torch.zeros(2, 2).half(), throws="misaligned address", kills=True, expected=[2, 2],
    ),
    "attention-strides-throws": Call(
        lambda x: F.scaled_dot_product_attention(x, x.as_strided(x.shape, (4, 1, 1, 1)), x).flatten(),
        torch.ones(1, 1, 1, 4), throws="no kernel found", expected=[1] * 4,
    ),
    "batch-norm-bias-gradient": Call(
        lambda x, mean, variance, bias: gradient(lambda b: F.batch_norm(x, mean, variance, bias=b), bias),
        [[[1.0, 1]]], [1.0], [1.0], [1.0], throws="does not have a device", expected=[2],
    ),
    "channel-shuffle-transposed": Call(
        lambda x: F.channel_shuffle(x, 1), torch.tensor([[ROWS]]).mT, throws="view size",
        expected=[[[[1, 3], [2, 4]]]],
    ),
    "pdist-nan": Call(lambda x: F.pdist(x, torch.inf), [[1.0], [torch.nan]], expected=[torch.nan]),
    "index-add-half": Call(
        lambda x, at, terms: x.index_add(0, at, terms), half([0.0]), [0] * 4096, torch.ones(4096).half(),
        expected=[4096],
    ),
    "layer-norm-giant": Giant(
        lambda x, count=2: F.layer_norm(x.repeat(count, 1), [1024])[-1, :2], SIGNS, count=2**22 + 1,
        expected=[1, -1],
    ),
    "cummax-giant": Giant(
        lambda x, count=2: x.repeat(count, 1).cummax(1).values[-1, :2], SIGNS, count=2**21 + 1,
        throws="illegal memory access", kills=True, expected=[1, 1],
    ),
    "upsample-nearest-giant": Giant(
        lambda x, count=2: F.interpolate(x.repeat(count, 4, 1), 2)[-1, -1], SIGNS, count=2**19 + 1,
        throws="illegal memory access", kills=True, expected=[1, 1],
    ),
    "prod-giant": Giant(
        lambda x, count=2: torch.stack(x.view(-1, 1).repeat(1, count).prod(0).aminmax()), SIGNS,
        count=2**20 + 1, expected=[1, 1],
    ),
    "conv3d-giant": Giant(
        lambda x, weight, count=2: F.conv3d(x.repeat(2, count, 2, 1), weight)[-1, -1, -1, :2], SIGNS,
        torch.ones(2, 2, 1, 1, 1).half(), count=2**20, kills=True, expected=[2, -2],
    ),
}  # fmt: skip
