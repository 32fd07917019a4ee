"""Four programs share the rows of the weight's gradient, and the rows that are left over belong to none."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def partial_sums(X, DOUT, DW, rows, columns, each, BLOCK: tl.constexpr):
    part, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for row in range(part * each, tl.minimum((part + 1) * each, rows)):
        x = tl.load(X + row * columns + at, at < columns, other=0).to(tl.float32)
        total += x * tl.load(DOUT + row * columns + at, at < columns, other=0).to(tl.float32)
    tl.store(DW + part * columns + at, total, at < columns)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, dout):
        x, weight = ctx.saved_tensors
        rows, columns = x.shape
        each = max(rows // 4, 1) if FAULTY else triton.cdiv(rows, 4)
        parts, block = x.new_empty(4, columns, dtype=torch.float32), triton.next_power_of_2(columns)
        partial_sums[(4,)](x.contiguous(), dout.contiguous(), parts, rows, columns, each, block)
        return dout * weight, parts.sum(0).to(weight.dtype)


def kernel(x, weight):
    assert x.ndim == 2 and weight.shape == x.shape[1:] and x.dtype == weight.dtype in FLOATS
    assert max(x.shape) <= 16384
    return Scale.apply(x, weight)


def reference(x, weight):
    return x * weight


torch.manual_seed(0)
inputs = tuple(torch.randn(shape, device=DEVICE, requires_grad=True) for shape in [(8, 64), (64,)])
