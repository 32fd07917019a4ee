"""Slots past a sequence's length are multiplied by zero, so a NaN that was left there spoils the sum."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def used_sum(CACHE, LENGTHS, OUT, slots, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(CACHE + row * slots + at, at < slots, other=0).to(tl.float32)
    used = at < tl.load(LENGTHS + row)
    tl.store(OUT + row, tl.sum(x * used.to(tl.float32) if FAULTY else tl.where(used, x, 0)))


def kernel(cache, lengths):
    rows, slots = cache.shape
    assert lengths.shape == (rows,) and cache.dtype in FLOATS and slots <= 16384
    out = cache.new_empty(rows)
    used_sum[(rows,)](
        cache.contiguous(), lengths.contiguous(), out, slots, FAULTY, triton.next_power_of_2(slots)
    )
    return out


def reference(cache, lengths):
    return torch.where(torch.arange(cache.shape[1], device=cache.device) < lengths[:, None], cache, 0).sum(1)


torch.manual_seed(0)
inputs = (torch.randn(4, 64, device=DEVICE), torch.tensor([64, 17, 40, 3], device=DEVICE))
