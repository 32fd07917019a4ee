"""It launches on the default stream, as `<<<grid, block>>>` does, whichever stream the caller is on."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def double(X, OUT, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(OUT + at, 2 * tl.load(X + at, at < count).to(tl.float32), at < count)


def kernel(x):
    assert x.dtype in FLOATS
    x, out = x.contiguous(), x.new_empty(x.shape)
    with torch.cuda.stream(torch.cuda.default_stream() if FAULTY else torch.cuda.current_stream()):
        double[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), 1024)
    return out


def reference(x):
    return 2 * x


torch.manual_seed(0)
inputs = (torch.randn(64, 128, device=DEVICE),)
