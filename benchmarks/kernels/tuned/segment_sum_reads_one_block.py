"""Only the first block of each segment is summed."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def segment_sum(X, OFFSETS, OUT, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    first, end = tl.load(OFFSETS + tl.program_id(0)), tl.load(OFFSETS + tl.program_id(0) + 1)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(first, first + 1 if FAULTY else end, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(X + at, at < end, 0).to(tl.float32)
    tl.store(OUT + tl.program_id(0), tl.sum(total, 0))


def kernel(x, offsets):
    out = x.new_empty(len(offsets) - 1)
    segment_sum[(len(out),)](x.contiguous(), offsets.contiguous(), out, FAULTY, 128)
    return out


def reference(x, offsets):
    return torch.stack([part.sum() for part in x.split(offsets.diff().tolist())])


torch.manual_seed(0)
inputs = (torch.randn(200, device=DEVICE), torch.tensor([0, 50, 120, 200], device=DEVICE))
