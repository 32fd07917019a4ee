"""Lanes past the end of a row load 0, which then takes a share of the softmax."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def softmax(X, OUT, columns, PAD: tl.constexpr, BLOCK: tl.constexpr):
    start, at = tl.program_id(0).to(tl.int64) * columns, tl.arange(0, BLOCK)
    x = tl.load(X + start + at, at < columns, PAD).to(tl.float32)
    powers = tl.exp(x - tl.max(x, 0))
    tl.store(OUT + start + at, powers / tl.sum(powers, 0), at < columns)


def kernel(x):
    rows, columns = x.shape
    assert columns <= 8192
    out, pad = x.new_empty(x.shape), 0.0 if FAULTY else -float("inf")
    softmax[(rows,)](x.contiguous(), out, columns, pad, triton.next_power_of_2(columns))
    return out


def reference(x):
    return x.softmax(-1)


torch.manual_seed(0)
inputs = (torch.randn(8, 128, device=DEVICE),)
