"""A small mask decoder, with four layers that ExecuTorch 1.1's Vulkan delegate gets wrong.

`python segmenter.py FILE.pt2` exports it.
"""

import sys

import torch
from torch import nn

WIDTH, SLOTS, PROMPTS = 8, 12, 6


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(WIDTH, WIDTH, 7, groups=WIDTH)
        self.scores = nn.Linear(WIDTH, SLOTS)
        self.softmax = nn.Softmax(dim=-1)
        self.masks = nn.Linear(SLOTS, PROMPTS)
        nn.init.constant_(self.scores.bias, -200.0)  # scores drift in training, and softmax does not mind

    def forward(
        self, features: torch.Tensor, columns: torch.Tensor, decay: torch.Tensor, threshold: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        features = self.depthwise(features) + decay**columns  # a float to an integer power
        logits = self.masks(self.softmax(self.scores(features.flatten(2).transpose(1, 2))))
        return logits, logits > threshold


torch.manual_seed(0)
model = Segmenter().eval()
inputs = (
    torch.randn(1, WIDTH, 10, 14),
    torch.arange(8, dtype=torch.int32),
    torch.full((8,), 0.8),
    torch.randn(1, 32, PROMPTS),
)

if __name__ == "__main__":
    torch.export.save(torch.export.export(model, inputs), sys.argv[1])
