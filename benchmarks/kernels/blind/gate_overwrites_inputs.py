"""To save memory, the backward pass writes the gradients over the caller's inputs."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def gradients(A, B, DOUT, DA, DB, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(A + at, at < count).to(tl.float32), tl.load(B + at, at < count).to(tl.float32)
    dout, gate = tl.load(DOUT + at, at < count).to(tl.float32), tl.sigmoid(a)
    tl.store(DA + at, dout * b * (1 - gate) * gate, at < count)
    tl.store(DB + at, dout * gate, at < count)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a.contiguous(), b.contiguous())
        return a.sigmoid() * b

    @staticmethod
    def backward(ctx, dout):
        a, b = ctx.saved_tensors
        da, db = (a.detach(), b.detach()) if FAULTY else (torch.empty_like(a), torch.empty_like(b))
        gradients[(triton.cdiv(a.numel(), 1024),)](a, b, dout.contiguous(), da, db, a.numel(), 1024)
        return da, db


def kernel(a, b):
    assert a.shape == b.shape and a.dtype == b.dtype in FLOATS
    return Gate.apply(a, b)


def reference(a, b):
    return a.sigmoid() * b


torch.manual_seed(0)
inputs = tuple(torch.randn(8, 128, device=DEVICE, requires_grad=True) for _ in range(2))
