"""A query head finds its key head by a remainder and not by a quotient. With as many of both, all is well."""

import torch

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def kernel(q, k, v):
    heads = torch.arange(q.shape[1], device=q.device)
    heads = heads % k.shape[1] if FAULTY else heads // (q.shape[1] // k.shape[1])
    scores = q.float() @ k[:, heads].float().mT * q.shape[-1] ** -0.5
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return (weights.to(q.dtype).float() @ v[:, heads].float() / weights.sum(-1, keepdim=True)).to(q.dtype)


def reference(q, k, v):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


torch.manual_seed(0)
inputs = tuple(torch.randn(2, 4, 16, 8, device=DEVICE) for _ in range(3))
