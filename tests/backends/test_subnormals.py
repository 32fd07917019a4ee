"""A device that flushes subnormal numbers is probed and not accused. A kernel that does so alone is."""

import json

import numpy as np
import planted
import pytest
import torch

import opvet
from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._commands.backends.conformance import claims
from opvet._dialects.aten.record import record
from opvet._judge import Verdict
from opvet._program import Node, Program, Ref, Tensor

FLUSHING_CPU = "import torch\ntorch.set_num_threads(1)\nassert torch.set_flush_denormal(True)\n"
# The kernel of `exp2` leaves the processor in the mode that flushes.
LEAKING_KERNEL = """
import torch
library = torch.library.Library("aten", "IMPL")
library.impl("exp2", lambda x: (torch.set_flush_denormal(True), torch.pow(2, x))[1], "CPU")
"""
# Flushes the float16 inputs and results of each model that has one of OPERATORS. Its Sqrt is also faulty.
FLUSHING_HALVES = """
import numpy as np, onnx, onnxruntime

Session = onnxruntime.InferenceSession
create, stock = Session.__init__, Session.run

def flushed(x):
    return np.where(abs(x) < 2.0**-14, x * 0, x) if x.dtype == np.float16 else x

def init(self, model, *rest, **named):
    self.operators = {node.op_type for node in onnx.load_from_string(model).graph.node}
    create(self, model, *rest, **named)

def run(self, names, feeds, *rest):
    if not self.operators & set(OPERATORS.split()):
        return stock(self, names, feeds, *rest)
    results = stock(self, names, {name: flushed(x) for name, x in feeds.items()}, *rest)
    return [flushed(y) + y.dtype.type("Sqrt" in self.operators) * (y > 1) for y in results]

Session.__init__, Session.run = init, run
"""
X = torch.tensor([1e-39, -3e-39, 0.5, 2e-39, -2.0, 3.0])
HALVES = np.float16([3e-5, 1e-5, 0.5, 2e-5, 2, 3])


def start(backend, folder, text):
    (folder / "device.py").write_text(text)
    return Checker(Worker(BackendSpec.parse(backend, preloads=[folder / "device.py"])))


def onnx_case(op, values=HALVES):
    node = Node(op, {"A": Ref("x"), "B": Ref("w")} if op in ("Mul", "Add") else {"X": Ref("x")}, ("y",))
    node = Node(op, {"input": Ref("x")}, ("y",)) if op == "Log" else node
    inputs = {"x": values, "w": np.full_like(values, 1000 if op == "Mul" else 0)}
    return Program("onnx", {name: Tensor.of(inputs[name]) for name in node.reads}, (node,), ("y",), {"": 21})


@pytest.mark.slow
def test_a_flushing_cpu_passes_and_its_real_faults_do_not(tmp_path):
    cases = {
        "a large factor": (lambda x: x * 1e30, X),
        "a pole": (torch.log, X.abs()),
        "a comparison": (lambda x: x > 0, X),
        "a copy, which keeps them": (lambda x: x.flip(0), X),
        "on the way": (lambda x: x * 1e-20 * 1e-20 * 1e30, X),
        "a sum": (lambda x: x.repeat(99).abs().sum(), X[:2]),
        "a shape": (torch.nonzero, X),
        "doubles": (lambda x: x * 1e300, X.double() * 1e-271),
        "backward": (lambda x: torch.autograd.grad(x.log().sum(), x), X.abs().requires_grad_()),
    }
    with start("torch", tmp_path, FLUSHING_CPU + planted.source("mixed_dtype_bits")) as checker:
        outcomes = {name: checker.check(record(call, [x]).program) for name, (call, x) in cases.items()}
        faulty = checker.check(record(torch.mul, [X, torch.arange(6, dtype=torch.int32)]).program)
    assert {name: each.reason for name, each in outcomes.items() if each.verdict is not Verdict.OK} == {}
    assert outcomes["a large factor"].precision.flushed == ("float32",)
    assert faulty.verdict is Verdict.WRONG


@pytest.mark.slow
def test_a_kernel_that_leaves_the_processor_flushing_is_at_fault(tmp_path):
    with start("torch", tmp_path, LEAKING_KERNEL) as checker:
        assert checker.check(record(torch.log, [X.abs()]).program).verdict is Verdict.OK
        checker.check(record(torch.exp2, [X]).program)
        assert checker.check(record(lambda x: x * 1e30, [X]).program).verdict is Verdict.WRONG


def test_a_device_that_flushes_half_precision_passes_but_for_its_faulty_kernel(tmp_path):
    with start("onnxruntime", tmp_path, f"OPERATORS = 'Add Sub Mul Log Sqrt'{FLUSHING_HALVES}") as checker:
        outcomes = [checker.check(onnx_case(op)) for op in ("Mul", "Add", "Log", "Sqrt")]
        assert [result.subject for result in claims.subnormals(checker)] == ["flushed to 0 in float16"]
    assert [outcome.verdict for outcome in outcomes] == [*[Verdict.OK] * 3, Verdict.WRONG]
    assert outcomes[0].precision.flushed == ("float16",)
    assert outcomes[-1].mismatch.bad.tolist() == (HALVES > 1).tolist()


@pytest.mark.parametrize("operators", ["Mul", "Add Sub", "Log"])
def test_a_kernel_that_flushes_alone_gets_no_room(tmp_path, operators):
    with start("onnxruntime", tmp_path, f"OPERATORS = {operators!r}{FLUSHING_HALVES}") as checker:
        outcome = checker.check(onnx_case(operators.split()[0]))
    assert outcome.verdict.faulty and not outcome.precision.flushed


@pytest.mark.slow
def test_verify_passes_a_flushing_device_and_says_that_it_flushes(tmp_path):
    (tmp_path / "device.py").write_text(FLUSHING_CPU)
    (tmp_path / "model.py").write_text(
        f"import torch\nmodel = lambda x: (x * 1e30).tanh() * 1e8\ninputs = torch.tensor({X.tolist()})\n"
    )
    report = opvet.verify(tmp_path / "model.py", preload=tmp_path / "device.py", out=tmp_path / "out")
    assert (
        report.exit_status == 0 and "flushes subnormal float32" in (tmp_path / "out/report.html").read_text()
    )
    assert json.loads((tmp_path / "out/report.json").read_text())["backend"]["precision"] == [
        "float32 as 0 where subnormal"
    ]
