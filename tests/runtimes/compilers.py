"""What the tests of these runtimes share."""

import subprocess
from pathlib import Path

import numpy as np
import onnx

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._diagnose.finding import Finding
from opvet._dialects import dialect
from opvet._report.repro import repro_files
from opvet._report.target import Target

ROOT = Path(__file__).parents[2]
PLANTED = ROOT / "tests" / "planted"
LEAKY = "(float[2] x) => (float[2] y) { y = LeakyRelu<alpha=0.5>(x) }"
NEG = "(float[2] x) => (float[2] y) { y = Neg(x) }"
X = np.array([-2, 3], np.float32)


def model(text, opset=20):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {text}')


def program(text, opset=20, **inputs):
    return dialect("onnx").from_proto(model(text, opset), inputs or {"x": X})


def checker(backend, python, *preloads, **options):
    return Checker(Worker(BackendSpec.parse(backend, python, preloads, options)))


def verified(command, folder, text, *arguments):
    """The exit status and output of `opvet verify` on this graph, at the values X."""
    onnx.save(model(text), folder / "model.onnx")
    np.savez(folder / "inputs.npz", x=X)
    files = folder / "model.onnx", "--inputs", folder / "inputs.npz", "--out", folder / "run"
    status, output, error = command("verify", *files, *arguments)
    return status, " ".join((output + error).split())


def run(python, *arguments):
    return subprocess.run([python, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


def repro_status(case, outcome, on, python, folder):
    files = repro_files(Finding("test", case, outcome), Target.of(on.worker.spec, on.backend))
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return run(python, folder / "repro.py").returncode
