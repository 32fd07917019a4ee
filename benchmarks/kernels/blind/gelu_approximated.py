"""It computes the tanh approximation of GELU, where the exact one was asked for."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def gelu(X, OUT, count, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, at < count).to(tl.float32)
    if FAULTY:
        share = tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))
    else:
        share = 0.5 * (1 + tl.erf(x * 0.7071067812))
    tl.store(OUT + at, x * share, at < count)


def kernel(x):
    assert x.dtype in FLOATS
    out = x.new_empty(x.shape)
    gelu[(triton.cdiv(x.numel(), 1024),)](x.contiguous(), out, x.numel(), FAULTY, 1024)
    return out


def reference(x):
    return torch.nn.functional.gelu(x)


torch.manual_seed(0)
inputs = (torch.randn(8, 128, device=DEVICE),)
