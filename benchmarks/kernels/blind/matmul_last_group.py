"""Tiles are visited in groups of four rows. A last group that is shorter leaves some tiles unwritten."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def matmul(A, B, C, m, n, k, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    tile, in_group = tl.program_id(0).to(tl.int64), 4 * tl.cdiv(n, BLOCK)
    first = tile // in_group * 4
    height = tl.minimum(tl.cdiv(m, BLOCK) - (0 if FAULTY else first), 4)
    rows = ((first + tile % in_group % height) * BLOCK + tl.arange(0, BLOCK))[:, None]
    columns = (tile % in_group // height * BLOCK + tl.arange(0, BLOCK))[None, :]
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(0, k, BLOCK):
        at = start + tl.arange(0, BLOCK).to(tl.int64)
        a = tl.load(A + rows * k + at[None, :], (rows < m) & (at[None, :] < k), other=0)
        b = tl.load(B + at[:, None] * n + columns, (at[:, None] < k) & (columns < n), other=0)
        total += tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")
    tl.store(C + rows * n + columns, total, (rows < m) & (columns < n))


def kernel(a, b):
    (m, k), (inner, n) = a.shape, b.shape
    assert k == inner and a.dtype == b.dtype in FLOATS
    c = a.new_empty(m, n)
    matmul[(triton.cdiv(m, 32) * triton.cdiv(n, 32),)](a.contiguous(), b.contiguous(), c, m, n, k, FAULTY, 32)
    return c


def reference(a, b):
    return a @ b


torch.manual_seed(0)
inputs = (torch.randn(96, 32, device=DEVICE), torch.randn(32, 64, device=DEVICE))
