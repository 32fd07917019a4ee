"""A float32 input is rounded to float16 on the way."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def gelu(X, OUT, count, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, at < count, 0)
    x = (x.to(tl.float16) if FAULTY else x).to(tl.float32)
    tl.store(OUT + at, x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x)), at < count)


def kernel(x):
    out = x.new_empty(x.shape)
    gelu[(triton.cdiv(x.numel(), 1024),)](x.contiguous(), out, x.numel(), FAULTY, 1024)
    return out


def reference(x):
    return torch.nn.functional.gelu(x, approximate="tanh")


torch.manual_seed(0)
inputs = (torch.randn(16, 64, device=DEVICE),)
