"""The precision stage on quantised models: the cosine, the ranking with its reasons, and the repair."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization

import opvet

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(8, 32)).astype("float32")
WEIGHTS = {name: (RANDOM.normal(size=(32, 32)) / 6).astype("float32") for name in ("u", "w")}
LAYERS = "[first] a = MatMul(x, u) b = Relu(a) [second] y = MatMul(b, w)"
# Unsigned weights, since ONNX Runtime's kernel for signed ones saturates on some CPUs.
UNSIGNED = {"weight_type": quantization.QuantType.QUInt8}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(body, name="model.onnx", **constants):
    text = f'<ir_version: 9, opset_import: ["": 17]> g (float[8, 32] x) => (float[8, 32] y) {{ {body} }}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, key) for key, x in constants.items())
    onnx.save(model, name)
    return name


def statically(source, calibration, **options):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": calibration}])

        def get_next(self):
            return next(self.batches, None)

    options |= {"activation_type": quantization.QuantType.QUInt8, **UNSIGNED}
    quantization.quantize_static(source, "model.onnx", Reader(), **options)
    return "model.onnx"


def verified(model, x=X, **options):
    found = opvet.verify(model, x if x is None else {"x": x}, out="run", **options)
    return found, json.loads(Path("run/report.json").read_text())["model"]["precision"]


def cosine(model, source, x=X):
    one, other = (
        onnxruntime.InferenceSession(each).run(None, {"x": x})[0].ravel() for each in (model, source)
    )
    return one @ other / np.linalg.norm(one) / np.linalg.norm(other)


def repaired(command, model, x, *options):
    np.savez("in.npz", x=x)
    status, out, _ = command(
        "repair", model, "--inputs", "in.npz", "-o", "fixed.onnx", "--out", "run", *options
    )
    assert status == 0, out
    onnx.checker.check_model("fixed.onnx", full_check=True)
    return json.loads(Path("run/report.json").read_text())["repair"]["precision"]


def pair(name, value, result):
    quantise = f"[{name}] {name}q = QuantizeLinear({value}, {name}s, z)"
    return f"{quantise} {result} = DequantizeLinear({name}q, {name}s, z)"


def three_quantisers(middle, scale, **constants):
    body = f"{pair('one', 'x', 'a')} {middle} {pair('two', 'b', 'c')} d = Tanh(c) {pair('three', 'd', 'y')}"
    scales = {"ones": np.float32(0.03), "twos": np.float32(scale), "threes": np.float32(0.008)}
    return saved(body, z=np.int8(0), **scales, **constants)


OUTLIER = np.float32([300, *[1] * 31])
MASK = np.float32([-1e9, *[0] * 31])


@pytest.mark.parametrize(
    "middle, scale, constant, cause, words",
    [
        ("b = Mul(a, k)", 0.0002, np.float32([0.02, 0.5] * 16), "saturated range", "range ends at"),
        ("b = Mul(a, k)", 5, OUTLIER, "outlier channel", "index 0 of axis 1"),
        ("b = Add(a, k)", 1e9 / 127, MASK, "mask", "a mask was among the calibrated values"),
        ("b = Mul(a, k)", 4, np.float32(0.9), "unused range", "the int8 range reaches 512"),
    ],
)
def test_the_quantiser_at_fault_ranks_first_with_its_reason(middle, scale, constant, cause, words):
    found, section = verified(three_quantisers(middle, scale, k=constant))
    (finding,) = found.findings
    assert (finding.stage, finding.verdict, finding.nodes) == ("precision", "wrong", ("two",))
    assert words in finding.pattern and finding.elements <= 4
    first = section["ranking"][0]
    assert (first["node"], first["cause"]) == ("two", cause) and first["cosine_regained"] > 0.99
    assert words in Path("run/report.html").read_text().partition('id="quantisers"')[2]


def test_the_verdict_follows_the_cosine_the_option_and_whose_inputs_they_are(command):
    model = three_quantisers("b = Neg(a)", 0.7)
    found, section = verified(model)
    assert 0.9 < section["outputs"][0]["cosine"] < 0.99
    assert found.ok and [finding.verdict for finding in found.findings] == ["imprecise"]
    assert not verified(model, min_cosine=0.9)[0].findings
    assert verified(model, min_cosine=0.99)[0].exit_status == 1
    assert [each.verdict for each in verified(model, None, min_cosine=0.99)[0].findings] == ["imprecise"]
    assert command("verify", model, "--min-cosine", "99")[0] == 2


@pytest.mark.parametrize("form", list(quantization.QuantFormat))
@pytest.mark.slow
def test_a_relu_that_the_quantiser_took_over_is_no_loss_and_comes_back_in_a_repair(form, command):
    source = saved(LAYERS, "source.onnx", **WEIGHTS)
    model = statically(source, X, quant_format=form)
    assert "Relu" not in [node.op_type for node in onnx.load(model).graph.node]
    for options in ({}, {"source": source}):
        found, section = verified(model, **options)
        assert found.ok and not found.findings and section["outputs"][0]["cosine"] > 0.999
    statically(source, X * 100, quant_format=form)
    assert cosine(model, source) < 0.9
    repaired(command, model, X)
    assert cosine("fixed.onnx", source) > 0.99


@pytest.mark.slow
def test_an_outlier_in_a_dynamically_quantised_model_is_named_and_repaired(command):
    weights = {**WEIGHTS, "u": WEIGHTS["u"] * (OUTLIER == 1)[:, None]}
    source, x = saved(LAYERS, "source.onnx", **weights), X * OUTLIER * np.float32([2, *[1] * 31])
    quantization.quantize_dynamic(source, "model.onnx", **UNSIGNED)
    found, section = verified("model.onnx", x)
    assert found.exit_status == 1 and section["ranking"][0]["cause"] == "outlier channel"
    assert len(repaired(command, "model.onnx", x)["nodes"]) == 1
    assert cosine("fixed.onnx", source, x) > 0.99


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_ruined_weights_need_the_source_and_get_its_values_back(dynamic, command):
    weights, x = {**WEIGHTS, "u": WEIGHTS["u"] * OUTLIER[:, None]}, X * (OUTLIER == 1)
    source = saved(LAYERS, "source.onnx", **weights)
    quantization.quantize_dynamic(source, "model.onnx", **UNSIGNED) if dynamic else statically(source, x)
    found, section = verified("model.onnx", x, source=source)
    (finding,) = found.findings
    assert finding.stage == "precision" and section["ranking"][0]["cause"] == "outlier channel"
    repaired(command, "model.onnx", x, "--source", source)
    assert cosine("fixed.onnx", source, x) > 0.99
    assert "u_quantized" not in [tensor.name for tensor in onnx.load("fixed.onnx").graph.initializer]


def test_int8_says_what_quantisation_loses_before_the_drivers_figures(command):
    np.savez("in.npz", x=X)
    _, out, _ = command("verify", saved(LAYERS, **WEIGHTS), "--inputs", "in.npz", "--int8")
    assert "against the source, output y has a cosine of 0.999" in " ".join(out.split()).partition("RMS")[0]


@pytest.mark.slow
def test_a_fake_quantiser_in_pytorch_is_ranked_too():
    def model(x):
        fine = torch.fake_quantize_per_tensor_affine(x, 0.03, 0, -128, 127)
        return torch.fake_quantize_per_tensor_affine(fine * 2, 8.0, 0, -128, 127)

    (finding,) = opvet.verify(model, (torch.tensor(X),), out="run").findings
    assert finding.stage == "precision" and len(finding.nodes) == 1 and "unused range" in finding.pattern
