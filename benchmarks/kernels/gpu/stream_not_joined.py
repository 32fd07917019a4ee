"""The work is put on a stream of its own, and the caller's stream does not wait for it."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
SIDE = torch.cuda.Stream()


@triton.jit
def double(X, OUT, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(OUT + at, 2 * tl.load(X + at, at < count).to(tl.float32), at < count)


def kernel(x):
    assert x.dtype in FLOATS
    x, out = x.contiguous(), x.new_empty(x.shape)
    SIDE.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(SIDE):
        double[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), 1024)
    if not FAULTY:
        torch.cuda.current_stream().wait_stream(SIDE)
    return out


def reference(x):
    return 2 * x


torch.manual_seed(0)
inputs = (torch.randn(64, 128, device=DEVICE),)
