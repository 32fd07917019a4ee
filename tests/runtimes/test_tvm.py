"""The backend `tvm`, on the real runtime."""

import numpy as np
import pytest
from runtimes.compilers import LEAKY, NEG, PLANTED, checker, program, run, verified

from opvet._diagnose.converter import step_at_fault
from opvet._diagnose.switches import find_switch
from opvet._dialects import dialect
from opvet._judge import Verdict

FAULTS = PLANTED / "tvm_faults.py"


def test_the_adapter_passes_its_check(command, python):
    status, output, _ = command("backends", "--check", "tvm", "--python", python)
    assert status == 0 and "warning" not in output, output


def test_an_ignored_attribute_is_blamed_on_the_importer_and_has_a_repro(command, python, tmp_path):
    arguments = "-b", "tvm", "--python", python, "--option", "relax_pipeline=fused"
    status, output = verified(command, tmp_path, LEAKY, *arguments, "--preload", FAULTS)
    assert status == 1, output
    assert (
        "The fault lies in TVM's ONNX importer: it writes the same model with and without `alpha`" in output
    )
    (folder,) = (tmp_path / "run" / "findings").iterdir()
    assert "leakyrelu" in (folder / "kernel-imported.txt").read_text()
    assert run(python, folder / "repro.py").returncode == 1
    assert verified(command, tmp_path, LEAKY, *arguments)[0] == 0


def test_a_fault_of_a_later_pass_clears_the_importer_only_if_a_switch_shows_it(python, stock):
    case = program(NEG)
    with checker("tvm", python, FAULTS) as faulty:
        outcome, cure = faulty.check(case), find_switch(case, faulty)
        assert (outcome.verdict, cure) == (Verdict.WRONG, {"tirx.disable_cse_tir": "true"})
        assert step_at_fault(case, outcome, cure, faulty).startswith("The fault arises after TVM's ONNX")
        assert step_at_fault(case, outcome, {}, faulty).startswith("It is not known whether")
    assert stock.check(case).verdict is Verdict.OK


def test_a_wrong_shape_that_the_imported_model_declares_is_the_importers(stock):
    text = "(float[1,1,2] x) => (float[1,2,2] y) <float[3] s = {1, 2, 1}> { y = Resize(x, , s) }"
    case = program(text, x=np.ones((1, 1, 2), np.float32))
    note = step_at_fault(case, stock.check(case), {}, stock)
    assert note.startswith("The fault lies in") and "shape (1, 1, 2), not (1, 2, 2)" in note


def test_results_that_are_shapes_and_extents_come_as_tensors(stock):
    text = "(float[2] x) => (int64[1] s, int64 n) <int64 i = {0}> { s = Shape(x)  n = Gather(s, i) }"
    assert stock.check(program(text)).verdict is Verdict.OK


@pytest.mark.parametrize(
    "text",
    [
        "(float[2] x) => (float[2] y) { y = Celu(x) }",
        "(float[2] x) => (float[2] y) <int64[1] n = {2}> { y = Pow(x, n) }",
        "(float[2] x) => (string[2] y) { y = Cast<to=8>(x) }",
    ],
)
def test_what_tvm_refuses_is_unsupported(stock, text):
    case = program(text)
    reply = stock.ask(case, dialect("onnx").encode(case, None))
    assert reply.status == "declined" and reply.reason


@pytest.mark.parametrize("static", ["0", "1"])
def test_a_model_with_a_dynamic_axis_is_called_again_at_other_sizes(command, python, tmp_path, static):
    text = "(float[n] x) => (float[n] y) { y = Softmax(x) }"
    arguments = "-b", "tvm", "--python", python, "--option", f"static_shapes={static}"
    status, output = verified(command, tmp_path, text, *arguments)
    assert status == 0 and "Later calls" in output, output


@pytest.mark.parametrize(
    ("option", "words"),
    [("opt_levl=3", "Did you mean opt_level?"), ("target.mcpus=x", "mcpus"), ("static_shapes=yes", "0 or 1")],
)
def test_a_bad_option_is_refused(command, python, option, words):
    status, output, error = command("backends", "-b", "tvm", "--python", python, "--option", option)
    assert status == 2 and words in " ".join((output + error).split())


def test_the_repros_of_the_hunt_run(python):
    done = run(python, "-m", "hunt", "tvm")
    assert done.returncode == 1 and "not run" not in done.stdout, done.stdout + done.stderr
