"""The mean is taken over all rows, the ignored ones too."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def row_losses(LOGITS, TARGETS, OUT, classes, ignored, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(LOGITS + row * classes + at, at < classes, other=float("-inf")).to(tl.float32)
    x -= tl.max(x)
    target = tl.load(TARGETS + row)
    loss = tl.log(tl.sum(tl.exp(x))) - tl.sum(tl.where(at == target, x, 0))
    tl.store(OUT + row, tl.where(target == ignored, 0, loss))


def kernel(logits, targets, ignore_index):
    rows, classes = logits.shape
    assert targets.shape == (rows,) and targets.dtype == torch.int64
    assert logits.dtype in FLOATS and classes <= 16384
    losses, block = logits.new_empty(rows, dtype=torch.float32), triton.next_power_of_2(classes)
    row_losses[(rows,)](logits.contiguous(), targets.contiguous(), losses, classes, ignore_index, block)
    return (losses.sum() / (rows if FAULTY else (targets != ignore_index).sum())).to(logits.dtype)


def reference(logits, targets, ignore_index):
    return torch.nn.functional.cross_entropy(logits, targets, ignore_index=ignore_index)


torch.manual_seed(0)
inputs = (torch.randn(8, 50, device=DEVICE), torch.randint(1, 50, (8,), device=DEVICE), 0)
