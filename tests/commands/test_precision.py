"""The precision stage: half types that ruin a model, their findings, and their repair."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import opvet

RANDOM = np.random.default_rng(0)
NORMAL = RANDOM.normal(size=(4, 16))
NORM = "[square] s = Mul(x, x) [mean] v = ReduceMean<axes=[-1]>(s) r = Sqrt(v) y = Div(x, r)"


slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(body, x, dtype="float16", name="model.onnx", outputs="y", **constants):
    kind = {"float32": "float"}.get(dtype, dtype)
    results = ", ".join(f"{kind}[N, M{each}] {each}" for each in outputs)
    text = f'<ir_version: 9, opset_import: ["": 17]> g ({kind}[N, 16] x) => ({results}) {{ {body} }}'
    model = onnx.parser.parse_model(text)
    for key, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value, dtype), key))
    onnx.save(model, name)
    np.savez("in.npz", x=x.astype(dtype))
    return name


def report():
    return json.loads(Path("run/report.json").read_text())


def run(model, x):
    return onnxruntime.InferenceSession(model).run(None, {"x": x})


def only_finding(model, *inputs, **options):
    found = opvet.verify(model, tuple(inputs), out="run", **options)
    (finding,) = found.findings
    assert (found.exit_status, finding.stage, finding.verdict) == (1, "precision", "wrong")
    return finding


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True))


def variance_by_moments(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


def masked_softmax(x):
    hidden = (x[:1] > 1).to(x.dtype)
    return (x + hidden * torch.tensor([-1e9]).to(x.dtype)).softmax(-1)


def rotary(x):
    return x[:, :1] * torch.arange(3000, 3016).to(x.dtype).cos()


def stored_infinity(x, infinity=torch.tensor([-torch.inf]).half()):  # noqa: B008
    return (x + (x[:1] > 1).to(x.dtype) * infinity).softmax(-1)


def in_place(x):
    y = x.float()
    y.mul_(2)
    return rms_norm(x.clone().mul_(800)) + y


def one_large_token(x):
    return rms_norm(torch.cat([x] * 64 + [x[:1] * 800]))


@pytest.mark.parametrize(
    "model, values, dtype, op, words",
    [
        (rms_norm, NORMAL * 800, torch.float16, "pow", "does not fit in float16, which ends at 65,504"),
        slow(rms_norm, NORMAL * 1e-4, torch.float16, "pow", "underflow"),
        (variance_by_moments, NORMAL + 100, torch.float16, "sub", "cancellation"),
        (masked_softmax, NORMAL, torch.float16, "to", "overflow: a value of -1e+09"),
        slow(stored_infinity, NORMAL, torch.float16, "mul", "infinite constant"),
        slow(rotary, NORMAL, torch.bfloat16, "cos", "bfloat16 has steps of 16"),
        slow(in_place, NORMAL, torch.float16, "pow", "overflow"),
        slow(one_large_token, NORMAL, torch.float16, "pow", "overflow"),
        slow(lambda x: x.exp() / x.exp().sum(-1, keepdim=True), NORMAL * 60, torch.float32, "exp", "float32"),
    ],
)
def test_a_ruined_output_gives_one_finding_where_it_begins(model, values, dtype, op, words):
    finding = only_finding(model, torch.tensor(values).to(dtype))
    assert words in finding.pattern and all(op in node for node in finding.nodes), finding
    assert finding.shrunk and finding.elements <= 16


def padded_attention(x):
    hidden = torch.ones(4, 4).triu().bool()  # its first row is all masked
    return (x @ x.T / 16 + torch.zeros(4, 4).to(x.dtype).masked_fill(hidden, -6e4)).softmax(-1) @ x


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_ordinary_rounding_masks_and_near_ties_are_a_figure_and_no_finding(dtype):
    def model(x):
        unfelt = (x + torch.where(x > 1, -1e9, 0).to(x.dtype)).softmax(-1)
        return rms_norm(x), unfelt, (x * 1e-3 + 1).argmax(-1), padded_attention(x), x.view(torch.int16) >> 15

    found = opvet.verify(model, (torch.tensor(NORMAL).to(dtype),), out="run")
    assert found.ok and not found.findings and not report()["model"]["precision"]["avoided"]
    assert any(line.startswith(f"Rounding to {str(dtype)[6:]}") for line in found.summary)


def test_a_float32_model_is_not_run_again(monkeypatch):
    monkeypatch.setattr("opvet._commands.verify.precision.Study", None)
    assert opvet.verify(saved(NORM, NORMAL * 800, "float32"), "in.npz", out="run").ok
    assert report()["model"]["precision"] is None


@pytest.mark.slow
def test_two_causes_give_two_findings():
    def model(x):
        return rms_norm(x * 800), variance_by_moments(x + 100)

    found = opvet.verify(model, (torch.tensor(NORMAL).half(),), out="run")
    assert sorted(each.pattern.partition(":")[0] for each in found.findings) == ["cancellation", "overflow"]


@pytest.mark.slow
def test_a_later_call_that_overflows_is_found_and_repaired(command):
    model = saved(NORM, NORMAL, outputs="yv")
    np.savez("large.npz", x=(NORMAL * 800).astype("float16"))
    given = (model, "--inputs", "in.npz", "--inputs", "large.npz", "--out", "run")
    assert command("verify", *given)[0] == 1 and "in call 2" in report()["findings"][0]["notes"][0]
    assert command("repair", *given, "-o", "fixed.onnx")[0] == 0


def test_a_backend_that_computes_wider_gets_a_note(command):
    long = (
        f"{NORM.replace('y =', 't0 =')} {' '.join(f't{n + 1} = Sin(t{n})' for n in range(16))} y = Neg(t16)"
    )
    status, out, _ = command("verify", saved(long, NORMAL * 800), "--inputs", "in.npz", "--out", "run")
    assert status == 0 and "only because the backend computes wider than float16" in out.splitlines()[0], out
    assert report()["model"]["overflow"]["node"] == "square"


@pytest.fixture
def narrowing(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("narrowing_adapter.py"), tmp_path)
    (record := tmp_path / "narrowing-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: narrowing\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[opvet.backends]\nnarrowing = narrowing_adapter\n")
    monkeypatch.syspath_prepend(tmp_path)
    body = "[square] s = Mul(x, x) v = MatMul(s, w) r = Sqrt(v) y = Div(x, r)"
    return saved(body, NORMAL * 800, "float32", w=np.full((16, 1), 1 / 16))


def test_nodes_that_overflow_alone_are_not_accused_where_the_backend_fuses_them(narrowing):
    found = opvet.verify(narrowing, "in.npz", backend="narrowing", options={"fuse": "yes"}, out="run")
    assert found.ok and not found.findings and "fragile at square" in " ".join(found.notes)


@pytest.mark.slow
def test_an_overflow_by_the_backends_own_setting_is_a_precision_finding_with_its_switch(narrowing, command):
    found = opvet.verify(narrowing, "in.npz", backend="narrowing", out="run")
    (finding,) = found.findings
    assert (finding.stage, finding.nodes, finding.switch) == ("precision", ("square",), {"hint": "f32"})
    assert command("replay", "run", "--option", "hint=f32", "--out", "again")[0] == 0
    assert command("repair", narrowing, "--inputs", "in.npz", "-b", "narrowing", "-o", "fixed.onnx")[0] == 1


def test_a_finding_has_a_repro_and_works_with_replay_diff_and_known_failures(command):
    model = saved(NORM, NORMAL * 800, outputs="yv")
    verify = ("verify", model, "--inputs", "in.npz")
    assert command(*verify, "--out", "run", "--write-known", "known.toml")[0] in (0, 1)
    (finding,) = report()["findings"]
    assert (finding["ops"], finding["nodes"], finding["elements"]) == (["Mul"], ["square"], 1)
    assert (
        subprocess.run([sys.executable, Path("run", finding["repro"])], capture_output=True).returncode == 1
    )
    assert command("replay", "run", "--out", "again")[0] == 1
    assert 'stage = "precision"' in Path("known.toml").read_text()
    assert command(*verify, "--known", "known.toml", "--out", "known")[0] == 0
    Path("known.toml").write_text(Path("known.toml").read_text().replace('stage = "precision"', ""))
    assert command(*verify, "--known", "known.toml", "--out", "second")[0] == 1
    assert "1 persisting" in command("diff", "run", "second")[1]
    saved(NORM, NORMAL, outputs="yv")
    assert command(*verify, "--out", "small")[0] == 0
    assert "1 fixed" in command("diff", "run", "small")[1]


def test_repair_widens_only_the_nodes_that_overflow(command):
    x = NORMAL * 800
    body = f"a = Neg(x) {NORM.replace('(x', '(a').replace('x)', 'a)')} z = Add(r, r)"
    status, out, _ = command(
        "repair", saved(body, x, outputs="yz"), "--inputs", "in.npz", "-o", "fixed.onnx", "--out", "run"
    )
    done = report()["repair"]["precision"]
    assert status == 0 and done["nodes"] == ["square", "mean"] and done["unseen"]["error"] < 0.01, out
    assert "Size:" in out and "Latency:" in out
    onnx.checker.check_model("fixed.onnx", full_check=True)
    assert (
        opvet.verify("fixed.onnx", "in.npz", out="run").ok and not report()["model"]["precision"]["avoided"]
    )
    expected = -x / np.sqrt((x * x).mean(-1, keepdims=True))
    np.testing.assert_allclose(run("fixed.onnx", x.astype("float16"))[0], expected, atol=0.01)


def test_a_clamped_constant_is_found_with_the_source_and_restored(command):
    source = saved("[gain] y = Mul(x, c)", NORMAL / 4, "float32", "source.onnx", c=30000)
    model = saved("[gain] y = Mul(x, c)", NORMAL / 4, c=10000)
    given = (model, "--inputs", "in.npz", "--out", "run")
    assert command("verify", *given)[0] == 0
    assert command("verify", *given, "--source", source)[0] == 1
    (finding,) = report()["findings"]
    assert (finding["stage"], finding["nodes"]) == ("precision", ["gain"])
    assert "30,000 in the source, and 10,000 in float16" in finding["pattern"]
    assert command("replay", "run", "--out", "again")[0] == 1
    assert command("repair", *given, "--source", source, "-o", "fixed.onnx")[0] == 0
    assert run("fixed.onnx", np.ones((1, 16), "float16"))[0].max() == 30000


@pytest.mark.slow
def test_repair_widens_an_exported_pytorch_model(command):
    class Norm(torch.nn.Module):
        def forward(self, x):
            return rms_norm(x)

    x = torch.tensor(NORMAL * 800).half()
    torch.export.save(torch.export.export(Norm(), (x,)), "model.pt2")
    status, out, _ = command("repair", "model.pt2", "-o", "fixed.pt2", "--out", "run")
    assert status == 0 and len(report()["repair"]["precision"]["nodes"]) == 2, out
    torch.testing.assert_close(
        torch.export.load("fixed.pt2").module()(x), rms_norm(x.float()).half(), atol=0.01, rtol=0
    )
