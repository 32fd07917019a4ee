"""`tl.dot` rounds float32 operands to TF32 unless it is told not to. The interpreter does not."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda"


@triton.jit
def project(A, B, C, rows, PRECISION: tl.constexpr):
    row, at = (tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32))[:, None], tl.arange(0, 32)
    a = tl.load(A + row * 32 + at[None, :], row < rows, other=0)
    b = tl.load(B + at[:, None] * 32 + at[None, :])
    tl.store(C + row * 32 + at[None, :], tl.dot(a, b, input_precision=PRECISION), row < rows)


def kernel(a, b):
    assert a.shape[1:] == (32,) and b.shape == (32, 32) and a.dtype == b.dtype == torch.float32
    c = a.new_empty(a.shape)
    project[(triton.cdiv(len(a), 32),)](
        a.contiguous(), b.contiguous(), c, len(a), "tf32" if FAULTY else "ieee"
    )
    return c


def reference(a, b):
    return a @ b


torch.manual_seed(0)
inputs = (torch.randn(48, 32, device=DEVICE), torch.randn(32, 32, device=DEVICE) / 8)
