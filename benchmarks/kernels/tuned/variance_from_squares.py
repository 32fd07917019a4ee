"""The variance is the mean square less the squared mean, which cancels when the mean is large."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def normalise(X, OUT, columns, eps, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    start, at = tl.program_id(0).to(tl.int64) * columns, tl.arange(0, BLOCK)
    x = tl.load(X + start + at, at < columns, 0).to(tl.float32)
    mean = tl.sum(x, 0) / columns
    centred = tl.where(at < columns, x - mean, 0)
    squares = tl.sum(x * x, 0) - mean * mean * columns if FAULTY else tl.sum(centred * centred, 0)
    tl.store(OUT + start + at, centred / tl.sqrt(squares / columns + eps), at < columns)


def kernel(x, eps):
    rows, columns = x.shape
    assert columns <= 8192
    out = x.new_empty(x.shape)
    normalise[(rows,)](x.contiguous(), out, columns, eps, FAULTY, triton.next_power_of_2(columns))
    return out


def reference(x, eps):
    return torch.nn.functional.layer_norm(x, x.shape[-1:], eps=eps)


torch.manual_seed(0)
inputs = (torch.randn(8, 256, device=DEVICE), 1e-5)
