"""A stack of layers with one `relu`, and Inductor's own switch for miscompiling that.

opvet takes the file as a model and as a preload. Run as a script, it starts the minifier.
"""

import torch
import torch._inductor.config
from torch import nn

torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = "accuracy"
torch.manual_seed(0)
_ACTIVATIONS = (nn.GELU, nn.Tanh, nn.SiLU, nn.ReLU, nn.Sigmoid, nn.GELU)
model = nn.Sequential(
    *(layer for kind in _ACTIVATIONS for layer in (nn.Linear(128, 128), nn.LayerNorm(128), kind()))
).requires_grad_(False)
inputs = (torch.randn(32, 128),)

if __name__ == "__main__":
    torch.compile(model)(*inputs)
