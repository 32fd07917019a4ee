"""Each chunk starts from the sum of the one chunk before it, not of all. That is right for two chunks."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def cumsum(X, OUT, columns, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    first, carry = tl.program_id(0).to(tl.int64) * columns, 0.0
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(X + first + at, at < columns, other=0).to(tl.float32)
        tl.store(OUT + first + at, carry + tl.cumsum(x, 0), at < columns)
        carry = tl.sum(x) if FAULTY else carry + tl.sum(x)


def kernel(x):
    assert x.ndim == 2 and x.dtype in FLOATS and x.shape[1] <= 65536
    out = x.new_empty(x.shape)
    cumsum[(len(x),)](x.contiguous(), out, x.shape[1], FAULTY, 1024)
    return out


def reference(x):
    return x.cumsum(1)


torch.manual_seed(0)
inputs = (torch.randn(3, 300, device=DEVICE),)
