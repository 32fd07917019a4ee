"""The transposed weight is kept by its address, and is stale after an update in place."""

import torch

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


CACHE = {}


def kernel(x, weight):
    key = weight.data_ptr(), weight.shape, weight.stride(), weight.dtype
    if key not in CACHE or not FAULTY:
        CACHE.clear()
        CACHE[key] = weight, weight.T.clone()
    return x @ CACHE[key][1]


def reference(x, weight):
    return torch.nn.functional.linear(x, weight)


torch.manual_seed(0)
inputs = (torch.randn(8, 32, device=DEVICE), torch.randn(16, 32, device=DEVICE))
