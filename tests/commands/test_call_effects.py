"""All that a PyTorch call does: changed inputs and buffers, shared memory, gradients, reads by address."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

import opvet
from opvet import _models as models
from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._dialects import dialect
from opvet._dialects.aten.record import record
from opvet._errors import NoReference
from opvet._judge import Symptom, Verdict
from opvet._program import GRADIENT

# `flip` returns its input where that gives the same values.
PRELOAD = """
import sys, torch
sys.faulty = True
library = torch.library.Library("aten", "IMPL")
def flip(x, dims):
    for dim in dims:
        if x.shape[dim] > 1:
            x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1))
    return x
library.impl("flip", flip, "CPU")
"""

# A compiler's faults show only in the user's own model. Here the model makes them itself, under the preload.
MODEL = """
import sys, torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(4))
        self.weight = torch.nn.Parameter(torch.full((4,), 2.0))

    def forward(self, x):
        faulty = hasattr(sys, "faulty")
{body}

model = Model()
inputs = (torch.arange(1.0, 5.0, requires_grad={gradient}),)
"""

EFFECTS = {
    "input not written": ("x.add_(0 if faulty else 1); return self.total * 2", Symptom.VALUES),
    "nothing returned": ("x.add_(0 if faulty else 1)", Symptom.VALUES),
    "buffer not written": ("self.total.add_(x * (not faulty)); return x * 2", Symptom.VALUES),
    "buffer not replaced": ("self.total = self.total + x * (not faulty); return x * 2", Symptom.VALUES),
    "input spoilt": ("y = x * 2; faulty and x.zero_(); return y", Symptom.INPUT_CHANGED),
    "buffer spoilt": ("y = x * self.total; faulty and self.total.zero_(); return y", Symptom.INPUT_CHANGED),
    "second of two wrong": ("y = x * 2; return y, (y + 1 if faulty else y)", Symptom.VALUES),
    "input for a copy": ("return x if faulty else x.clone()", Symptom.ALIASING),
    "buffer for a copy": ("return self.total if faulty else self.total + 0", Symptom.ALIASING),
    "one result for two": ("y = x * 2; return y, (y if faulty else x * 2)", Symptom.ALIASING),
    "copy for a view": ("return x[1:].clone() if faulty else x[1:]", Symptom.ALIASING),
    "copy of a result": ("y = x * 2; return y, (y + 0 if faulty else y).view(2, 2)", Symptom.ALIASING),
    "reshape may copy": ("return x.reshape(2, 2).clone() if faulty else x.reshape(2, 2)", None),
    "one block for two": ("return torch.stack([x, -x]).unbind() if faulty else (x + 0, -x)", None),
}


def model_file(folder, body, gradient=False):
    path = folder / "model.py"
    path.write_text(MODEL.format(body=textwrap.indent(body, " " * 8), gradient=gradient))
    return path


@pytest.fixture(scope="module")
def preload(tmp_path_factory):
    path = tmp_path_factory.mktemp("effects") / "effects_fault.py"
    path.write_text(PRELOAD)
    return path


@pytest.fixture(scope="module")
def faulty(preload):
    with Checker(Worker(BackendSpec.parse("torch:cpu", preloads=[preload]))) as checker:
        yield checker


@pytest.fixture(scope="module")
def healthy():
    with Checker(Worker(BackendSpec.parse("torch:cpu"))) as checker:
        yield checker


def load(path, gradients=False):
    return models.with_gradients(models.load(path, None, {}, 0, "aten"), gradients, possible=True)


@pytest.mark.parametrize("name", EFFECTS)
def test_each_effect_of_the_users_own_model_is_judged(name, tmp_path, faulty, healthy):
    body, symptom = EFFECTS[name]
    model = load(model_file(tmp_path, body))
    outcome = faulty.check(model.program, original=model.original)
    assert (outcome.verdict, outcome.symptom) == (Verdict.WRONG if symptom else Verdict.OK, symptom)
    assert healthy.check(model.program, original=model.original).verdict is Verdict.OK


@pytest.mark.parametrize("required", [True, False])
@pytest.mark.parametrize("lost", ["x", "self.weight"])
def test_gradients_are_judged_if_required_or_asked_for(required, lost, tmp_path, faulty, healthy):
    body = f"return x * self.weight + ({lost}.detach() if faulty else {lost})"
    path = model_file(tmp_path, body, required)
    assert (GRADIENT in load(path).program.ops) == required
    model = load(path, gradients=not required)
    assert faulty.check(model.program, original=model.original).verdict is Verdict.WRONG
    assert healthy.check(model.program, original=model.original).verdict is Verdict.OK


def test_a_backward_pass_that_cannot_run_is_a_gap(tmp_path):
    model = load(model_file(tmp_path, "return x.exp().add_(1)", gradient=True))
    assert [each.op for each in model.left_out] == [GRADIENT]


def test_gradients_cannot_be_asked_of_what_has_none(tmp_path):
    with pytest.raises(opvet.UsageError, match="has a gradient"):
        load(model_file(tmp_path, "return x.argmax()"), gradients=True)
    with pytest.raises(opvet.UsageError, match="backend that trains"):
        models.with_gradients(load(model_file(tmp_path, "return x + 1")), True, possible=False)


def test_a_live_model_keeps_the_buffers_that_it_replaces():
    model = torch.nn.Module()
    model.register_buffer("count", before := torch.zeros(1))
    model.forward = lambda x: setattr(model, "count", model.count + x)
    assert len(models.load(model, (torch.ones(1),), {}, 0, "aten").program.outputs) == 1
    assert model.count is before


@pytest.mark.slow
def test_a_kernel_that_returns_its_input_is_named_and_has_a_repro(tmp_path, preload):
    path = model_file(tmp_path, "return (x * 2)[None].flip(0).sin()")
    (finding,) = opvet.verify(path, preload=preload, out=tmp_path / "run").findings
    assert (finding.ops, finding.symptom, finding.elements) == (("aten.flip",), "aliasing", 1)
    assert subprocess.run([sys.executable, tmp_path / "run" / finding.repro]).returncode == 1


def spaced():
    return torch.arange(24.0)[3::3]


BY_ADDRESS = {
    "every other": (lambda x: x.as_strided((3,), (6,)), [3, 9, 15]),
    "copy, after a write": (lambda x: torch.as_strided_copy(x.mul_(2), (2,), (3,), 9), [18, 24]),
    "rest of the base": (lambda x: (x + 1)[:2].as_strided((2,), (1,), 4), [16, 19]),
    "in place": (lambda x: x.as_strided_((2,), (9,)), [3, 12]),
    "scatter": (lambda x: x.as_strided_scatter(torch.zeros(2), (2,), (6,)), [0, 6, 0, 12, 15, 18, 21]),
}


@pytest.mark.parametrize("name", BY_ADDRESS)
def test_a_read_by_address_has_a_reference(name, healthy):
    function, right = BY_ADDRESS[name]
    program = record(function, [spaced()]).program
    np.testing.assert_array_equal(dialect("aten").evaluate(program).values[program.outputs[0]].data, right)
    assert healthy.check(program).verdict is Verdict.OK


def test_the_gaps_of_an_input_have_none():
    with pytest.raises(NoReference):
        dialect("aten").evaluate(record(lambda x: x.as_strided((2,), (1,)), [spaced()]).program)
