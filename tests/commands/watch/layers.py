"""A script to watch: a few steps of training with many kinds of layer. It prints a digest of its results."""

import hashlib
import sys

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
digest = hashlib.sha256()
torch.manual_seed(0)


def normal(*shape):
    return torch.randn(shape, device=device)


def train(model, loss, optimiser, cast=None, **settings):
    optimiser = optimiser(model.to(device).parameters(), **settings)
    for _ in range(2):
        with torch.autocast(device, cast, enabled=cast is not None):
            value = loss(model)
        optimiser.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().numpy().tobytes())


def vision():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, groups=8), nn.GroupNorm(4, 8), nn.SiLU(), nn.AdaptiveAvgPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(32, 5)),
    )


def classify(model):
    return F.cross_entropy(model(normal(4, 3, 12, 12)), torch.randint(5, (4,), device=device))


def language():
    encoder = nn.TransformerEncoderLayer(32, 2, 32, 0.0, "gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(20, 32), encoder, nn.Linear(32, 32), nn.ReLU(True), nn.Linear(32, 20))


def predict(model):
    words = torch.randint(20, (2, 9), device=device)
    return F.cross_entropy(model(words).flatten(0, 1), words.flatten())


def recompute(model):
    # Under a dispatch mode, PyTorch takes another route to the gradients of these products.
    return (
        checkpoint(lambda x: model(x).sigmoid().cumprod(1), normal(4, 8), use_reentrant=False).prod(0).sum()
    )


def penalise(model):
    x = normal(4, 8).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


train(vision(), classify, optim.SGD, momentum=0.9, foreach=True)
train(language(), predict, optim.AdamW, torch.bfloat16, fused=True)
train(nn.LSTM(4, 8, 2), lambda model: F.mse_loss(model(normal(3, 2, 4))[0], normal(3, 2, 8)), optim.Adam)
train(nn.Linear(8, 8), recompute, optim.SGD)
train(nn.Linear(8, 8), penalise, optim.SGD)
if device != "cpu":
    train(vision(), classify, optim.Adam, torch.float16)
    train(language(), predict, optim.AdamW)
with torch.inference_mode():
    digest.update(predict(language().to(device).eval()).cpu().numpy().tobytes())
print(digest.hexdigest(), torch.rand(1, device=device).item())
