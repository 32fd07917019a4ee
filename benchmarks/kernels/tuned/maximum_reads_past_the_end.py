"""The last block of a vector is loaded without a mask. A maximum ignores NaN, so that shows nothing."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def largest(X, OUT, count, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    best, nans = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(X + at, (at < count) | FAULTY, -float("inf")).to(tl.float32)
        best, nans = tl.where(x > best, x, best), nans + ((x != x) & (at < count))
    tl.store(OUT, tl.where(tl.sum(nans, 0) > 0, float("nan"), tl.max(best, 0)))


def kernel(x):
    out = x.new_empty(())
    largest[(1,)](x.contiguous(), out, len(x), FAULTY, 256)
    return out


def reference(x):
    return x.max()


torch.manual_seed(0)
inputs = (torch.randn(1024, device=DEVICE),)
