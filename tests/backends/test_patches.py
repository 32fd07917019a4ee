"""Patches of PyTorch's Python functions count as they do for a user, in a finding and in its repro."""

import subprocess
import sys
import types

import planted
import pytest
import torch
import torch.nn.functional as F

import opvet
from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._dialects.aten.record import record
from opvet._judge import Verdict
from opvet._report.caselog import text_of

SPOILS = """
import functools, torch, torch.nn.functional as F

def spoil(owner, name):
    stock = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(lambda *args, **named: stock(*args, **named) * 2))

for name in ("conv2d", "batch_norm", "embedding", "interpolate", "cross_entropy", "softmax"):
    spoil(F, name)
spoil(torch, "bmm")
for owner, name in ((torch.Tensor, "cumsum"), (torch.Tensor, "__matmul__"), (torch.linalg, "inv")):
    spoil(owner, name)
torch.sin = torch.cos
"""
# As torchada does, it computes the product that the kernel never writes.
CURES = """
import torch

def bmm(left, right, *, out_dtype=None, stock=torch.bmm):
    return stock(left.to(out_dtype or left.dtype), right.to(out_dtype or left.dtype))

torch.bmm = bmm
"""
X = torch.linspace(-1, 2, 8).view(2, 2, 2)
IMAGE, PLACES = X[None], torch.tensor([1, 0])
CALLS = {
    "torch.bmm": (torch.bmm, X, X + 1),
    "torch.sin": (torch.sin, X),
    "torch.linalg.inv": (torch.linalg.inv, X),
    "torch.Tensor.cumsum": (lambda x: x.cumsum(1), X),
    "torch.Tensor.__matmul__": (lambda x: x @ x, X),
    "torch.nn.functional.conv2d": (lambda x, w: F.conv2d(x, w, padding=1), IMAGE, IMAGE + 1),
    "torch.nn.functional.batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), X),
    "torch.nn.functional.embedding": (F.embedding, PLACES, X[0]),
    "torch.nn.functional.interpolate": (lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), IMAGE),
    "torch.nn.functional.cross_entropy": (lambda x, y: F.cross_entropy(x, y, reduction="sum"), X[0], PLACES),
    "torch.nn.functional.softmax": (lambda x: F.softmax(x, 1), X),
}
in_house = types.ModuleType("in_house")
in_house.bmm = torch.bmm


def written(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


@pytest.fixture(scope="module")
def spoilt(tmp_path_factory):
    preload = written(tmp_path_factory.mktemp("patches"), "spoils.py", SPOILS)
    with Checker(Worker(BackendSpec.parse("torch", preloads=[preload]))) as checker:
        yield checker


def verdict(checker, function, *inputs, **how):
    return checker.check(record(function, inputs, **how).program).verdict


def test_the_patches_are_found_and_nothing_else(spoilt):
    assert spoilt.backend.script["patched"].split() == sorted(CALLS)
    assert verdict(spoilt, torch.mm, X[0], X[1]) is Verdict.OK


@pytest.mark.parametrize("name", CALLS)
def test_a_fault_that_a_patch_brings_is_found(spoilt, name):
    assert verdict(spoilt, *CALLS[name]) is Verdict.WRONG


def test_a_backward_pass_goes_through_the_patch(spoilt):
    x = X.clone().requires_grad_()
    assert verdict(spoilt, lambda x, seed: torch.autograd.grad(torch.sin(x), x, seed), x, X) is Verdict.WRONG


def test_a_models_call_reaches_a_patch_only_if_its_own_code_does(spoilt):
    reaching = [
        lambda x: torch.bmm(x, x),
        lambda x: (x + 1).cumsum(0),
        lambda x: x @ x,
        torch.nn.Softmax(1),
    ]
    passing = [
        lambda x: x.bmm(x),
        lambda x: torch.ops.aten.bmm(x, x),
        lambda x: torch.cumsum(x, 0),
        lambda x: torch.matmul(x, x),
        lambda x: x.softmax(1),
    ]
    verdicts = [verdict(spoilt, model, X, private=True) for model in reaching + passing]
    assert verdicts == [Verdict.WRONG] * len(reaching) + [Verdict.OK] * len(passing)


def test_how_a_call_is_spelt_names_no_module_of_the_users_and_makes_no_other_case():
    models = [
        lambda x: torch.bmm(x, x),
        lambda x: x.bmm(x),
        lambda x: in_house.bmm(x, x),
    ]
    programs = [record(model, [X], private=True).program for model in models]
    assert [program.nodes[0].via for program in programs] == ["torch.bmm", "torch.Tensor.bmm", ""]
    assert len(set(map(text_of, programs))) == 1 and "via" not in text_of(programs[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "status"),
    [("torch.bmm(x, x, out_dtype=torch.float32)", 0), ("torch.ops.aten.bmm(x, x, torch.float32)", 1)],
)
def test_a_patch_cures_the_model_that_calls_it_and_no_other(tmp_path, call, status):
    model = f"import torch\nmodel = lambda x: {call}\ninputs = torch.randn(2, 8, 8).half()\n"
    preloads = [planted.preload(tmp_path, "matmul_out_dtype_unwritten"), written(tmp_path, "cures.py", CURES)]
    report = opvet.verify(written(tmp_path, "model.py", model), preload=preloads, out=tmp_path / "out")
    assert report.exit_status == status == len(report.findings)
    for repro in tmp_path.glob("out/findings/*/repro.py"):
        assert subprocess.run([sys.executable, repro], capture_output=True).returncode == 1


@pytest.mark.slow
def test_a_sweeps_finding_its_repro_and_its_replay_agree(tmp_path):
    preload = written(tmp_path, "spoils.py", SPOILS)
    report = opvet.sweep(backend="torch", ops=["aten.cumsum"], cases=4, preload=preload, out=tmp_path / "out")
    assert report.exit_status == 1
    folder = min(tmp_path.glob("out/findings/*"))

    def statuses():
        repro = subprocess.run([sys.executable, folder / "repro.py"], capture_output=True)
        return repro.returncode, opvet.replay(folder, preload=preload, out=tmp_path / "again").exit_status

    assert statuses() == (1, 1)
    preload.write_text("")
    assert statuses() == (0, 0)
