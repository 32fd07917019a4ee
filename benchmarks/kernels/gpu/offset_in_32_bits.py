"""A row's offset is computed in 32 bits, and wraps past 2^31 elements."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def add_bias(X, BIAS, OUT, columns, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) if FAULTY else tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + row * columns + at, at < columns).to(tl.float32)
    tl.store(OUT + row * columns + at, x + tl.load(BIAS + at, at < columns).to(tl.float32), at < columns)


def kernel(x, bias):
    rows, columns = x.shape
    assert bias.shape == (columns,) and x.dtype == bias.dtype in FLOATS
    out = x.new_empty(x.shape)
    add_bias[rows, triton.cdiv(columns, 1024)](x.contiguous(), bias.contiguous(), out, columns, FAULTY, 1024)
    return out


def reference(x, bias):
    return x + bias


torch.manual_seed(0)
inputs = tuple(torch.randn(shape, device=DEVICE, dtype=torch.float16) for shape in [(16, 1024), (1024,)])
