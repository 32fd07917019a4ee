"""Later calls of PyTorch models: state that they keep, `more_inputs`, and what a compiler must tell apart."""

import subprocess
import sys

import pytest
import torch

import opvet

STATEFUL = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("last", torch.ones(3))
        self.plain, self.calls = torch.ones(3), 0

    def forward(self, x, scale=1.0):
        self.calls += 1
        self.total.add_(x.mul_(scale))
        self.last = self.last * x
        self.plain.mul_(2)
        return self.total, self.last * self.plain * self.calls

model, x = Model(), torch.randn(3)
inputs, more_inputs = (x, 2.0), [(x, 0.5), {"x": torch.randn(3)}]
"""

# A `torch.compile` that runs eagerly, and confuses the calls of one function that have the same key.
COMPILER = """
import torch
from torch._dynamo.utils import counters

def compile(function, **_):
    seen = {{}}

    def compiled(*args):
        counters["stats"]["unique_graphs"] += 1
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        rest = [*args[len(tensors):]]
        first = seen.setdefault(str([each.shape for each in tensors]), args)
        {statement}
        return function(*args)

    return compiled

torch.compile = compile
"""
SCALED = """
import torch

def model(a, b, scale):
    a.add_(1)
    return (a * b * scale).exp()

inputs = (torch.rand(2, 3), torch.rand(2, 3), 0.5)
"""


def verify(folder, text, statement=None):
    (model := folder / "model.py").write_text(text)
    (fault := folder / "fault.py").write_text(COMPILER.format(statement=statement))
    settings = {"backend": "inductor:cpu", "preload": fault} if statement else {}
    return opvet.verify(model, out=folder / "run", **settings)


def results(report):
    return {
        call["label"] or str(call["extents"]): call["result"] for call in report.details["model"]["calls"]
    }


def repro_status(report, finding):
    return subprocess.run([sys.executable, report.folder / finding.repro], capture_output=True).returncode


def test_each_call_starts_from_the_state_that_the_last_one_left(tmp_path):
    report = verify(tmp_path, STATEFUL)
    labels = ["call 2", "call 3", "other values", "the first values again"]
    assert (report.exit_status, results(report)) == (0, dict.fromkeys(labels, "ok"))


def test_more_inputs_that_the_model_refuses_are_bad_input(tmp_path):
    with pytest.raises(opvet.UsageError, match=r"In call 3: .*float32\[4\]"):
        verify(tmp_path, STATEFUL.replace('"x": torch.randn(3)', '"x": torch.randn(4)'))


@pytest.mark.slow
def test_an_exported_program_is_tried_at_other_sizes_within_its_bounds(tmp_path):
    dynamic = [{0: torch.export.Dim("batch", max=100)}]
    exported = torch.export.export(torch.nn.Linear(4, 3), (torch.randn(3, 4),), dynamic_shapes=dynamic)
    torch.export.save(exported, tmp_path / "model.pt2")
    report = opvet.verify(tmp_path / "model.pt2", out=tmp_path / "run")
    assert report.exit_status == 0
    assert [results(report)[str({"input.0": size})] for size in (1, 64, 257)] == ["ok", "ok", "refused"]


@pytest.mark.slow
def test_a_compiler_that_tells_all_calls_apart_passes(tmp_path):
    report = verify(tmp_path, SCALED, "pass")
    assert report.exit_status == 0 and set(results(report).values()) == {"ok"}
    assert {"other strides", "inputs that overlap", str({"batch": 257})} <= set(results(report))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "nodes"),
    [
        ("args = (*tensors, *first[len(tensors):])", 1),
        (
            "args = [x.as_strided(x.shape, y.stride()) for x, y in zip(tensors, first)] + rest",
            1,
        ),
        (
            "args = [args[0], *(x if args is first else x.clone() for x in tensors[1:]), *rest]",
            2,
        ),
        ("args = first if function.__module__ == 'opvet_model' else args", 4),
    ],
    ids=["numbers", "strides", "overlap", "only the user's own code"],
)
def test_a_compiler_that_confuses_two_calls_is_found_out(tmp_path, statement, nodes):
    report = verify(tmp_path, SCALED, statement)
    (finding,) = report.findings
    stored = (report.folder / finding.folder / "program.json").read_text()
    assert (finding.verdict, stored.count('"dialect"'), stored.count('"op"')) == ("wrong", 2, 2 * nodes)
    assert repro_status(report, finding) == 1
