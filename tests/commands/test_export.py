"""`verify --source`: each fault of an export is found once, at its node, and a healthy export has none."""

import json
import runpy
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnxruntime import quantization
from torch import nn

import opvet
from opvet._api import settings_of
from opvet._commands.verify.export import ExportCheck
from opvet._models.source import load_with_source
from opvet._session.session import Session

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
# An exporter that writes `Neg` as `Abs`.
NEG_AS_ABS = """
import torch
torch.onnx.register_custom_op_symbolic("aten::neg", lambda g, x: g.op("Abs", x), 9)
"""


class Between(nn.Module):
    """A function between two layers."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.function, self.last = nn.Linear(4, 4), function, nn.Linear(4, 4)
        self.eval()

    def forward(self, x):
        return self.last(self.function(self.first(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 24), nn.Linear(8, 4)

    def forward(self, x):
        q, k, v = self.up(self.norm(x)).chunk(3, -1)
        x = x + self.down(F.gelu(F.scaled_dot_product_attention(q, k, v, is_causal=True)))
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-12)


def exported(folder, module, x=X, edit=None, **settings):
    path, axes = folder / "model.onnx", {"x": {0: "batch", 1: "length"}}
    torch.onnx.export(module, (x,), path, input_names=["x"], dynamic_axes=axes, dynamo=False, **settings)
    model = onnx.load(path)
    for node in model.graph.node if edit else ():
        edit(node)
    onnx.save(model, path)
    module.eval()
    return path


def setting(op, name, value):
    def edit(node):
        if node.op_type == op:
            kept = [each for each in node.attribute if each.name != name]
            del node.attribute[:]
            node.attribute.extend([*kept, onnx.helper.make_attribute(name, value)])

    return edit


def becomes(old, new):
    return lambda node: node.op_type == old and setattr(node, "op_type", new)


def parsed(path, body, inputs="float[N, 4] x", outputs="float[N, 4] y"):
    text = f'<ir_version: 9, opset_import: ["": 18]> g ({inputs}) => ({outputs}) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def compared(model, source, inputs=None):
    """The report of the export stage alone. Checking the backend too would take ten times as long."""
    with Session(settings_of("onnxruntime", out=model.parent / "run"), "verify") as session:
        check = ExportCheck(session, *load_with_source(model, source, inputs, {}, 0, "onnx"))
        check.compare()
        check.try_other_inputs(0)
        check.summarise()
    assert not session.report.errors
    return session.report


def written_through_data(x):
    x.data[:, 0] = 0
    return x


def unrolled(x):
    for _ in range(x.shape[1]):
        x = x * 0.9
    return x


FAULTS = {
    "a branch": (lambda x: x * 2 if x[0, 0, 0] > 0 else -x, None, {"Mul", "Neg"}),
    "a length": (lambda x: x / int(x.shape[1]), None, {"Div"}),
    "a batch": (lambda x: x.reshape(len(x), -1, 4), None, {"Reshape"}),
    "a range": (lambda x: x + torch.arange(int(x.shape[1])).float()[:, None], None, {"Add"}),
    "an item": (lambda x: x / x.abs().max().item(), None, {"Div"}),
    "NumPy": (lambda x: x + torch.from_numpy(x.detach().numpy() ** 2), None, {"Add"}),
    "a loop": (unrolled, None, {"Mul"}),
    "a number of parts": (lambda x: torch.cat([part.tanh() for part in x.split(2, 1)], 1), None, {"Split"}),
    "a write through .data": (written_through_data, None, {"MatMul", "Add"}),
    "an axis": (nn.Softmax(-1), setting("Softmax", "axis", 1), {"Softmax"}),
    "an epsilon": (nn.LayerNorm(4), setting("LayerNormalization", "epsilon", 1e-3), {"LayerNormalization"}),
    "an approximation": (nn.GELU(), setting("Gelu", "approximate", "tanh"), {"Gelu"}),
    "a lost activation": (nn.ReLU(), becomes("Relu", "Identity"), {"Identity"}),
    "one value for another": (lambda x: x.sin() + 2 * x.cos(), becomes("Cos", "Sin"), {"Sin"}),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gives_one_finding_at_its_node(tmp_path, name):
    function, edit, ops = FAULTS[name]
    model = exported(tmp_path, module := Between(function), edit=edit)
    report = compared(model, module, (X,))
    (finding,) = report.findings
    assert (report.exit_status, finding.stage, finding.verdict) == (1, "export", "wrong")
    assert set(finding.ops) <= ops
    assert all("test_export.py:" in line for line in finding.source) and finding.source
    assert isinstance(function, nn.Module) <= finding.source[0].startswith("module function, ")


def test_faults_in_a_row_are_told_apart(tmp_path):
    (source := tmp_path / "source.py").write_text(
        "import torch\nfrom torch import nn\n"
        "model = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.3)).eval()\ninputs = (torch.rand(2, 6, 4),)"
    )
    module = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.3))
    training = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    report = compared(exported(tmp_path, module, **training), source)
    assert [(each.nodes, each.source[0].split(":")[0]) for each in report.findings] == [
        (("/0/BatchNormalization",), "module 0, source.py"),
        (("/1/Dropout",), "module 1, source.py"),
    ]
    assert all("training mode" in each.notes[0] for each in report.findings)


def test_faults_in_branches_that_meet_are_told_apart(tmp_path):
    source = parsed(tmp_path / "source.onnx", "a = Tanh(x) b = Relu(x) y = Mul(a, b)")
    model = parsed(tmp_path / "model.onnx", "p = Sigmoid(x) q = Abs(x) y = Mul(p, q)")
    report = opvet.verify(model, source=source, out=tmp_path / "run")
    assert [each.ops for each in report.findings] == [("Sigmoid",), ("Abs",)]
    assert [each.elements for each in report.findings] == [1, 1]
    assert not any(each.private for each in report.findings)


def optimised(model, path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(model, options)


def halved(model, path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(model), min_positive_val=1e-7, keep_io_types=True), path)


@pytest.mark.parametrize(
    "convert",
    [
        None,
        halved,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (optimised, quantization.quantize_dynamic)),
    ],
)
def test_a_healthy_export_has_no_finding_and_a_fault_in_it_has_one(tmp_path, convert):
    module = Between(nn.Sequential(Block(), nn.Tanh()))
    for edit, ops in ((None, []), (becomes("Tanh", "Cos"), [("Cos",)])):
        model = exported(tmp_path, module, edit=edit)
        if convert:
            convert(model, model := tmp_path / "converted.onnx")
        report = compared(model, module, (X,))
        assert [each.ops for each in report.findings] == ops
        assert report.details["model"]["source"]["not_compared"] == {}


def test_weights_that_a_converter_clamped_are_no_fault_of_the_export(tmp_path):
    module = nn.LayerNorm(4)
    module.weight.data[1], module.bias.data[1] = 1e-30, -3e-31
    halved(exported(tmp_path, module), model := tmp_path / "half.onnx")
    assert not compared(model, module, (X,)).findings


@pytest.mark.slow
def test_a_pt2_file_is_compared_with_its_source(tmp_path):
    def model(scale):
        return Between(lambda x: x.clone().mul_(scale))

    torch.export.save(torch.export.export(model(2), (X,)), path := tmp_path / "model.pt2")
    assert opvet.verify(path, (X,), source=model(2), out=tmp_path / "run").ok
    (finding,) = opvet.verify(path, (X,), source=model(3), out=tmp_path / "run").findings
    assert (finding.stage, finding.ops[-1]) == ("export", "aten.mul_")


@pytest.mark.parametrize(
    "source",
    [lambda x: (x.relu(), x.tanh()), lambda x: F.dropout(x.relu(), training=True)],
    ids=["an output is missing", "the source is random"],
)
def test_what_could_not_be_compared_is_no_pass(tmp_path, source):
    report = opvet.verify(parsed(tmp_path / "m.onnx", "y = Relu(x)"), source=source, out=tmp_path / "run")
    assert (report.exit_status, report.findings) == (3, ())
    assert "could not be compared" in report.shortfall


@pytest.mark.parametrize(
    "body",
    [
        "q = Constant<value=int8[4] {1, 2, 3, 4}>() k = Constant<value=float {5}>() "
        "w = DequantizeLinear(q, k)",
        "q = Constant<value=int8[4] {-4, 2, -3, 1}>() w = Cast<to=1>(q)",
    ],
    ids=["a wrong scale", "other weights"],
)
def test_a_gross_error_beside_a_quantiser_is_no_pass(tmp_path, body):
    source = parsed(tmp_path / "source.onnx", "w = Constant<value=float[4] {1, 2, 3, 4}>() y = Mul(x, w)")
    model = parsed(tmp_path / "model.onnx", f"{body} y = Mul(x, w)")
    report = opvet.verify(model, (np.ones((2, 4), np.float32),), source=source, out=tmp_path / "run")
    assert report.exit_status == 1


def test_a_model_that_does_not_run_where_its_source_does_is_a_finding(tmp_path):
    module = Between(FAULTS["a range"][0])
    report = opvet.verify(
        exported(tmp_path, module), (torch.ones(2, 9, 4),), source=module, out=tmp_path / "r"
    )
    (finding,) = report.findings
    assert (report.exit_status, finding.ops, finding.symptom) == (1, ("Add",), "threw")
    assert (
        subprocess.run([sys.executable, report.folder / finding.repro], capture_output=True).returncode == 1
    )


def test_repair_takes_the_nodes_of_an_onnx_source(tmp_path, command):
    source = parsed(tmp_path / "source.onnx", "a = Relu(x) b = Softmax<axis=1>(a) y = Add(b, a)")
    model = parsed(tmp_path / "model.onnx", "p = Relu(x) q = Softmax<axis=0>(p) y = Add(q, p)")
    fixed = tmp_path / "fixed.onnx"
    status, output, _ = command("repair", model, "--source", source, "-o", fixed, "--out", tmp_path / "run")
    assert (status, "Rewrote" in output) == (0, True)
    (y,) = onnxruntime.InferenceSession(fixed).run(None, {"x": np.zeros((3, 4), np.float32)})
    assert y.tolist() == [[0.25] * 4] * 3


@pytest.mark.slow
@pytest.mark.parametrize("name, status", [("an axis", 0), ("a length", 1)])
def test_repair_exports_the_part_again_or_says_what_to_change(tmp_path, command, name, status):
    edit, body = {
        "an axis": (FAULTS["an axis"][1], "x.softmax(-1)"),
        "a length": (None, "x / int(x.shape[1])"),
    }[name]
    (source := tmp_path / "source.py").write_text(
        f"import torch\nclass Model(torch.nn.Module):\n    def forward(self, x):\n        return {body}\n"
        "model, inputs = Model(), (torch.randn(2, 6, 4),)"
    )
    module, fixed = runpy.run_path(source)["model"], tmp_path / "fixed.onnx"
    model = exported(tmp_path, module, edit=edit)
    ended, output, _ = command("repair", model, "--source", source, "-o", fixed, "--out", tmp_path / "run")
    assert (ended, fixed.exists(), "Use x.shape[n] as it is" in output) == (status, not status, bool(status))
    if not status:
        (y,) = onnxruntime.InferenceSession(fixed).run(None, {"x": np.zeros((1, 3, 4), np.float32)})
        assert y.tolist() == [[[0.25] * 4] * 3]


@pytest.mark.slow
def test_a_finding_is_replayed_compared_and_known(tmp_path, command):
    source = parsed(tmp_path / "source.onnx", "y = Softmax<axis=1>(x)")
    model = parsed(tmp_path / "model.onnx", "y = Softmax<axis=0>(x)")
    runs = {name: tmp_path / name for name in ("bad", "again", "good", "alone")}
    known = tmp_path / "known.toml"
    (finding,) = opvet.verify(model, source=source, out=runs["bad"], write_known=known).findings
    repro = subprocess.run([sys.executable, runs["bad"] / finding.repro], capture_output=True)
    assert repro.returncode == 1
    assert "source.onnx" in (runs["bad"] / finding.folder / "issue.md").read_text()
    (again,) = opvet.replay(runs["bad"], out=runs["again"]).findings
    assert (again.id, again.stage, again.source) == (finding.id, "export", finding.source)

    assert opvet.verify(source, source=source, out=runs["good"]).ok
    assert opvet.verify(model, out=runs["alone"]).ok
    for second, fate in (("again", "persisting"), ("good", "fixed"), ("alone", "unchecked")):
        assert f"1 {fate}" in command("diff", runs["bad"], runs[second])[1]

    assert opvet.verify(model, source=source, known=known, out=runs["good"]).ok
    other = parsed(tmp_path / "other.onnx", "y = Sigmoid(x)")
    assert opvet.verify(model, source=other, known=known, out=runs["good"]).exit_status == 1


@pytest.mark.slow
def test_a_sweep_blames_an_exporter_for_a_planted_fault(tmp_path):
    (planted := tmp_path / "neg_as_abs.py").write_text(NEG_AS_ABS)
    settings = {"backend": "torch_onnx:torchscript", "ops": "aten.neg", "dtypes": "float32", "cases": 8}
    assert opvet.sweep(**settings, out=tmp_path / "sound").ok
    report = opvet.sweep(**settings, preload=planted, out=tmp_path / "run")
    assert {(each.stage, each.ops) for each in report.findings} == {("export", ("aten.neg",))}
    stored = json.loads((report.folder / "report.json").read_text())
    assert stored["findings"][0]["stage"] == "export"


@pytest.mark.slow
def test_an_exporters_own_fault_gets_a_repro_that_exports(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(NEG_AS_ABS)  # the exporter's process takes no --preload
    model = exported(tmp_path, module := Between(torch.neg), edit=becomes("Neg", "Abs"))
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        report = opvet.verify(model, (X,), source=module, out=tmp_path / "run")
        (finding,) = report.findings
        assert (finding.ops, finding.elements, finding.private) == (("Abs",), 1, False)
        repro = [sys.executable, report.folder / finding.repro]
        assert subprocess.run(repro, capture_output=True).returncode == 1
    assert subprocess.run(repro, capture_output=True).returncode == 0
    assert opvet.replay(report.folder, out=tmp_path / "again").ok


@pytest.mark.slow
def test_opvet_checks_its_own_export(tmp_path):
    class Baked(nn.Module):
        def forward(self, x):
            return x.sin() if torch.onnx.is_in_onnx_export() else x.cos()

    report = opvet.verify(Baked(), (X,), backend="onnxruntime", out=tmp_path / "run")
    assert [(each.stage, each.ops) for each in report.findings] == [("export", ("Sin",))]
