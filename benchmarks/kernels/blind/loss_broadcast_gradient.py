"""The backward pass takes the incoming gradient to be contiguous. That of `loss.sum()` is broadcast."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def squared_error(X, Y, OUT, columns, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(X + row * columns + at, at < columns, other=0).to(tl.float32)
    y = tl.load(Y + row * columns + at, at < columns, other=0).to(tl.float32)
    tl.store(OUT + row, tl.sum((x - y) * (x - y)))


@triton.jit
def gradient(X, Y, DOUT, DX, columns, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(X + row * columns + at, at < columns).to(tl.float32)
    y = tl.load(Y + row * columns + at, at < columns).to(tl.float32)
    tl.store(DX + row * columns + at, 2 * (x - y) * tl.load(DOUT + row).to(tl.float32), at < columns)


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        x, y, out = x.contiguous(), y.contiguous(), x.new_empty(len(x))
        squared_error[(len(x),)](x, y, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
        ctx.save_for_backward(x, y)
        return out

    @staticmethod
    def backward(ctx, dout):
        x, y = ctx.saved_tensors
        dx, dout = torch.empty_like(x), dout if FAULTY else dout.contiguous()
        gradient[(len(x),)](x, y, dout, dx, x.shape[1], triton.next_power_of_2(x.shape[1]))
        return dx, -dx


def kernel(x, y):
    assert x.ndim == 2 and x.shape == y.shape and x.dtype == y.dtype in FLOATS and x.shape[1] <= 16384
    return Loss.apply(x, y)


def reference(x, y):
    return (x - y).square().sum(1)


torch.manual_seed(0)
inputs = (torch.randn(6, 64, device=DEVICE, requires_grad=True), torch.randn(6, 64, device=DEVICE))
