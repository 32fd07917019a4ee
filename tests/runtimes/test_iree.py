"""The backend `iree`, on the real compiler and runtime."""

import numpy as np
import pytest
from runtimes.compilers import LEAKY, NEG, X, program, repro_status, run

from opvet._diagnose.converter import step_at_fault
from opvet._judge import Symptom, Verdict

FLOOR = "(float[2] x) => (float[2] y) { y = Floor(x) }"
OLD_SOFTMAX = "(float[2] x) => (float[2] y) { y = Softmax<axis=0>(x) }", 11


def test_the_adapter_passes_its_check(command, python):
    status, output, _ = command("backends", "--check", "iree", "--python", python)
    assert status == 0 and "warning" not in output, output


@pytest.mark.parametrize(
    ("text", "verdict", "note"),
    [
        (LEAKY, Verdict.WRONG, "lies in IREE's ONNX importer: it writes the same model with and without"),
        (NEG, Verdict.WRONG, "arises after IREE's ONNX importer: other kernels"),
        (FLOOR, Verdict.CRASH, "lies in IREE's ONNX importer: its process dies"),
    ],
    ids=["importer", "kernel", "death"],
)
def test_a_planted_fault_is_found_and_its_step_named(stock, faulty, text, verdict, note):
    case = program(text)
    outcome = faulty.check(case)
    assert outcome.verdict is verdict and note in step_at_fault(case, outcome, {}, faulty)
    assert stock.check(case).verdict is Verdict.OK


def test_the_repro_shows_a_changed_input_and_no_step_is_blamed_for_it(stock, python, tmp_path):
    text = "(float[2] x, int64[1] i, float[1] u) => (float[2] y) { y = ScatterElements(x, i, u) }"
    case = program(text, x=X, i=np.array([1]), u=X[:1])
    outcome = stock.check(case)
    assert outcome.symptom is Symptom.INPUT_CHANGED
    assert step_at_fault(case, outcome, {}, stock).startswith("It is not known whether")
    assert repro_status(case, outcome, stock, python, tmp_path) == 1


def test_the_repro_of_an_unsigned_result_passes_once_the_fault_is_gone(stock, faulty, python, tmp_path):
    text = "(float[2] x) => (uint8[2] y) { n = Neg(x)  r = Relu(n)  y = Cast<to=2>(r) }"
    case = program(text, x=np.float32([-200, 3]))
    outcome = faulty.check(case)
    assert outcome.verdict is Verdict.WRONG
    assert repro_status(case, outcome, faulty, python, tmp_path) == 1
    assert repro_status(case, outcome, stock, python, tmp_path) == 0


def test_a_pack_loses_only_the_case_that_is_refused(stock):
    lacking = '(float[2] x) => (float[2] y) <int64[2] p = {1, 1}> { y = Pad<mode="wrap">(x, p) }'
    outcomes = stock.check_all([program(NEG), program(lacking), program(LEAKY)])
    assert [each.verdict for each in outcomes] == [Verdict.OK, Verdict.UNSUPPORTED, Verdict.OK]


def test_doubles_are_declined_unless_the_compiler_is_told_to_keep_them(stock):
    case = program("(double[2] x) => (double[2] y) { y = Neg(x) }", x=np.array([0.1, 1e300]))
    assert "--option iree-input-demote-f64-to-f32=false" in stock.check(case).reason
    assert stock.check(case, options={"iree-input-demote-f64-to-f32": "false"}).verdict is Verdict.OK


def test_an_old_opset_is_upgraded_as_irees_guide_does(stock):
    case = program(*OLD_SOFTMAX)
    assert stock.check(case).verdict is Verdict.OK
    assert (
        stock.check(case, options={"opset-version": "0"}).reason == "IREE cannot lower this call of Softmax"
    )


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("iree-opt-levle=O3", "iree-opt-level"),
        ("iree-opt-level=fast", "fast"),
        ("iree-hal-target-device=cuda", "the device decides"),
        ("iree-input-demote-f32-to-f16=true", "changes the types"),
        ("driver=cuda", "local-sync"),
    ],
)
def test_a_bad_option_is_refused(command, python, option, words):
    status, output, error = command("backends", "-b", "iree", "--python", python, "--option", option)
    assert status == 2 and words in " ".join((output + error).split())


def test_the_repros_of_the_hunt_run(python):
    done = run(python, "-m", "hunt", "iree")
    assert done.returncode == 1 and "not run" not in done.stdout, done.stdout + done.stderr
