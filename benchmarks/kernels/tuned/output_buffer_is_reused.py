"""Calls of one shape share an output buffer, so the second overwrites the result of the first."""

import torch

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


BUFFERS = {}


def kernel(x):
    out = x.new_empty(x.shape)
    return torch.tanh(x, out=BUFFERS.setdefault((x.shape, x.dtype), out) if FAULTY else out)


def reference(x):
    return x.tanh()


torch.manual_seed(0)
inputs = (torch.randn(8, 64, device=DEVICE),)
