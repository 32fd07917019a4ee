"""The autotuner's trial runs add to the result, so the first call with each new size is wrong."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def time_once(launch, quantiles):
    """Triton's own timer needs a GPU."""
    launch()
    return [1.0] * len(quantiles)


@triton.autotune(
    [triton.Config({"BLOCK": block}) for block in (1024, 2048)],
    key=["count"],
    reset_to_zero=None if FAULTY else ["OUT"],
    do_bench=time_once,
)
@triton.jit
def absolute_sum(X, OUT, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(OUT, tl.sum(tl.abs(tl.load(X + at, at < count, other=0).to(tl.float32))))


def kernel(x):
    assert x.dtype in FLOATS and x.numel() <= 1 << 20
    out = x.new_zeros((), dtype=torch.float32)
    absolute_sum[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x.contiguous(), out, x.numel())
    return out.to(x.dtype)


def reference(x):
    return x.abs().sum()


torch.manual_seed(0)
inputs = (torch.randn(4096, device=DEVICE),)
kernel(*inputs)  # a warm-up, as before a benchmark
