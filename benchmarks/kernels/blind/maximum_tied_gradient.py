"""Each of several equal maxima gets the whole gradient, where they should share it."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def gradient(X, TOP, DOUT, DX, columns, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(X + row * columns + at, at < columns).to(tl.float32)
    wins = ((x == tl.load(TOP + row).to(tl.float32)) & (at < columns)).to(tl.float32)
    share = tl.load(DOUT + row).to(tl.float32) / (1.0 if FAULTY else tl.sum(wins))
    tl.store(DX + row * columns + at, share * wins, at < columns)


class Maximum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        top = x.amax(1).contiguous()
        ctx.save_for_backward(x.contiguous(), top)
        return top

    @staticmethod
    def backward(ctx, dout):
        x, top = ctx.saved_tensors
        dx, block = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
        gradient[(len(x),)](x, top, dout.contiguous(), dx, x.shape[1], FAULTY, block)
        return dx


def kernel(x):
    assert x.ndim == 2 and x.dtype in FLOATS and x.shape[1] <= 16384
    return Maximum.apply(x)


def reference(x):
    return x.amax(1)


torch.manual_seed(0)
inputs = (torch.randn(5, 64, device=DEVICE, requires_grad=True),)
