"""The first steps of a causal convolution read the end of the sample before. A batch of one has none."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def convolve(X, WEIGHT, OUT, count, steps, channels, taps, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    step = at // channels if FAULTY else at // channels % steps
    total = tl.zeros([BLOCK], tl.float32)
    for tap in range(taps):
        back = taps - 1 - tap
        x = tl.load(X + at - back * channels, (at < count) & (step >= back), other=0).to(tl.float32)
        total += x * tl.load(WEIGHT + at % channels * taps + tap).to(tl.float32)
    tl.store(OUT + at, total, at < count)


def kernel(x, weight):
    (_, steps, channels), (filters, taps) = x.shape, weight.shape
    assert filters == channels <= 65536 and taps <= 8 and x.dtype == weight.dtype in FLOATS
    out, grid = x.new_empty(x.shape), (triton.cdiv(x.numel(), 1024),)
    convolve[grid](x.contiguous(), weight.contiguous(), out, x.numel(), steps, channels, taps, FAULTY, 1024)
    return out


def reference(x, weight):
    padded = torch.nn.functional.pad(x.mT, (weight.shape[1] - 1, 0))
    return torch.nn.functional.conv1d(padded, weight[:, None], groups=len(weight)).mT


torch.manual_seed(0)
inputs = (torch.randn(1, 24, 16, device=DEVICE), torch.randn(16, 4, device=DEVICE))
