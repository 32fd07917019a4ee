"""The backend `mnn`, on the real converter and runtime."""

import re
from dataclasses import replace

import numpy as np
import pytest
from runtimes.compilers import NEG, PLANTED, ROOT, checker, program, repro_status, run, verified

from opvet._diagnose.converter import step_at_fault
from opvet._errors import UsageError
from opvet._judge import Verdict

SEVEN, FIVE = (f"(float[{size}] x) => (float[{size}] y) {{ y = Neg(x) }}" for size in (7, 5))


def test_the_adapter_passes_its_check(command, python):
    status, output, _ = command("backends", "--check", "mnn", "--python", python)
    assert status == 0 and "warning" not in output, output


def test_a_planted_fault_is_found_and_reproduced_and_no_step_is_blamed(stock, faulty, python, tmp_path):
    case = program(SEVEN, x=np.ones(7, np.float32))
    outcome = faulty.check(case)
    assert outcome.verdict is Verdict.WRONG and stock.check(case).verdict is Verdict.OK
    assert step_at_fault(case, outcome, {}, faulty).startswith("It is not known whether")
    assert repro_status(case, outcome, faulty, python, tmp_path) == 1
    assert repro_status(case, outcome, stock, python, tmp_path) == 0


def test_the_repro_of_a_case_whose_values_lie_in_a_file(stock, python, tmp_path):
    case = program("(float[500] x) => (float[500] y) { y = Round(x) }", x=np.arange(500, dtype="f") / 2)
    assert repro_status(case, stock.check(case), stock, python, tmp_path) == 1
    assert (tmp_path / "data.npz").exists()


def test_a_fault_of_a_later_call_is_found(stock, faulty):
    first, second = (program(FIVE, x=np.full(5, value, np.float32)) for value in (1, 2))
    case = replace(second, earlier=(first,), same_model=True)
    assert faulty.check(second).verdict is stock.check(case).verdict is Verdict.OK
    assert faulty.check(case).verdict is Verdict.WRONG


@pytest.mark.parametrize(
    ("text", "verdict", "note"),
    [
        ("(int64[1] y) { y = ArgMax<select_last_index=1>(x) }", Verdict.WRONG, "without `select_last_index`"),
        ("(uint8[2] y) { y = Cast<to=2>(x) }", Verdict.CRASH, "its process dies"),
    ],
    ids=["ignored", "death"],
)
def test_a_fault_of_the_converter_is_put_down_to_it(stock, python, tmp_path, text, verdict, note):
    case = program(f"(float[2] x) => {text}", x=np.ones(2, np.float32))
    outcome = stock.check(case)
    said = step_at_fault(case, outcome, {}, stock)
    assert repro_status(case, outcome, stock, python, tmp_path) == 1
    assert (
        outcome.verdict is verdict and said.startswith("The fault lies in MNN's converter") and note in said
    )


@pytest.mark.parametrize(
    ("text", "x", "reason"),
    [
        ("(float[2] x) => (float[2] y) { y = Mish(x) }", np.float32([1, 2]), "ONNX::Mish"),
        ("(float[2] x) => (float[2] y) { y = Max(x) }", np.float32([1, 2]), "Not support 1 input"),
        ("(uint8[2] x) => (bool[2] y) { y = GreaterOrEqual(x, x) }", np.uint8([1, 2]), "unsupported data"),
        ("(int64[2] x) => (int64[2] y) { y = Neg(x) }", np.int64([1, 2**40]), "does not fit"),
    ],
    ids=["converter", "refusal and then death", "kernel", "input"],
)
def test_a_refusal_is_no_crash(stock, text, x, reason):
    outcome = stock.check(program(text, x=x))
    assert outcome.verdict is Verdict.UNSUPPORTED and reason in outcome.reason


def test_a_value_that_its_declared_type_cannot_hold_never_passes(stock):
    to_bool = "(float[2] x) => (bool[2] y) { y = Cast<to=9>(x) }"
    cases = [program(to_bool, x=np.float32(values)) for values in ([0, 1], [0, 5], [0.5, 5])]
    verdicts = [outcome.verdict for outcome in stock.check_all(cases)]
    assert verdicts == [Verdict.OK, Verdict.UNSUPPORTED, Verdict.WRONG]


def test_a_backend_that_the_build_lacks_does_not_pass_on_the_cpu(python):
    with pytest.raises(UsageError, match="runs UnaryOp on the CPU"), checker("mnn:opencl", python) as gpu:
        gpu.check(program(NEG))


def test_an_operator_that_falls_back_from_a_gpu_is_unsupported(python):
    with checker("mnn:opencl", python, PLANTED / "mnn_gpu.py") as gpu:
        alone = gpu.check(program(NEG))
        mixed = gpu.check(program("(float[2] x) => (float[2] y) { t = Tanh(x)  y = Sub(t, x) }"))
    assert alone.verdict is Verdict.OK and alone.precision.everywhere["float32"] == "float16"
    assert mixed.verdict is Verdict.UNSUPPORTED and mixed.reason == "MNN runs BinaryOp on the CPU"


def test_verify_loads_no_telemetry_and_leaves_no_files(command, python, tmp_path, monkeypatch):
    """The wrapper and its client lie in `MNN.tools`. This preload ends the worker if that is imported."""
    (tmp_path / "alarm.py").write_text(
        "import os, sys\n"
        "sys.addaudithook(lambda event, args: event == 'import' and 'MNN.tools' in args[0] and os._exit(9))\n"
    )
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    backend = "-b", "mnn", "--python", python, "--preload", tmp_path / "alarm.py"
    status, output = verified(command, tmp_path, NEG, *backend)
    assert status == 0 and not list(empty.iterdir()), output


def test_each_fault_of_the_hunt_is_there(python):
    done = run(python, "-m", "hunt", "mnn")
    rows = (ROOT / "hunt" / "mnn.py").read_text().count(": Graph(")
    assert "not run" not in done.stdout, done.stdout
    # Two of them depend on the processor, and two on what lies in memory.
    assert len(re.findall(r"FAULT    ", done.stdout)) >= rows - 4, done.stdout
