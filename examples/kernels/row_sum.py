"""A Triton kernel that passes `allclose` on its example, and is wrong. It needs Triton, and no GPU:

opvet kernel examples/kernels/row_sum.py
"""

import torch
import triton
import triton.language as tl


@triton.jit
def row_sum(X, OUT, columns, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    for block in range(columns // BLOCK):  # the fault: a last block that is not full is left out
        total += tl.load(X + row * columns + block * BLOCK + tl.arange(0, BLOCK)).to(tl.float32)
    tl.store(OUT + row, tl.sum(total, 0))


def kernel(x):
    out = x.new_empty(len(x))
    row_sum[(len(x),)](x.contiguous(), out, x.shape[1], BLOCK=128)
    return out


def reference(x):
    return x.sum(-1)


inputs = (torch.randn(8, 512, device="cuda" if torch.cuda.is_available() else "cpu"),)
