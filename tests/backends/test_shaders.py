"""Real shaders on software drivers: WebGPU on lavapipe, and OpenCL on PoCL."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import opvet
from opvet._backends import BackendSpec, Worker

pytestmark = pytest.mark.skipif(
    not os.environ.get("OPVET_SHADERS"),
    reason="WebGPU and OpenCL need drivers; scripts/shaders installs them and runs these tests",
)
EXAMPLES = Path(__file__).parents[2] / "examples"


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def test_a_sweep_finds_that_webgpu_keeps_the_sign_of_a_byte_and_attaches_the_shader(tmp_path):
    report = opvet.sweep(backend="tinygrad:webgpu", ops=["cast"], dtypes=["int8"], cases=40, out=tmp_path)
    (finding,) = (each for each in report.findings if "int8[1] = [-1], to=uint8" in each.case[0])
    assert (finding.verdict, finding.expected) == ("wrong", "[255]")
    assert finding.actual in ("[-1]", "[4294967295]")  # all 32 bits are set, in whichever type follows
    assert "@compute" in (tmp_path / finding.folder / "kernel-source.wgsl").read_text()
    assert python(tmp_path / finding.repro).returncode == 1
    assert opvet.replay(tmp_path / finding.folder, backend="tinygrad:cl", out=tmp_path / "opencl").ok


def test_the_walk_through_repairs_that_fault(tmp_path):
    done = python(EXAMPLES / "cast_through_float.py", "tinygrad:webgpu", "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    repair = json.loads((tmp_path / "repaired" / "report.json").read_text())["repair"]
    assert repair["verified"] and [rewrite["nodes"] for rewrite in repair["rewrites"]] == [["unsigned"]]


@pytest.mark.parametrize("backend", ["tinygrad:webgpu", "tinygrad:cl", "onnxruntime:webgpu"])
def test_the_adapter_passes_its_check(backend, monkeypatch):
    monkeypatch.setenv("CC", "false")  # so that whatever tinygrad would compile for the CPU fails
    done = python("-m", "opvet", "backends", "--check", backend)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "declines strings" in done.stdout and "warning" not in done.stdout


def test_a_finding_on_opencl_keeps_its_name_and_its_repro_across_the_rename(tmp_path, monkeypatch):
    """tinygrad called the device GPU up to 0.11; a copy of this release is given that name back."""
    old = shutil.copytree(Path(find_spec("tinygrad").origin).parent, tmp_path / "old" / "tinygrad")
    (old / "runtime" / "ops_gpu.py").write_text("from tinygrad.runtime.ops_cl import CLDevice as GPUDevice\n")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(old.parent))
        with Worker(BackendSpec.parse("tinygrad:gpu")) as worker:
            described = worker.describe()
    assert described.device == "cl"
    script = (
        f"{described.script['imports']}\nfrom tinygrad import Tensor\nprint(Tensor([1]).realize().device)"
    )
    assert python("-c", script).stdout.strip() == "CL"
    monkeypatch.setenv("PYTHONPATH", str(old.parent))
    assert python("-c", script).stdout.strip() == "GPU"
