"""The memory that `opvet verify` takes for a Llama-shaped model with seeded weights, in float32.

    python -m benchmarks.scale                 # 1.1e9 parameters; needs 5 GB of disk
    python -m benchmarks.scale --layers 2 -b onnxruntime

The target is 24 GB for all processes together. A run that passes `--most` GB is killed.
"""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from .cost import measure

WIDTH, INNER, HEADS, WORDS, TOKENS = 2048, 5632, 32, 32_000, 16
_MODEL_FILE = """import sys

sys.path.append({root!r})
from benchmarks.scale import build

model, inputs = build({layers})
"""
_EXPORT = """import runpy, sys, torch
names = runpy.run_path(sys.argv[1])
torch.onnx.export(names["model"], names["inputs"], sys.argv[2], external_data=True, verbose=False)
"""


def _rotated(x: torch.Tensor) -> torch.Tensor:
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2])[:, None] * 10_000 ** (-torch.arange(half) / half)
    left, right, cos, sin = x[..., :half], x[..., half:], angles.cos(), angles.sin()
    return torch.cat([left * cos - right * sin, right * cos + left * sin], -1)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_gate = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, INNER, bias=False) for _ in range(2))
        self.down = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.before_attention(x)
        query, key, value = (
            project(normed).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(_rotated(query), _rotated(key), value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.before_gate(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def build(layers: int) -> tuple[nn.Module, tuple[torch.Tensor]]:
    torch.manual_seed(0)
    stack = [nn.Embedding(WORDS, WIDTH), *(Layer() for _ in range(layers))]
    model = nn.Sequential(*stack, nn.RMSNorm(WIDTH, 1e-5), nn.Linear(WIDTH, WORDS, bias=False))
    return model.eval(), (torch.randint(WORDS, (1, TOKENS)),)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=19)
    parser.add_argument("--most", type=float, default=24, metavar="GB")
    parser.add_argument("-b", "--backend", action="append", choices=["torch:cpu", "onnxruntime", "openvino"])
    options = parser.parse_args()
    with torch.device("meta"):
        count = sum(weight.numel() for weight in build(options.layers)[0].parameters())
    print(f"{count:,} parameters, {4 * count / 1e9:.1f} GB", flush=True)
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        source, exported = Path(folder, "llama.py"), Path(folder, "llama.onnx")
        root = str(Path(__file__).resolve().parent.parent)
        source.write_text(_MODEL_FILE.format(root=root, layers=options.layers))
        for backend in options.backend or ["torch:cpu", "onnxruntime"]:
            path = source if backend.startswith("torch") else exported
            if (
                not path.exists()
                and (export := measure([sys.executable, "-c", _EXPORT, source, path])).status
            ):
                sys.exit(export.output)
            command = [sys.executable, "-m", "opvet", "verify", path, "-b", backend, "--out", f"{folder}/run"]
            cost = measure(command, on_look=lambda _, resident: resident > options.most * 1e9)
            said = re.findall(r"(?:Nodes|Whole model): .*", cost.output)
            print(f"{path.name} on {backend}: {cost}, exit status {cost.status}.", *said, flush=True)
            passed &= cost.status == 0
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
