"""A small promptable segmentation model: an image and a few prompts in, a mask for each prompt out."""

import torch
from torch import nn

WIDTH = 16


class Mixer(nn.Module):
    """A residual block: a large depthwise kernel, then a pointwise one."""

    def __init__(self) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(WIDTH, WIDTH, 7, padding=3, groups=WIDTH)
        self.norm = nn.BatchNorm2d(WIDTH)
        self.pointwise = nn.Conv2d(WIDTH, WIDTH, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.pointwise(torch.relu(self.norm(self.spatial(x))))


class Positions(nn.Module):
    """Adds a wave along the columns."""

    def __init__(self) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(torch.rand(WIDTH, 1, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        columns = torch.arange(x.shape[-1], device=x.device)
        return x + torch.sin(columns * self.frequencies)


class Memory(nn.Module):
    """Each pixel attends to twelve learned slots. The scores have drifted far below zero."""

    def __init__(self) -> None:
        super().__init__()
        self.scores = nn.Linear(WIDTH, 12)
        self.softmax = nn.Softmax(dim=-1)
        self.values = nn.Linear(12, WIDTH)
        nn.init.constant_(self.scores.bias, -120.0)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels + self.values(self.softmax(self.scores(pixels)))


class MaskHead(nn.Module):
    """Scores each pixel against each prompt, and zeroes the scores of prompts that are not confident."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(WIDTH, WIDTH)

    def forward(self, pixels: torch.Tensor, prompts: torch.Tensor, confidence: torch.Tensor) -> torch.Tensor:
        logits = self.project(pixels) @ prompts.transpose(1, 2)
        return torch.where(confidence > 0.5, logits, 0.0)


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, WIDTH, (3, 5), stride=2, padding=(1, 2))
        self.stages = nn.Sequential(Mixer(), Mixer())
        self.upsample = nn.ConvTranspose2d(WIDTH, WIDTH, 3, stride=2, padding=1, output_padding=1)
        self.positions = Positions()
        self.memory = Memory()
        self.head = MaskHead()

    def forward(self, image: torch.Tensor, prompts: torch.Tensor, confidence: torch.Tensor) -> torch.Tensor:
        features = self.upsample(self.stages(torch.relu(self.stem(image))))
        pixels = self.positions(features).flatten(2).transpose(1, 2)
        return self.head(self.memory(pixels), prompts, confidence)


torch.manual_seed(0)
model = Segmenter().eval()
inputs = (torch.randn(1, 3, 32, 32), torch.randn(1, 6, WIDTH), torch.tensor([0.9, 0.2, 0.7, 0.8, 0.6, 0.95]))
