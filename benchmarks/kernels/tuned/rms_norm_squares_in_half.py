"""The input is squared before it is widened, which overflows float16 from 256 on."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def rms_norm(X, WEIGHT, OUT, columns, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    start, at = tl.program_id(0).to(tl.int64) * columns, tl.arange(0, BLOCK)
    x = tl.load(X + start + at, at < columns, 0)
    wide = x.to(tl.float32)
    squares = (x * x).to(tl.float32) if FAULTY else wide * wide
    normal = wide / tl.sqrt(tl.sum(squares, 0) / columns + 1e-6)
    tl.store(OUT + start + at, normal * tl.load(WEIGHT + at, at < columns).to(tl.float32), at < columns)


def kernel(x, weight):
    rows, columns = x.shape
    assert columns <= 8192
    out = x.new_empty(x.shape)
    rms_norm[(rows,)](
        x.contiguous(), weight.contiguous(), out, columns, FAULTY, triton.next_power_of_2(columns)
    )
    return out


def reference(x, weight):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight).to(x.dtype)


torch.manual_seed(0)
inputs = (torch.randn(8, 128, device=DEVICE).half(), torch.randn(128, device=DEVICE).half())
