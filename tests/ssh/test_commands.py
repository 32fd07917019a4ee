"""Commands over `--ssh` find what they find locally, also if the connection fails on the way."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import planted
import pytest
from fleet import FAULTS

import opvet
from opvet._backends.ssh import remote
from ssh import HOST

pytestmark = pytest.mark.slow
SWEEP = {"ops": "Neg,Abs", "dtypes": "float32", "cases": 60, "preload": FAULTS}
CONV = """
<ir_version: 8, opset_import: ["": 17]>
conv (float[1, 2, 6, 6] x) => (y) {
    c = Conv <pads = [1, 0, 1, 0]> (x, w)
    y = Relu(c)
}
"""
MODEL = """
from pathlib import Path
import torch
from layers.scan import Scan

model = Scan(torch.load(Path(__file__).parent / "weights" / "w.pt"))
inputs = (torch.randn(2, 5),)
"""
LAYER = """
import torch
from .names import SCALE

class Scan(torch.nn.Module):
    def __init__(self, w):
        super().__init__()
        self.w = torch.nn.Parameter(w)

    def forward(self, x):
        return torch.tanh(x @ self.w) * SCALE
"""
KERNEL = """
import torch
from limits import WIDTH

def kernel(x):
    y = x + 1
    y[..., WIDTH:] = 0
    return y

reference = lambda x: x + 1
inputs = (torch.randn(2, 4),)
"""


def essence(report):
    findings = json.loads((report.folder / "report.json").read_text())["findings"]
    return findings, report.counts, report.exit_status, report.incomplete


def there(machine):
    return {"ssh": HOST, "python": machine.python}


def fail_after(machine, sent, failure):
    """Have the relay fail once this many bytes have gone to the machine."""

    def on_reply():
        if machine.relay.sent > sent:
            machine.relay.on_reply = lambda: None
            failure()

    machine.relay.sent, machine.relay.on_reply = 0, on_reply


def status_there(machine, report):
    """The exit status of the first finding's repro, from a copy of its folder on the machine."""
    copy = shutil.copytree(report.folder / report.findings[0].folder, machine.home / Path.cwd().name)
    return subprocess.run([machine.python, copy / "repro.py"], capture_output=True).returncode


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return opvet.sweep(**SWEEP, out=tmp_path_factory.mktemp("local"))


@pytest.fixture
def conv():
    """A model with external data in a folder of its own."""
    model = onnx.parser.parse_model(CONV)
    weight = np.random.default_rng(0).standard_normal((40, 2, 3, 3), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [1, 40, 6, 4]))
    Path("my model/data").mkdir(parents=True)
    onnx.save(model, "my model/conv.onnx", save_as_external_data=True, location="data/w 1.bin")
    return Path("my model/conv.onnx")


def test_a_sweep_and_its_replay_find_the_same_despite_cuts(machine, local):
    fail_after(machine, 220_000, machine.relay.cut)
    report = opvet.sweep(**SWEEP, **there(machine), out="run")
    assert len(local.findings) == 2 and essence(report) == essence(local)
    assert any("broke off 1 time" in note for note in report.notes)

    fail_after(machine, 50_000, machine.relay.cut)  # while the worker's own files travel
    again = opvet.replay("run", preload=FAULTS, **there(machine), out="again")
    assert [each.id for each in again.findings] == [each.id for each in local.findings]
    assert opvet.replay("run", **there(machine), out="cured").ok


def test_a_host_that_stays_away_leaves_a_sweep_to_resume(machine, local, monkeypatch, command):
    monkeypatch.setattr(remote, "ABSENCE", 1.0)
    machine.relay.on_reply = lambda: list(Path("run").glob("findings/*/repro.py")) and machine.relay.leave()
    report = opvet.sweep(**SWEEP, **there(machine), out="run")
    assert (report.state, report.incomplete, report.exit_status) == ("backend lost", True, 1)
    assert {each.verdict for each in report.findings} == {"wrong"} and not report.counts["crash"]

    machine.relay.reset()
    status, _, said = command("sweep", "--resume", "--out", "run", *(f"--{k}={v}" for k, v in SWEEP.items()))
    assert status == 2 and "has --ssh board, and this one has no --ssh" in said
    assert essence(opvet.sweep(resume=True, out="run")) == essence(local)


