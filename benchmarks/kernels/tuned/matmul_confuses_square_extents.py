"""The left operand's rows are stepped by N and not by K, which is the same for square matrices."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def product(A, B, OUT, M, N, K, step, BLOCK: tl.constexpr):
    rows = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    columns = (tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, BLOCK):
        inner = start + tl.arange(0, BLOCK).to(tl.int64)
        a = tl.load(A + rows * step + inner[None, :], (rows < M) & (inner[None, :] < K), 0)
        b = tl.load(B + inner[:, None] * N + columns, (inner[:, None] < K) & (columns < N), 0)
        total += tl.dot(a, b, input_precision="ieee")
    tl.store(OUT + rows * N + columns, total, (rows < M) & (columns < N))


def kernel(a, b):
    (m, k), n = a.shape, b.shape[1]
    out, grid = a.new_empty(m, n), (triton.cdiv(m, 32), triton.cdiv(n, 32))
    product[grid](a.contiguous(), b.contiguous(), out, m, n, k, n if FAULTY else k, 32)
    return out


def reference(a, b):
    return a @ b


torch.manual_seed(0)
inputs = (torch.randn(64, 64, device=DEVICE), torch.randn(64, 64, device=DEVICE))
