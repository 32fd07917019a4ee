"""The judge's verdicts as the commands give them, on faults planted in real runtimes."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

RESULTS = """
import numpy as np, onnxruntime
run = onnxruntime.InferenceSession.run

def planted(self, names, feed, *args):
    x = next(iter(feed.values()))
    return [{} for y in run(self, names, feed, *args)]

onnxruntime.InferenceSession.run = planted
"""
KERNEL = """
import torch
library, stock = torch.library.Library("aten", "IMPL"), torch.library.get_kernel("aten::{0}", "CPU")

def planted(keys, *args):
    y = stock.call_boxed(keys, *args)
    return {1}

library.impl("{0}", planted, "CPU", with_keyset=True, allow_override=True)
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model(text, **inputs):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> g {text}'), "m.onnx")
    np.savez("in.npz", **inputs)
    return "m.onnx", "--inputs", "in.npz", "--out", "run"


def plant(source):
    Path("plant.py").write_text(source)
    return "--preload", "plant.py"


def findings():
    return json.loads(Path("run/report.json").read_text())["findings"]


def uniform(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def test_garbage_beside_a_mask_is_found(command):
    mask = np.where(np.arange(8) > 4, np.finfo("f").min, 0).astype("f")
    given = model("(float[6, 8] s, float[8] m) => (float[6, 8] y) {y = Add(s, m)}", s=uniform(6, 8), m=mask)
    assert command("verify", *given, "--strict")[0] == 0
    assert command("verify", *given, *plant(RESULTS.format("np.where(y > -1e3, y * 0 + 55, y)")))[0] == 1


def test_a_long_mean_that_is_low_is_found_and_not_called_repaired(command):
    text = "(float[1, 1, 1000, 1100] x) => (float[1, 1, 1, 1] y) {y = GlobalAveragePool(x)}"
    given = model(text, x=uniform(1, 1, 1000, 1100))
    assert command("verify", *given)[0] == 0
    fault = plant(RESULTS.format("y * np.float32(0.9 if x.size > 1e6 else 1)"))
    assert command("repair", *given, "-o", "fixed.onnx", "--time", "5", *fault)[0] == 1
    assert [finding["verdict"] for finding in findings()] == ["wrong"]


@pytest.mark.slow
def test_a_control_shows_that_a_near_error_is_no_rounding(command):
    """The last term is too small to matter here, and is dropped whatever its size."""
    x = uniform(4, 64)
    x[:, -1] = 5e-4
    given = model(
        "(float[4, 64] x) => (float[4] y) {a = Constant<value_ints=[1]>() y = ReduceSum<keepdims=0>(x, a)}",
        x=x,
    )
    drops = "y - x[:, -1] if x.shape == (4, 64) and y.shape == (4,) else y"
    assert command("verify", *given, *plant(RESULTS.format(drops)))[0] == 1
    loses_digits = "y + np.float32(5e-4) * (x % 1).any() if y.shape == (4,) else y"
    assert command("verify", *given, *plant(RESULTS.format(loses_digits)))[0] == 0
    assert {finding["verdict"] for finding in findings()} == {"imprecise"}


@pytest.mark.slow
def test_a_control_shows_that_an_epsilon_is_ignored(command):
    """Beside a variance near 1, leaving it out changes only the sixth digit."""
    text = """(float[4, 3, 8] x) => (float[4, 3, 8] y) <float[3] s = {1, 2, 3}, float[3] b = {0, 0, 0}> {
        y = InstanceNormalization(x, s, b) }"""
    given = model(text, x=uniform(4, 3, 8) * 2)
    assert command("verify", *given, "--strict")[0] == 0
    variance = "x.var(-1, keepdims=True)"
    without = f"y * np.sqrt(({variance} + np.float32(1e-5)) / {variance}) if x.shape == (4, 3, 8) else y"
    status, out, _ = command("verify", *given, *plant(RESULTS.format(without)))
    assert status == 1, out


def test_a_half_product_is_repaired_by_a_rewrite_that_rounds_once_more(command):
    a, b = (uniform(*shape).astype(np.float16) - 0.5 for shape in ((8, 64), (64, 8)))
    given = model("(float16[8, 64] a, float16[64, 8] b) => (float16[8, 8] y) {y = MatMul(a, b)}", a=a, b=b)
    long = "any(each.shape == (8, 64) for each in feed.values()) and b'Slice' not in m and b'Split' not in m"
    source = RESULTS.format(f"y * 2 if y.shape == (8, 8) and b'\\x06MatMul' in m and {long} else y")
    source = source.replace(
        "    x = ", "    m = self._model_bytes or open(self._model_path, 'rb').read()\n    x = "
    )
    status, out, _ = command("repair", *given, "-o", "fixed.onnx", *plant(source))
    assert status == 0, out


def test_a_broken_convention_is_a_finding_that_says_so(command):
    given = model("(float[8] x) => (int32[8] y) {y = Cast<to=6>(x)}", x=uniform(8) * 9)
    assert command("verify", *given)[0] == 0
    rounds = "np.rint(x).astype(y.dtype) if y.dtype.kind == 'i' else y"
    status, out, _ = command("verify", *given, *plant(RESULTS.format(rounds)))
    assert status == 1 and "convention" in out


def test_the_repro_of_a_bias_measures_the_scale(tmp_path):
    import torch
    from judging import judged, normal

    from opvet._dialects.literals import Attachments
    from opvet._report.repro.comparison import of_values

    def softmax(x):
        return (x * 2).softmax(-1)

    x = normal(8, 64).bfloat16()
    faulty = (softmax(x.float()) * 1.02).bfloat16()
    mismatch = judged(softmax, (x,), lambda x: faulty).mismatch
    assert mismatch.bias
    attachments = Attachments()
    lines = of_values(mismatch, attachments)
    for result, is_wrong in ((faulty, True), (softmax(x), False), (softmax(x) * torch.nan, True)):
        scope = {"np": np, "actual": result.float().numpy(), "data": attachments.arrays}
        exec("\n".join([*lines.expectation, *lines.test]), scope)
        assert scope["wrong"] is is_wrong


@pytest.mark.slow
def test_a_gradient_of_zeros_is_found_while_watching():
    Path("train.py").write_text(
        "import torch\n"
        "torch.manual_seed(0)\n"
        "table = torch.nn.Embedding(3, 8).bfloat16()\n"
        "table(torch.arange(6000) % 3).backward(torch.randn(6000, 8).bfloat16())\n"
    )
    watch = [sys.executable, "-m", "opvet", "watch", "--out", "run"]
    assert subprocess.run([*watch, "train.py"], capture_output=True).returncode == 0
    fault = plant(KERNEL.format("embedding_dense_backward", "y * 0"))
    assert subprocess.run([*watch, *fault, "train.py"], capture_output=True).returncode == 1
    assert [finding["verdict"] for finding in findings()] == ["wrong"]


def test_a_fused_quantiser_that_is_a_step_low_throughout_is_only_imprecise(command):
    text = """(float[64, 2] x) => (float[64, 2] y) <float s = {0.004}, uint8 z = {0}>
        {p = Softmax(x) q = QuantizeLinear(p, s, z) y = DequantizeLinear(q, s, z)}"""
    given = model(text, x=uniform(64, 2) * 3)
    low = (
        "y - np.float32({}) if b'Softmax' in (b := self._model_bytes or open(self._model_path, 'rb').read())"
    )
    low += " and b'Dequantize' in b and b'Quantize' in b else y"
    source = RESULTS.replace("[{} for", "[change(self, y) for") + f"change = lambda self, y: {low}"
    status, out, _ = command("verify", *given, *plant(source.format(0.004)))
    assert status == 0, out
    assert command("verify", *given, *plant(source.format(0.012)))[0] == 1
