"""The sum is added to unwritten memory. The autotuner clears that, but only in the call that it tunes."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


CONFIGS = [triton.Config({"BLOCK": block}) for block in (256, 512)]


# Triton's own timer needs a GPU.
@triton.autotune(CONFIGS, ["count"], reset_to_zero=["OUT"], do_bench=lambda call, **_: (call(), [1.0] * 3)[1])
@triton.jit
def total(X, OUT, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(OUT, tl.sum(tl.load(X + at, at < count, 0).to(tl.float32), 0))


def kernel(x):
    out = (torch.empty if FAULTY else torch.zeros)((), device=x.device)
    total[lambda config: (triton.cdiv(x.numel(), config["BLOCK"]),)](x.contiguous(), out, x.numel())
    return out.to(x.dtype)


def reference(x):
    return x.sum()


torch.manual_seed(0)
inputs = (torch.randn(1024, device=DEVICE),)
