"""A user says what a custom operator computes, and opvet checks it like any other."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from docs.pages import examples

import opvet
from opvet._dialects import Tag, Trait, dialect, operator_of
from opvet._dialects.onnx.kernels import registry
from opvet._program import Node, Program, Ref, Tensor

(DOCUMENTED,) = (each.text for each in examples("docs/extending.md") if "register_operator" in each.text)
GRAPH = """
<ir_version: 8, opset_import: ["" : 18, "com.microsoft" : 1]>
model (float[2, 8] x) => (float[2, 8] y) { t = com.microsoft.ScaledSiLU<alpha = 1.5>(x) y = Neg(t) }
"""
LIBRARY = """
import torch

@torch.library.custom_op("mylib::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor + (x.shape[-1] > 4)  # wrong for wide rows
"""
MODEL = """
import torch
import mylib

def model(x):
    return torch.ops.mylib.scale(x.relu(), 3.0).neg()

inputs = (torch.linspace(-1, 1, 16).reshape(2, 8),)
"""


def scaled_silu(x, alpha=1.0):
    return alpha * x / (1 + np.exp(-alpha * x))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(GRAPH), "model.onnx")
    for name, text in {"operators.py": DOCUMENTED, "mylib.py": LIBRARY, "model.py": MODEL}.items():
        Path(name).write_text(text)


def run(*arguments):
    """In a new process, since PyTorch never forgets an operator."""
    done = subprocess.run([sys.executable, "-m", "opvet", *arguments], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def report_in(name):
    return json.loads(Path(name, "report.json").read_text())


def test_an_onnx_operator_is_judged_only_once_it_is_registered():
    assert opvet.verify("model.onnx").exit_status == 3
    opvet.register_operator("ScaledSiLU", scaled_silu, domain="com.microsoft")
    report = opvet.verify("model.onnx")
    assert report.ok and "ScaledSiLU" in report.checked_ops


def test_a_kernel_that_differs_from_its_meaning_is_found_and_replayed():
    opvet.register_operator("ScaledSiLU", lambda x, **_: scaled_silu(x), domain="com.microsoft")
    (finding,) = opvet.verify("model.onnx", out="run").findings
    assert (finding.verdict, list(finding.ops)) == ("wrong", ["ScaledSiLU"])
    assert opvet.replay("run").exit_status == 1
    opvet.register_operator("ScaledSiLU", scaled_silu, domain="com.microsoft")
    assert opvet.replay("run").ok


def test_a_lambda_reaches_the_processes_of_a_sweep():
    opvet.register_operator("ScaledSiLU", lambda x, alpha=1.0: -x, domain="com.microsoft")
    report = opvet.sweep(like="model.onnx", ops="ScaledSiLU", dtypes="float32", cases=3, jobs=2)
    assert {op for finding in report.findings for op in finding.ops} == {"ScaledSiLU"}


def test_the_documented_file_serves_an_onnx_model():
    status, said = run("verify", "model.onnx", "--operators", "operators.py")
    assert status == 0, said


@pytest.mark.slow
def test_a_faulty_pytorch_kernel_is_located_shrunk_and_replayed():
    given = ("--operators", "operators.py", "--preload", "mylib.py")
    status, said = run("verify", "model.py", *given, "--out", "run")
    assert status == 1, said
    (finding,) = report_in("run")["findings"]
    assert (finding["ops"], finding["elements"]) == (["mylib.scale"], 5)
    assert subprocess.run([sys.executable, Path("run", finding["repro"])], check=False).returncode == 1
    assert run("replay", "run", *given)[0] == 1
    status, said = run("replay", "run")
    assert status == 2 and "--operators" in said
    status, said = run("replay", "run", *given[:2], "--out", "bare")
    assert (status, report_in("bare")["counts"]["unsupported"]) == (3, 1), said


@pytest.mark.slow
def test_a_pytorch_operator_reaches_the_processes_of_a_sweep():
    given = ("--operators", "operators.py", "--preload", "mylib.py", "--ops", "mylib.scale", "--out", "run")
    status, said = run("sweep", "--like", "model.py", *given, "--cases", "2", "--jobs", "2")
    assert status == 1, said
    assert {op for finding in report_in("run")["findings"] for op in finding["ops"]} == {"mylib.scale"}


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "no such file"), ("1 / 0", "ZeroDivisionError"), ("", "registers nothing")]
)
def test_a_bad_file_is_bad_usage(command, text, cause):
    if text is not None:
        Path("bad.py").write_text(text)
    status, _, said = command("verify", "model.onnx", "--operators", "bad.py")
    assert status == 2 and cause in said


@pytest.mark.parametrize(
    ("name", "domain"), [("aten::add", None), ("Add", ""), ("Scale", None), ("my.Scale", "my")]
)
def test_a_standard_operator_or_a_bad_name_is_refused(name, domain):
    with pytest.raises(opvet.UsageError):
        opvet.register_operator(name, abs, domain=domain)


def test_the_registry_takes_entries_of_other_domains(monkeypatch):
    monkeypatch.setitem(registry._OTHER_DOMAINS, "vendor", {})
    registry.kernel("Neg", Trait.APPROXIMATED, domain="vendor", elementwise=True)(lambda call, x: 2 * x)
    node = Node("Neg", {"input0": Ref("x")}, ("y",), "vendor")
    program = Program("onnx", {"x": Tensor.of(np.float16([1, 2]))}, (node,), ("y",), {"": 18, "vendor": 1})
    result = dialect("onnx").evaluate(program).values["y"]
    assert (result.data.tolist(), result.dtype) == ([2, 4], "float16")
    assert operator_of(node).tags == Tag.ELEMENTWISE and Trait.APPROXIMATED in dialect("onnx").traits(node)
