"""The summary on the terminal, as a person who has never read the docs sees it."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import opvet
from opvet._backends.check import OutOfTime
from opvet._commands.verify.whole import Whole
from opvet._program import Node, Program, Ref, Tensor
from opvet._report.advice import next_steps
from opvet._report.listing import listing
from opvet._session.precision import Narrowing, in_words

FAULTY = Path(__file__).parents[1] / "report" / "faulty_runtime.py"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model(body, dtype="float"):
    text = f'<ir_version: 8, opset_import: ["" : 18]> m ({dtype}[2, 8] x) => ({dtype}[2, 8] y) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    return "model.onnx"


def test_a_healthy_run_starts_with_the_answer_and_shows_no_alarming_figure(command):
    status, out, _ = command("verify", model("t = Exp(x) y = Softmax(t)"))
    assert status == 0 and out.startswith("model.onnx is right on onnxruntime:cpu")
    assert "Nodes: 2 of 2 checked." in out and "Rounding explains that." in out
    assert not any(words in out for words in ("mismatch", "RMS", "Precision", "Not checked", "opvet.log"))


def test_a_faulty_run_gives_the_answer_what_was_checked_the_fault_and_a_command_that_works(command):
    status, out, _ = command("verify", model("y = Neg(x)"), "--preload", FAULTY)
    places = [out.index(words) for words in ("is not right", "Checked", "WRONG Neg", "Next", "exit status 1")]
    assert status == 1 and places == sorted(places)
    assert f"opvet repair model.onnx -o fixed.onnx -b onnxruntime:cpu --preload {FAULTY}" in out
    (repro,) = (line.split()[1] for line in out.splitlines() if line.split()[:1] == ["python"])
    assert subprocess.run([sys.executable, repro], capture_output=True).returncode == 1


def test_repair_is_not_suggested_for_a_fault_that_needs_earlier_calls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = opvet.verify(model("y = Neg(x)"), preload=FAULTY)
    late = replace(report, findings=(replace(report.findings[0], needs_earlier_calls=True),))
    for each, suggested in ((report, True), (late, False)):
        assert any(step.command.startswith("opvet repair") for step in next_steps(each)) == suggested


def test_the_note_on_private_values_is_given_once_also_in_a_replay(command, monkeypatch):
    monkeypatch.setattr("opvet._commands.verify._diagnose", lambda *_: None)
    np.savez("mine.npz", x=np.arange(16.0).reshape(2, 8))
    first = command(
        "verify", model("y = Neg(x)"), "--inputs", "mine.npz", "--preload", FAULTY, "--out", "run"
    )
    for _, out, _ in (first, command("replay", "run", "--preload", FAULTY)):
        assert out.count("values from your model or inputs") == 1
    assert Path(*Path().glob("run/findings/*/issue.md")).read_text().count("values from your model") == 1


def test_a_run_that_is_cut_short_says_what_is_left_and_how_to_finish(command, monkeypatch):
    def run_out(*_):
        raise OutOfTime

    status, out, _ = command("verify", model("t = Exp(x) y = Abs(t)"), "--time", "0.001")
    assert status == 3 and out.startswith("It is not known") and "--time 60" in out
    assert "left" in out.splitlines()[-1]
    monkeypatch.setattr(Whole, "check", run_out)
    assert "each node was run alone, but the whole model is left" in command("verify", "model.onnx")[1]
    monkeypatch.setattr("opvet._diagnose.locate.Locator.check_nodes", run_out)
    assert "2 of 2 nodes and the whole model are left" in command("verify", "model.onnx")[1]


def test_a_reason_that_several_operators_share_is_given_once(command):
    Path("declines.py").write_text(
        "import onnxruntime\n"
        "def decline(*_, **__): raise NotImplementedError('no kernel')\n"
        "onnxruntime.InferenceSession.__init__ = decline\n"
    )
    arguments = ("--ops", "Neg,Abs", "--dtypes", "float32", "--cases", "6", "--preload", "declines.py")
    status, out, _ = command("sweep", *arguments)
    assert status == 3 and out.count("no kernel") == 1 and "kind of trigger" not in out


def test_what_native_code_and_the_model_print_goes_to_the_log():
    Path("noisy.py").write_text("import ctypes\nctypes.CDLL(None).puts(b'MKL says hello')\n")
    arguments = ("verify", model("y = Abs(x)"), "--preload", "noisy.py", "--out", "run")
    code = (
        "import runpy, opvet._cli, opvet._models as models\nload = models.load\n"
        "models.load = lambda *given: runpy.run_path('noisy.py') and load(*given)\nopvet._cli.main()"
    )
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "hello" not in done.stdout and "run/opvet.log" in done.stdout
    assert "MKL says hello" in Path("run/opvet.log").read_text()


def test_tf32_takes_one_line():
    (line,) = in_words([Narrowing(dtype, "tfloat32", True) for dtype in ("float32", "complex64")])
    assert line.count("tfloat32") == 1 and "matrix products and convolutions" in line


def test_many_earlier_calls_take_one_line():
    call = Program("onnx", {"x": Tensor((2,), "float32")}, (Node("Neg", {"X": Ref("x")}, ("y",)),), ("y",))
    earlier, _ = listing(replace(call, earlier=(call,) * 12))
    assert earlier == "earlier: 12 calls in the same process, of Neg"
