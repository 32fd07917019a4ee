"""The backend `litert`, on the real converter and runtime. Each process takes seconds to start."""

import os
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from runtimes.compilers import checker, repro_status

from opvet._diagnose.converter import step_at_fault
from opvet._dialects.aten.record import record
from opvet._judge import Verdict

X = torch.tensor([-2.0, 3])


def program(function, *operands):
    return record(function, operands or [X]).program


def test_the_adapter_passes_its_check(command, python):
    status, output, _ = command("backends", "--check", "litert", "--python", python)
    assert status == 0 and "warning" not in output, output


def test_planted_faults_are_found_and_put_down_to_their_steps(stock, faulty, python, tmp_path):
    notes = {
        "lies in LiteRT's converter: it writes the same model": program(lambda x: F.leaky_relu(x, 0.5)),
        "arises after LiteRT's converter: other kernels": program(torch.rsqrt, X.abs()),
    }
    for note, case in notes.items():
        outcome = faulty.check(case)
        assert outcome.verdict is Verdict.WRONG and note in step_at_fault(case, outcome, {}, faulty)
        assert stock.check(case).verdict is Verdict.OK
    assert faulty.check(case, options={"kernels": "builtin"}).verdict is Verdict.OK

    last = program(torch.abs, 2 * X)
    calls = replace(last, earlier=(program(torch.abs),), same_model=True)
    assert faulty.check(last).verdict is stock.check(calls).verdict is Verdict.OK
    assert (outcome := faulty.check(calls)).verdict is Verdict.WRONG
    assert repro_status(calls, outcome, faulty, python, tmp_path) == 1


def test_a_refusal_is_no_crash_and_a_pack_goes_on_without_it(stock):
    cases = {
        "": program(torch.neg),
        "Lowering not found": program(lambda x: F.adaptive_max_pool2d(x, 1), torch.ones(1, 1, 2, 2)),
        "the runtime refuses": program(
            lambda x, i: x.scatter_reduce(0, i, x, "amax"), X, torch.tensor([0, 0])
        ),
        "does not fit": program(torch.neg, torch.tensor([2**40])),
    }
    first, *refused = stock.check_all(list(cases.values()))
    assert first.verdict is Verdict.OK
    for reason, outcome in zip(list(cases)[1:], refused, strict=True):
        assert outcome.verdict is Verdict.UNSUPPORTED and reason in outcome.reason


def test_a_model_is_converted_again_for_other_shapes_and_its_lost_state_is_found(command, python, tmp_path):
    """The converter drops a write to a buffer, so the second call starts from the first one's state."""
    (tmp_path / "model.py").write_text(
        "import torch\n"
        "class Total(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x) + self.total.add_(x.sum() * STEP)\n"
        "STEP, model = 1, Total(2, 2).eval()\n"
        "model.register_buffer('total', torch.zeros(()))\n"
        "inputs, more_inputs = (torch.ones(1, 2),), [(torch.ones(1, 2),), (torch.ones(3, 2),)]\n"
    )
    arguments = tmp_path / "model.py", "-b", "litert", "--python", python, "--out", tmp_path / "run"
    status, output, _ = command("verify", *arguments)
    assert status == 1 and "call 2" in output and "KeyError" not in output, output


@pytest.mark.skipif("VK_ICD_FILENAMES" not in os.environ, reason="it needs conda-forge's lavapipe")
def test_the_gpu_takes_all_of_a_case_or_none(python):
    with checker("litert:gpu", python) as gpu:
        taken, left = gpu.check(program(torch.tanh)), gpu.check(program(lambda x: x.tanh().argmin()))
    assert taken.verdict is Verdict.OK and taken.precision.everywhere["float32"] == "float16"
    assert left.verdict is Verdict.UNSUPPORTED and "ARG_MIN" in left.reason
