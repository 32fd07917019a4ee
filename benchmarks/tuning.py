"""What each setting that opvet makes only for speed gains. One that gains less than a tenth should go.

    python -m benchmarks.tuning [SETTING ...] [--repeats 3]

A command runs on a copy of the package, with and without the lines that make the setting.
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import opvet

from .cost import measure
from .locating import resnet

_MODEL = """
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).eval()
inputs = (torch.randn(2, 8),)
"""
_SMALL = "verify small.py -b torch:cpu"
_LARGE = "verify resnet.onnx -b onnxruntime --option graph_optimization_level=ORT_DISABLE_ALL"
_LOWERING = "sweep -b executorch:xnnpack --ops add,mul --dtypes float32 --cases 72"
_WORKER, _EXECUTORCH = "_backends/worker/serve.py", "_backends/worker/adapters/executorch"


@dataclass(frozen=True)
class Setting:
    command: str  # on which it should gain the most
    file: str
    without: Mapping[str, str]  # the replacements in that file that take it out


SETTINGS = {
    "no-gc-at-exit": Setting(_SMALL, "_tuning.py", {"gc.freeze()": "None"}),
    "no-gc-at-import": Setting(_SMALL, _WORKER, {"gc.disable()": "pass", "gc.freeze()": "pass"}),
    "no-dynamo": Setting(_SMALL, "_dialects/aten/mode.py", {"return False": "return True"}),
    "allocator": Setting(_LARGE, "_tuning.py", {"    _keep_freed_blocks()\n": ""}),
    "worker-allocator": Setting("verify wide.onnx", _WORKER, {"memory.keep_freed_blocks()": "pass"}),
    "blas-threads": Setting(_LARGE, "_tuning.py", {"    _import_numpy_with_fewer_threads()\n": ""}),
    "lowering-tables": Setting(_LOWERING, f"{_EXECUTORCH}.py", {"  remember_tables()": "  pass"}),
    "lowering-patches": Setting(
        _LOWERING, f"{_EXECUTORCH}_lowering.py", {"patching_few_operators()": "contextlib.nullcontext()"}
    ),
}


def _wide_layers() -> onnx.ModelProto:
    """Small layers before one with 64 MB of weights, as in a language model."""
    steps = " ".join(f"x{at + 1} = {('Tanh', 'Softsign', 'Neg')[at % 3]}(x{at})" for at in range(24))
    graph = f"g (float[4, 512] x0) => (float[4, 32768] y) {{ {steps} y = MatMul(x24, w) }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> {graph}')
    weights = np.random.default_rng(0).standard_normal((512, 32768), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def cpu_seconds(folder: Path, setting: Setting, made: bool) -> float:
    """Run the setting's command in `folder`, on a new copy of the package."""
    package = folder / "source" / "opvet"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(Path(opvet.__file__).parent, package)
    path = package / setting.file
    for old, new in setting.without.items():
        if old not in (text := path.read_text()):
            raise SystemExit(f"{setting.file} no longer holds {old!r}. Update SETTINGS.")
        path.write_text(text if made else text.replace(old, new))
    command = [sys.executable, "-m", "opvet", *setting.command.split()]
    cost = measure(command, folder, {"PYTHONPATH": str(package.parent)})
    if cost.status not in (0, 1):
        raise SystemExit(f"opvet {setting.command} did not finish:\n{cost.output}")
    return cost.cpu


def main(names: Sequence[str], repeats: int) -> None:
    os.environ.pop("OMP_NUM_THREADS", None)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "small.py").write_text(_MODEL)
        onnx.save(_wide_layers(), folder / "wide.onnx")
        onnx.save(resnet.model(), folder / "resnet.onnx")
        print(f"{'Setting':18}{'With':>6}{'Without':>9}{'Saves':>7}  (least CPU seconds of {repeats} runs)")
        for name in names:
            setting = SETTINGS[name]
            pairs = [[cpu_seconds(folder, setting, made) for made in (True, False)] for _ in range(repeats)]
            tuned, plain = map(min, zip(*pairs, strict=True))
            print(f"{name:18}{tuned:6.1f}{plain:9.1f}{1 - tuned / plain:7.0%}  {setting.command}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("settings", nargs="*", metavar="SETTING", help=f"of {', '.join(SETTINGS)}")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    main(arguments.settings or list(SETTINGS), arguments.repeats)