def test_a_host_that_stays_away_is_no_pass(machine, monkeypatch):
    monkeypatch.setattr(remote, "ABSENCE", 1.0)
    fail_after(machine, 220_000, machine.relay.leave)
    report = opvet.sweep(ops="Neg", time=300, **there(machine), out="run")
    assert (report.state, report.exit_status, report.findings) == ("backend lost", 3, ())


def test_a_stored_host_is_not_connected_to(machine, monkeypatch, tmp_path):
    report = opvet.sweep(**{**SWEEP, "ops": "Abs", "cases": 20}, **there(machine), out="run")
    assert report.findings
    machine.relay.reset()
    again = opvet.replay("run", out="again")
    assert not again.ssh and any("--ssh board" in note and "THIS one" in note for note in again.notes)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))  # as for another user
    with pytest.raises(opvet.UsageError, match="--ssh board"):
        opvet.sweep(resume=True, out="run")
    assert machine.relay.connections == 0


def test_verify_sends_external_data_and_finds_the_same_despite_a_cut(machine, conv, command):
    preload = planted.preload(Path.cwd(), "ort_conv_unequal_padding")
    here = opvet.verify(conv, preload=preload, out="here")
    fail_after(machine, 190_000, machine.relay.cut)
    report = opvet.verify(conv, preload=preload, **there(machine), out="there")
    assert here.exit_status == 1 and essence(report) == essence(here)
    assert machine.relay.connections > 1 and status_there(machine, report) == 1

    status, said, _ = command("verify", conv, "--ssh", HOST, "--python", machine.python)
    assert status == 0 and f"on {HOST}: {report.environment['os']}" in said


def test_a_models_modules_and_weights_travel(machine):
    import torch

    for name, text in {"model.py": MODEL, "layers/scan.py": LAYER, "layers/names.py": "SCALE = 2"}.items():
        Path("net", name).parent.mkdir(exist_ok=True)
        Path("net", name).write_text(text)
    Path("net/weights").mkdir()
    torch.save(torch.randn(5, 7), "net/weights/w.pt")
    report = opvet.verify("net/model.py", **there(machine), out="run")
    assert report.ok and not report.counts["unsupported"]


def test_a_kernel_and_its_repro_run_there(machine):
    Path("bump.py").write_text(KERNEL)
    Path("limits.py").write_text("WIDTH = 4")
    report = opvet.sweep_kernel("bump.py", cases=12, **there(machine), out="run")
    assert report.exit_status == 1 and status_there(machine, report) == 1


def test_a_plug_ins_adapter_travels(machine, monkeypatch, command):
    shutil.copy(Path(__file__).parents[1] / "commands" / "flawed_adapter.py", Path.cwd())
    (record := Path("flawed-1.0.dist-info")).mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: flawed\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[opvet.backends]\nflawed = flawed_adapter\n")
    monkeypatch.syspath_prepend(Path.cwd())
    status, said, _ = command("backends", "-b", "flawed", "--ssh", HOST, "--python", machine.python)
    assert status == 0 and "flawed" in said


def test_the_pytest_plug_in_takes_a_host(machine):
    Path("test_it.py").write_text(
        "import pytest\n@pytest.mark.opvet_sweep('Neg', cases=5)\ndef test_it(opvet_case):\n"
        f"    assert opvet_case.check().ssh == {HOST!r}"
    )
    command = [sys.executable, "-m", "pytest", "--opvet-ssh", HOST, f"--opvet-python={machine.python}"]
    assert "1 passed" in subprocess.run(command, capture_output=True, text=True).stdout
