"""Every element that equals the maximum is marked, and not only one."""

import torch

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def kernel(x):
    marked = x == x.amax(-1, keepdim=True)
    return (marked if FAULTY else marked & (marked.cumsum(-1) == 1)).to(x.dtype)


def accepts(x):
    return not x.isnan().any()


def reference(x):
    return torch.zeros_like(x).scatter(-1, x.argmax(-1, keepdim=True), 1.0)


torch.manual_seed(0)
inputs = (torch.randn(8, 32, device=DEVICE),)
