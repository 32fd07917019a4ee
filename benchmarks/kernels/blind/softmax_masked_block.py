"""The online softmax gives NaN for a row whose whole first block is masked with minus infinity."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def softmax(X, OUT, columns, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * columns
    top, total = float("-inf"), 0.0
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(X + first + at, at < columns, other=float("-inf")).to(tl.float32)
        new = tl.maximum(top, tl.max(x))
        base = new if FAULTY else tl.where(new == float("-inf"), 0.0, new)
        top, total = new, total * tl.exp(top - base) + tl.sum(tl.exp(x - base))
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(X + first + at, at < columns).to(tl.float32)
        tl.store(OUT + first + at, tl.exp(x - top) / total, at < columns)


def kernel(x):
    assert x.ndim == 2 and x.dtype in FLOATS and x.shape[1] <= 65536
    out = x.new_empty(x.shape)
    softmax[(len(x),)](x.contiguous(), out, x.shape[1], FAULTY, 128)
    return out


def reference(x):
    return x.softmax(-1)


torch.manual_seed(0)
inputs = (torch.randn(4, 256, device=DEVICE),)
