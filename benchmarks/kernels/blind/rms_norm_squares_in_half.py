"""It squares before it widens to float32, so in float16 an outlier past 256 makes its whole row zero."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def rms_norm(X, OUT, columns, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    first, at = tl.program_id(0).to(tl.int64) * columns, tl.arange(0, BLOCK)
    narrow = tl.load(X + first + at, at < columns, other=0)
    x = narrow.to(tl.float32)
    squares = (narrow * narrow).to(tl.float32) if FAULTY else x * x
    tl.store(OUT + first + at, x * tl.rsqrt(tl.sum(squares) / columns + 1e-5), at < columns)


def kernel(x):
    assert x.ndim == 2 and x.dtype in (torch.float16, torch.float32) and x.shape[1] <= 16384
    out = x.new_empty(x.shape)
    rms_norm[(len(x),)](x.contiguous(), out, x.shape[1], FAULTY, triton.next_power_of_2(x.shape[1]))
    return out


def reference(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


torch.manual_seed(0)
inputs = (torch.randn(4, 128, device=DEVICE, dtype=torch.float16),)
