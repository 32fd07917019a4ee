"""`verify` from the model's file to the report, on real runtimes."""

import gc
from pathlib import Path

import numpy as np
import onnx
import planted
import pytest
import torch

import opvet
from opvet import _models as models

EXAMPLE = Path(__file__).parents[2] / "examples" / "normalise.onnx"

# An optimiser that folds a Pad into the MaxPool after it, whose own padding never wins.
FOLDS_PAD = """
import onnx, onnxruntime
stock = onnxruntime.InferenceSession

def session(model, *args, **kwargs):
    proto = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
    made_by = {node.output[0]: node for node in proto.graph.node}
    outputs = {output.name for output in proto.graph.output}
    proto.graph.initializer.append(onnx.helper.make_tensor("lowest", 1, [], [-3e38]))
    for node in proto.graph.node:
        pad = made_by.get(node.input[0]) if node.op_type == "MaxPool" else None
        if pad is not None and pad.op_type == "Pad" and pad.output[0] not in outputs:
            pad.input[2:] = ["lowest"]
    return stock(proto.SerializeToString(), *args, **kwargs)

onnxruntime.InferenceSession = session
"""

AWKWARD = """
import torch

class Cache:
    def __init__(self, keys):
        self.layers = [{"keys": keys}]

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(4, 4)

    def forward(self, x, *, state, scale):
        state.add_(1)
        hidden = self.project(x) * (scale if x.sum().item() > 0 else -scale)
        with torch.enable_grad():
            probe = hidden.detach().requires_grad_()
            (slope,) = torch.autograd.grad(probe.tanh().sum(), probe)
        return {"slope": slope, "cache": Cache(hidden + state), "nothing": None}

model = Model()
inputs = {"x": torch.randn(3, 4), "state": torch.zeros(4), "scale": 0.5}
"""


def pools(tmp_path, layers, last):
    """Pad and MaxPool on negative data, several times over. ONNX Runtime before 1.32 folds a Pad of zeros."""
    body = "".join(
        f"n{i} = Abs(v{i})\n m{i} = Sub(low, n{i})\n p{i} = Pad(m{i}, pads, edge)\n"
        f"v{i + 1} = MaxPool<kernel_shape = [3]>(p{i})\n"
        for i in range(layers)
    )
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> pools (float[1, 2, 40] v0) => (float[1, 2, 40] y) '
        f"<int64[6] pads = {{0, 0, 1, 0, 0, 1}}, float low = {{-1}}, float edge = {{-0.5}}> "
        f"{{ {body} y = {last}(v{layers}) }}"
    )
    for node in model.graph.node:
        node.name = f"{node.op_type}/{node.output[0]}"
    onnx.save(model, tmp_path / "pools.onnx")
    return tmp_path / "pools.onnx"


def written(path, text):
    path.write_text(text)
    return path


def test_the_example_shows_a_real_fault_that_its_switch_cures(tmp_path):
    (finding,) = opvet.verify(EXAMPLE, out=tmp_path / "a").findings
    assert finding.verdict == "wrong"
    assert "MatMul" not in finding.ops
    assert not opvet.verify(EXAMPLE, options=finding.switch, out=tmp_path / "b").findings


@pytest.mark.parametrize(("last", "reaches"), [("Neg", True), ("Relu", False)])
def test_a_fusion_in_many_layers_is_one_finding_even_if_the_output_masks_it(tmp_path, last, reaches):
    model = pools(tmp_path, 20, last)
    report = opvet.verify(
        model, preload=[written(tmp_path / "folds.py", FOLDS_PAD)], out=tmp_path / "a", jobs=2
    )
    (finding,) = report.findings
    assert tuple(finding.ops) == ("Pad", "MaxPool")
    assert set(finding.nodes) == {name for i in range(20) for name in (f"Pad/p{i}", f"MaxPool/v{i + 1}")}
    assert finding.elements <= 16
    assert finding.reaches_output is reaches
    assert not opvet.verify(model, out=tmp_path / "b").findings


@pytest.mark.slow
def test_six_faults_one_behind_the_other_are_six_findings(tmp_path):
    preload = planted.preload(tmp_path, *planted.SIX_FAULTS)
    report = opvet.verify(
        planted.SIX_FAULTS_MODEL, backend="torch:cpu", preload=[preload], out=tmp_path / "a"
    )
    assert [finding.verdict for finding in report.findings] == ["wrong"] * 6
    assert len({node for finding in report.findings for node in finding.nodes}) >= 6
    healthy = opvet.verify(planted.SIX_FAULTS_MODEL, backend="torch:cpu", out=tmp_path / "b")
    assert not healthy.findings
    assert healthy.details["model"]["nodes_judged"] == healthy.details["model"]["nodes"]


