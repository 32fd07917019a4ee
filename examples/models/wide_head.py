"""A text model whose last layer has an output channel for each of 65,537 words."""

import torch

model = torch.nn.Sequential(
    torch.nn.Conv1d(4, 8, 3, padding=1),
    torch.nn.ReLU(),
    torch.nn.Conv1d(8, 65537, 1),
)
inputs = (torch.randn(1, 4, 6),)
