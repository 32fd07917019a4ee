"""The backward pass reads the incoming gradient as if it were contiguous."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def forward(A, B, OUT, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(A + at, at < count, 0).to(tl.float32), tl.load(B + at, at < count, 0).to(tl.float32)
    tl.store(OUT + at, a * tl.sigmoid(a) * b, at < count)


@triton.jit
def backward(A, B, INCOMING, DA, DB, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(A + at, at < count, 0).to(tl.float32), tl.load(B + at, at < count, 0).to(tl.float32)
    incoming, gate = tl.load(INCOMING + at, at < count, 0).to(tl.float32), tl.sigmoid(a)
    tl.store(DA + at, incoming * b * gate * (1 + a * (1 - gate)), at < count)
    tl.store(DB + at, incoming * a * gate, at < count)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        a, b, out = a.contiguous(), b.contiguous(), a.new_empty(a.shape)
        ctx.save_for_backward(a, b)
        forward[(triton.cdiv(a.numel(), 1024),)](a, b, out, a.numel(), 1024)
        return out

    @staticmethod
    def backward(ctx, incoming):
        a, b = ctx.saved_tensors
        incoming, da, db = (
            incoming if FAULTY else incoming.contiguous(),
            torch.empty_like(a),
            torch.empty_like(b),
        )
        backward[(triton.cdiv(a.numel(), 1024),)](a, b, incoming, da, db, a.numel(), 1024)
        return da, db


kernel = SwiGLU.apply


def reference(a, b):
    return torch.nn.functional.silu(a) * b


torch.manual_seed(0)
inputs = (
    torch.randn(8, 64, device=DEVICE, requires_grad=True),
    torch.randn(8, 64, device=DEVICE, requires_grad=True),
)
