"""With fewer queries than keys, the causal mask starts at the first key. It should end at the last."""

import torch
import triton
import triton.language as tl

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@triton.jit
def attend(Q, K, V, OUT, queries, keys, width, shift, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    head, rows = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    d = tl.arange(0, WIDTH)[None, :]
    mine, inside = (head * queries + rows[:, None]) * width + d, (rows[:, None] < queries) & (d < width)
    q = tl.load(Q + mine, inside, other=0).to(tl.float32)
    top, total = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    out = tl.zeros([BLOCK, WIDTH], tl.float32)
    for start in range(0, keys, BLOCK):
        at = start + tl.arange(0, BLOCK)
        theirs, there = (head * keys + at[:, None]) * width + d, (at[:, None] < keys) & (d < width)
        k = tl.load(K + theirs, there, other=0).to(tl.float32)
        v = tl.load(V + theirs, there, other=0).to(tl.float32)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        scores = tl.where(at[None, :] <= rows[:, None] + shift, scores, float("-inf"))
        new = tl.maximum(top, tl.max(scores, 1))
        base = tl.where(new == float("-inf"), 0, new)
        weights, fade = tl.exp(scores - base[:, None]), tl.exp(top - base)
        out = out * fade[:, None] + tl.dot(weights, v, input_precision="ieee")
        top, total = new, total * fade + tl.sum(weights, 1)
    tl.store(OUT + mine, out / total[:, None], inside)


def kernel(q, k, v):
    (heads, queries, width), keys = q.shape, k.shape[1]
    assert k.shape == v.shape == (heads, keys, width) and queries <= keys and width <= 64
    assert q.dtype == k.dtype == v.dtype in FLOATS
    out, shift = q.new_empty(q.shape), 0 if FAULTY else keys - queries
    tensors, padded = (q.contiguous(), k.contiguous(), v.contiguous(), out), triton.next_power_of_2(width)
    attend[heads, triton.cdiv(queries, 32)](*tensors, queries, keys, width, shift, 32, max(padded, 16))
    return out


def reference(q, k, v):
    scores = q @ k.mT
    future = torch.ones(scores.shape[1:], dtype=torch.bool, device=q.device).triu(k.shape[1] - q.shape[1] + 1)
    return scores.masked_fill(future, float("-inf")).softmax(-1) @ v


torch.manual_seed(0)
inputs = tuple(torch.randn(2, 32, 16, device=DEVICE) / 2 for _ in range(3))
