"""A running maximum of minus infinity is subtracted from itself when a whole first block is masked."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def logsumexp(X, OUT, columns, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    row, most, total = tl.program_id(0).to(tl.int64), -float("inf"), 0.0
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(X + row * columns + at, at < columns, -float("inf")).to(tl.float32)
        new = tl.maximum(most, tl.max(x, 0))
        shift = new if FAULTY else tl.where(new == -float("inf"), 0.0, new)
        most, total = new, total * tl.exp(most - shift) + tl.sum(tl.exp(x - shift), 0)
    tl.store(OUT + row, most + tl.log(total))


def kernel(x):
    out = x.new_empty(len(x))
    logsumexp[(len(x),)](x.contiguous(), out, x.shape[1], FAULTY, 64)
    return out


def accepts(x):
    return bool(x.isfinite().any(-1).all())


def reference(x):
    return x.logsumexp(-1)


torch.manual_seed(0)
inputs = (torch.randn(4, 256, device=DEVICE),)
