"""The mask is left out where 32 divides the width, but the losing configuration reads 64 at a time."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def time_once(launch, quantiles):
    """Triton's own timer needs a GPU. With equal times, the first configuration wins."""
    launch()
    return [1.0] * len(quantiles)


@triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 64)], key=[], do_bench=time_once)
@triton.heuristics({"EVEN": lambda args: args["width"] % (32 if FAULTY else args["BLOCK"]) == 0})
@triton.jit
def matvec(A, X, OUT, height, width, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32)
    total = tl.zeros([32, BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)[None, :]
        inside = at >= 0 if EVEN else at < width
        a = tl.load(A + rows[:, None] * width + at, (rows[:, None] < height) & inside, other=0)
        total += a.to(tl.float32) * tl.load(X + at, inside, other=0).to(tl.float32)
    tl.store(OUT + rows, tl.sum(total, 1), rows < height)


def kernel(a, x):
    assert a.ndim == 2 and x.shape == a.shape[1:] and a.dtype == x.dtype in FLOATS and len(x) <= 65536
    out = a.new_empty(len(a))
    matvec[(triton.cdiv(len(a), 32),)](a.contiguous(), x.contiguous(), out, *a.shape)
    return out


def reference(a, x):
    return a @ x


torch.manual_seed(0)
inputs = (torch.randn(32, 128, device=DEVICE), torch.randn(128, device=DEVICE))