@pytest.mark.slow
def test_a_model_that_cannot_be_exported_is_verified_forward_and_backward(tmp_path):
    model = written(tmp_path / "awkward.py", AWKWARD)
    healthy = opvet.verify(model, backend="torch:cpu", out=tmp_path / "a")
    assert healthy.details["model"]["whole"]["verdict"] == "ok"
    assert (healthy.findings, healthy.notes) == ((), ())
    preload = planted.preload(tmp_path, "tanh_backward_unsquared")
    (finding,) = opvet.verify(model, backend="torch:cpu", preload=[preload], out=tmp_path / "b").findings
    assert "aten.tanh" in finding.ops


def test_a_file_that_draws_other_weights_each_time_is_run_with_the_recorded_ones(tmp_path):
    text = "import torch\ntorch.seed()\nmodel, inputs = torch.nn.Linear(4, 3), (torch.ones(2, 4),)\n"
    report = opvet.verify(written(tmp_path / "unseeded.py", text), backend="torch:cpu", out=tmp_path / "run")
    assert (report.details["model"]["whole"]["verdict"], report.notes) == ("ok", ())


def test_a_live_module_is_left_as_it_was(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 2), torch.nn.BatchNorm1d(3))
    report = opvet.verify(model, (torch.randn(4, 2, 5),), backend="torch:cpu", out=tmp_path)
    assert {"aten.conv1d", "aten.batch_norm"} <= set(report.checked_ops)
    assert not report.findings
    assert not model[1].running_mean.any()


def test_a_pytorch_model_is_exported_for_an_onnx_backend_and_the_report_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Softmax(-1)).eval()
    report = opvet.verify(model, (torch.randn(2, 4),), backend="onnxruntime", out=tmp_path / "run")
    assert "Softmax" in report.checked_ops and report.details["model"]["whole"]["verdict"] == "ok"
    (note,) = report.notes
    assert "exported" in note
    del report
    gc.collect()
    assert not list(tmp_path.glob("*/exported.onnx"))


def test_an_exported_program_keeps_its_module_names_and_takes_dim(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 3))
    dynamic = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(model, (torch.randint(5, (3, 6)),), dynamic_shapes=dynamic)
    torch.export.save(exported, tmp_path / "model.pt2")
    program = models.load(tmp_path / "model.pt2", None, {"input.0": 7}, 0, "aten").program
    assert [node.name for node in program.nodes] == ["0", "1"]
    assert program.inputs["input"].shape == (7, 6)
    report = opvet.verify(
        tmp_path / "model.pt2", backend="torch:cpu", dims={"batch": 7}, out=tmp_path / "run"
    )
    assert report.counts["ok"] == 5  # two nodes, and three calls of the whole
    assert not any("as recorded" in note for note in report.notes)


@pytest.mark.parametrize(
    ("name", "text", "inputs", "cause"),
    [
        ("model.py", "inputs = ()", None, "defines no `model`"),
        ("model.py", "x = 1\n1 / 0", None, "line 2: ZeroDivisionError"),
        ("model.py", "model = abs", None, "has no inputs"),
        ("model.py", AWKWARD, {"x": np.ones((3, 5))}, r"x float32\[3, 5\]"),
        ("model.py", AWKWARD, {"y": np.ones(3)}, "no input 'y'"),
        ("model.pt2", "PK, and then nothing", None, "truncated"),
        ("model.pt2", "version https://git-lfs.github.com/spec/v1\n", None, "Git LFS pointer"),
        ("model.bin", "weights", None, "no kind of model"),
        ("model.onnx", "anything", None, "Choose an ONNX backend"),
    ],
    ids=range(9),
)
def test_bad_input_is_refused_with_its_cause(tmp_path, name, text, inputs, cause):
    if inputs:
        np.savez(tmp_path / "inputs.npz", **inputs)
    with pytest.raises(opvet.UsageError, match=cause):
        models.load(written(tmp_path / name, text), inputs and tmp_path / "inputs.npz", {}, 0, "aten")
