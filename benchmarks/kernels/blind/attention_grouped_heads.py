"""A query head finds its key head by a remainder, not by a quotient. With one key head the two agree."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def score(Q, K, OUT, heads, key_heads, keys, width, FAULTY: tl.constexpr, WIDTH: tl.constexpr):
    head, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * 128 + tl.arange(0, 128)
    shared = head % key_heads if FAULTY else head // (heads // key_heads)
    d = tl.arange(0, WIDTH)[None, :]
    q = tl.load(Q + head * width + d, d < width, other=0).to(tl.float32)
    k = tl.load(K + (shared * keys + at[:, None]) * width + d, (at[:, None] < keys) & (d < width), other=0)
    tl.store(OUT + head * keys + at, tl.sum(q * k.to(tl.float32), 1), at < keys)


def kernel(q, k):
    (heads, width), (key_heads, keys, _) = q.shape, k.shape
    assert k.shape[2] == width <= 128 and heads % key_heads == 0 and q.dtype == k.dtype in FLOATS
    out, grid = q.new_empty(heads, keys), (heads, triton.cdiv(keys, 128))
    sizes = heads, key_heads, keys, width
    score[grid](q.contiguous(), k.contiguous(), out, *sizes, FAULTY, triton.next_power_of_2(width))
    return out


def reference(q, k):
    return (k.repeat_interleave(len(q) // len(k), 0) @ q[:, :, None])[:, :, 0]


torch.manual_seed(0)
inputs = (torch.randn(4, 32, device=DEVICE), torch.randn(1, 48, 32, device=DEVICE))
