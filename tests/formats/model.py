"""A model that meets the fault of `faulty_torch`."""

import torch

torch.manual_seed(0)
model = torch.nn.Conv2d(2, 3, 3, padding=(1, 2))
inputs = (torch.randn(1, 2, 6, 6),)
