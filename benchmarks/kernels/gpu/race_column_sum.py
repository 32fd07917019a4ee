"""Programs add to the same sums with a load and a store. The example needs only one program."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def column_sum(X, OUT, rows, columns, FAULTY: tl.constexpr):
    row = (tl.program_id(0).to(tl.int64) * 64 + tl.arange(0, 64))[:, None]
    at = tl.program_id(1) * 64 + tl.arange(0, 64)
    x = tl.load(X + row * columns + at[None, :], (row < rows) & (at[None, :] < columns), other=0)
    total = tl.sum(x.to(tl.float32), 0)
    if FAULTY:
        tl.store(OUT + at, tl.load(OUT + at, at < columns) + total, at < columns)
    else:
        tl.atomic_add(OUT + at, total, at < columns)


def kernel(x):
    rows, columns = x.shape
    assert x.dtype in FLOATS and rows <= 65536
    out = x.new_zeros(columns, dtype=torch.float32)
    column_sum[triton.cdiv(rows, 64), triton.cdiv(columns, 64)](x.contiguous(), out, rows, columns, FAULTY)
    return out.to(x.dtype)


def reference(x):
    return x.sum(0)


torch.manual_seed(0)
inputs = (torch.randn(64, 128, device=DEVICE),)
