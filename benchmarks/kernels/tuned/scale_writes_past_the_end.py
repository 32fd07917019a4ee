"""The store has no mask. The result is right, and the memory after it is not."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def scale(X, OUT, count, factor, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(OUT + at, tl.load(X + at, at < count, 0).to(tl.float32) * factor, (at < count) | FAULTY)


def kernel(x, factor):
    out = x.new_empty(x.shape)
    scale[(triton.cdiv(x.numel(), 512),)](x.contiguous(), out, x.numel(), factor, FAULTY, 512)
    return out


def reference(x, factor):
    return x * factor


torch.manual_seed(0)
inputs = (torch.randn(16, 64, device=DEVICE), 0.5)
