"""The source of mean_pool.onnx, which running this file writes. The export is right for one length only."""

from pathlib import Path

import torch


class MeanPool(torch.nn.Module):
    def forward(self, tokens):
        return tokens.sum(1) / int(tokens.shape[1])


model = torch.nn.Sequential()
model.add_module("activation", torch.nn.Tanh())
model.add_module("pool", MeanPool())
inputs = (torch.randn(1, 8, 4),)

if __name__ == "__main__":
    path, axes = Path(__file__).with_suffix(".onnx"), {"tokens": {1: "length"}}
    torch.onnx.export(model, inputs, path, input_names=["tokens"], dynamic_axes=axes, dynamo=False)
