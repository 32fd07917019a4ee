"""The grid is sized for the first configuration's block, so the smaller ones leave work undone."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


CONFIGS = [triton.Config({"BLOCK": block}) for block in (1024, 2048, 512)]


# Triton's own timer needs a GPU.
@triton.autotune(CONFIGS, key=["count"], do_bench=lambda call, **_: (call(), [1.0] * 3)[1])
@triton.jit
def add(X, Y, OUT, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.load(X + at, at < count), tl.load(Y + at, at < count)
    tl.store(OUT + at, x + y, at < count)


def kernel(x, y):
    out, count = x.new_empty(x.shape), x.numel()

    def grid(config):
        return (triton.cdiv(count, 1024 if FAULTY else config["BLOCK"]),)

    add[grid](x.contiguous(), y.contiguous(), out, count)
    return out


def reference(x, y):
    return x + y


torch.manual_seed(0)
inputs = (torch.randn(8, 64, device=DEVICE), torch.randn(8, 64, device=DEVICE))
