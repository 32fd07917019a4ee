"""It checks that a row is contiguous, and then takes the width for the distance between rows."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def divide(LOGITS, TEMPERATURES, OUT, stride, columns, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(LOGITS + row * stride + at, at < columns).to(tl.float32)
    tl.store(OUT + row * columns + at, x / tl.load(TEMPERATURES + row).to(tl.float32), at < columns)


def kernel(logits, temperatures):
    rows, columns = logits.shape
    assert logits.stride(1) == 1 and temperatures.shape == (rows,)
    assert logits.dtype == temperatures.dtype in FLOATS
    out, stride = logits.new_empty(rows, columns), columns if FAULTY else logits.stride(0)
    divide[rows, triton.cdiv(columns, 1024)](logits, temperatures.contiguous(), out, stride, columns, 1024)
    return out


def reference(logits, temperatures):
    return logits / temperatures[:, None]


torch.manual_seed(0)
inputs = (torch.randn(4, 200, device=DEVICE), torch.rand(4, device=DEVICE) + 0.5)
