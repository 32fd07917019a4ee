"""Epsilon is added under the root, where it should be the least norm. Small rows come out too short."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def normalise(X, OUT, columns, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    first, at = tl.program_id(0).to(tl.int64) * columns, tl.arange(0, BLOCK)
    x = tl.load(X + first + at, at < columns, other=0).to(tl.float32)
    squares = tl.sum(x * x)
    norm = tl.sqrt(squares + 1e-6) if FAULTY else tl.where(squares < 1e-12, 1e-6, tl.sqrt(squares))
    tl.store(OUT + first + at, x / norm, at < columns)


def kernel(x):
    assert x.ndim == 2 and x.dtype in FLOATS and x.shape[1] <= 16384
    out = x.new_empty(x.shape)
    normalise[(len(x),)](x.contiguous(), out, x.shape[1], FAULTY, triton.next_power_of_2(x.shape[1]))
    return out


def reference(x):
    return torch.nn.functional.normalize(x.float(), dim=1, eps=1e-6).to(x.dtype)


torch.manual_seed(0)
inputs = (torch.randn(4, 128, device=DEVICE),)
