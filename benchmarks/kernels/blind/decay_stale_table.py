"""A table of powers is cached by its length alone, so a later call with another rate gets the old one."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
TABLES = {}


@triton.jit
def weigh(X, TABLE, OUT, count, steps, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, at < count).to(tl.float32)
    tl.store(OUT + at, x * tl.load(TABLE + at % steps), at < count)


def kernel(x, rate):
    assert x.dtype in FLOATS and 0 < rate <= 1 and 0 < x.shape[-1] <= 65536
    steps, out = x.shape[-1], x.new_empty(x.shape)
    key = steps if FAULTY else (steps, rate)
    if key not in TABLES:
        TABLES[key] = (rate ** torch.arange(steps, device=x.device, dtype=torch.float64)).float()
    weigh[(triton.cdiv(x.numel(), 1024),)](x.contiguous(), TABLES[key], out, x.numel(), steps, 1024)
    return out


def reference(x, rate):
    return x * (rate ** torch.arange(x.shape[-1], device=x.device, dtype=torch.float64)).to(x.dtype)


torch.manual_seed(0)
inputs = (torch.randn(4, 48, device=DEVICE), 0.9)
