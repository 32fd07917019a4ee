"""The backward pass stores each row's gradient, so a token that comes twice keeps only one of its two."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def scatter(TOKENS, DOUT, DTABLE, width, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    place, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    dout = tl.load(DOUT + place * width + at, at < width).to(tl.float32)
    row = DTABLE + tl.load(TOKENS + place).to(tl.int64) * width + at
    if FAULTY:
        tl.store(row, dout, at < width)
    else:
        tl.atomic_add(row, dout, at < width)


class Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tokens, table):
        ctx.save_for_backward(tokens.contiguous(), table)
        return table[tokens]

    @staticmethod
    def backward(ctx, dout):
        tokens, table = ctx.saved_tensors
        dtable, width = table.new_zeros(table.shape, dtype=torch.float32), table.shape[1]
        block = triton.next_power_of_2(width)
        scatter[(tokens.numel(),)](tokens, dout.contiguous(), dtable, width, FAULTY, block)
        return None, dtable.to(table.dtype)


def kernel(tokens, table):
    assert tokens.ndim == 1 and table.ndim == 2 and table.dtype in FLOATS and table.shape[1] <= 16384
    return Embedding.apply(tokens, table)


def reference(tokens, table):
    return torch.nn.functional.embedding(tokens, table)


torch.manual_seed(0)
inputs = (torch.randperm(100, device=DEVICE)[:6], torch.randn(100, 32, device=DEVICE, requires_grad=True))
