"""The memory and time that `opvet verify` takes for a Llama-shaped model with seeded weights.

    python -m benchmarks.scale                                 # 1.1e9 parameters in float32
    python -m benchmarks.scale --parameters 7e9 --dtype bfloat16 -b torch:cpu
    python -m benchmarks.scale --parameters 0.3e9 --form pt2 --form safetensors -b torch:cpu

It needs as much disk as the weights take, and twice that for a stored form. The target is 24 GB for all
processes together. A run that passes `--most` GB is killed.
"""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from .cost import descendants, measure

HEAD, WORDS, TOKENS = 128, 32_000, 16
_BUILT = """import sys

sys.path.append({root!r})
from benchmarks.scale import build

model, inputs = build({parameters}, {dtype!r})
"""
_LOADED = """import sys

import torch
from safetensors.torch import load_file

sys.path.append({root!r})
from benchmarks.scale import build

model, inputs = build({parameters}, {dtype!r}, "meta")
model.load_state_dict(load_file({weights!r}), assign=True)
"""
_OPENING = (
    "import runpy, sys, torch; names = runpy.run_path(sys.argv[1]); m, x = names['model'], names['inputs']\n"
)
_WRITERS = {
    "onnx": "torch.onnx.export(m, x, sys.argv[2], external_data=True, verbose=False)",
    "pt2": "torch.export.save(torch.export.export(m, x), sys.argv[2])",
    "safetensors": "from safetensors.torch import save_file; save_file(m.state_dict(), sys.argv[2])",
}


def _rotated(x: torch.Tensor) -> torch.Tensor:
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2]).to(x.device)[:, None] * 10_000 ** (-torch.arange(half) / half).to(
        x.device
    )
    left, right, cos, sin = x[..., :half], x[..., half:], angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], -1)


class Layer(nn.Module):
    def __init__(self, width: int, **where: object) -> None:
        super().__init__()
        inner = width * 43 // 16
        self.before_attention, self.before_gate = (nn.RMSNorm(width, 1e-5, **where) for _ in range(2))
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, False, **where) for _ in range(4)
        )
        self.gate, self.up = (nn.Linear(width, inner, False, **where) for _ in range(2))
        self.down = nn.Linear(inner, width, False, **where)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.before_attention(x)
        query, key, value = (
            project(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(_rotated(query), _rotated(key), value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.before_gate(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def build(parameters: float, dtype: str, device: str = "cpu") -> tuple[nn.Module, tuple[torch.Tensor]]:
    """From 3e9 parameters on it is as wide as Llama 2 7B, and from 0.5e9 as TinyLlama."""
    torch.manual_seed(0)
    width = 4096 if parameters >= 3e9 else 2048 if parameters >= 0.5e9 else 1024
    layers = max(-int((2 * WORDS * width - parameters) // (width * width * 193 / 16)), 1)
    where = {"dtype": getattr(torch, dtype), "device": device}
    stack = [nn.Embedding(WORDS, width, **where), *(Layer(width, **where) for _ in range(layers))]
    model = nn.Sequential(*stack, nn.RMSNorm(width, 1e-5, **where), nn.Linear(width, WORDS, False, **where))
    return model.eval(), (torch.randint(WORDS, (1, TOKENS)),)


@dataclass
class Peaks:
    """The most bytes that all processes held at one moment. A page that several share is counted once."""

    most: float
    anonymous: int = 0
    mapped: int = 0  # from files, libraries too. The system may take these back and read them again
    together: int = 0
    looked: float = 0.0  # when
    resident: int = 0  # the most at any look so far, with shared pages counted in each process

    def look(self, seconds: float, resident: int) -> bool:
        """Reading these figures walks a process's pages, so it is done at each new high and now and then."""
        if resident > 1.02 * self.resident or seconds - self.looked > 5:
            anonymous, total, self.looked, self.resident = 0, 0, seconds, max(resident, self.resident)
            for process in descendants():
                with contextlib.suppress(OSError):
                    text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                    sizes = {key: 1024 * int(size) for key, size in re.findall(r"(\w+): +(\d+) kB", text)}
                    anonymous += sizes.get("Pss_Anon", 0) + sizes.get("Pss_Shmem", 0)
                    total += sizes.get("Pss", 0)
            self.anonymous, self.mapped = max(self.anonymous, anonymous), max(self.mapped, total - anonymous)
            self.together = max(self.together, total)
        return self.together > self.most

    def __str__(self) -> str:
        parts = f"at most {self.anonymous / 1e9:.2f} anonymous and {self.mapped / 1e9:.2f} mapped"
        return f"{self.together / 1e9:.2f} GB at the peak ({parts})"


def _written(form: str, folder: Path, parameters: float, dtype: str) -> Path:
    """The model's file in this form."""
    given = {"root": str(Path(__file__).resolve().parent.parent), "parameters": parameters, "dtype": dtype}
    source, path = folder / "llama.py", folder / f"llama.{form}"
    source.write_text(_BUILT.format(**given))
    writing = [sys.executable, "-c", _OPENING + _WRITERS.get(form, ""), source, path]
    if not path.exists() and (written := measure(writing)).status:
        sys.exit(written.output)
    if form == "safetensors":
        weights, path = str(path), folder / "loaded.py"
        path.write_text(_LOADED.format(**given, weights=weights))
    return path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parameters", type=float, default=1.1e9, metavar="N", help="at least so many")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--form", action="append", choices=["py", "safetensors", "pt2"], help="for PyTorch")
    parser.add_argument("--most", type=float, default=24, metavar="GB")
    parser.add_argument("-b", "--backend", action="append")
    options = parser.parse_args()
    weights = list(build(options.parameters, options.dtype, "meta")[0].parameters())
    count, size = sum(each.numel() for each in weights), sum(each.nbytes for each in weights)
    print(f"{count:,} parameters in {options.dtype}, {size / 1e9:.1f} GB", flush=True)
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        for backend in options.backend or ["torch:cpu", "onnxruntime"]:
            for form in (options.form or ["py"]) if backend.startswith(("torch", "inductor")) else ["onnx"]:
                path = _written(form, Path(folder), options.parameters, options.dtype)
                command = [sys.executable, "-m", "opvet", "verify", path, "-b", backend]
                peaks = Peaks(options.most * 1e9)
                cost = measure([*command, "--out", f"{folder}/run"], on_look=peaks.look)
                said = re.findall(r"(?:Nodes|Whole model|Later calls|Left out).*", cost.output)
                spent = f"{cost.cpu:.0f} CPU s, {cost.wall:.0f} s, {peaks}, exit status {cost.status}."
                print(f"{form} on {backend}: {spent}", *said, sep="\n  ", flush=True)
                if cost.status:
                    print(cost.output[-3000:])
                passed &= cost.status == 0
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
