"""Exit status 0 means checked, and every output of a run says the same as its status."""

import json
import signal
import time
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import torch

import opvet
from opvet._backends.check import Checker, OutOfTime
from opvet._cases.case import SweepCase
from opvet._diagnose.locate import Locator

FAULTY = Path(__file__).parents[1] / "report" / "faulty_runtime.py"
SIGNATURE = "(float[2, 4] x) => (float[2, 4] y)"
CONTRIB = "a = Exp(x) y = com.microsoft.SampleOp(a)"

# `change` sees the model's bytes, whether they came from a file, the number of runs so far, and the results.
PLANT = """
import pathlib, numpy as np, onnxruntime
session, runs = onnxruntime.InferenceSession, []
init, run = session.__init__, session.run

def change(model, is_file, count, results):
    {}
    return results

def planted_init(self, model, *args, **kwargs):
    is_file = not isinstance(model, bytes)
    self.source = pathlib.Path(model).read_bytes() if is_file else model, is_file
    init(self, model, *args, **kwargs)

def planted_run(self, *args):
    runs.append(None)
    return change(*self.source, len(runs), run(self, *args))

session.__init__, session.run = planted_init, planted_run
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model(body, signature=SIGNATURE):
    header = '<ir_version: 8, opset_import: ["" : 18, "com.microsoft" : 1, "acme" : 1]>'
    onnx.save(onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}"), "m.onnx")
    return "m.onnx"


def plant(statement):
    Path("plant.py").write_text(PLANT.format(statement))
    return "--preload", "plant.py"


@pytest.fixture
def ending(command):
    """Runs a command, whose outputs must all agree. Gives its status, last line and report."""

    def run(*arguments):
        status, out, _ = command(*arguments, "--out", "run", "--junit", "a.xml", "--markdown", "a.md")
        last, report = out.splitlines()[-1], json.loads(Path("run/report.json").read_text())
        suite = ElementTree.parse("a.xml").find("testsuite")
        assert report["exit_status"] == status
        assert (suite.get("failures") != "0", suite.get("errors") != "0") == (status == 1, status == 3)
        assert f'<h1 class="status-{status}">' in Path("run/report.html").read_text()
        assert f"**{last[:12]}" in Path("a.md").read_text()
        assert (status == 0) == ("Nothing wrong" in last or "verified" in last)
        assert status != 3 or report["incomplete"] or "Nothing could be checked" in last
        return status, last, report

    return run


def gaps(report):
    return {(gap["kind"], gap["op"], gap["excuse"]) for gap in report["model"]["unchecked"]}


@pytest.mark.parametrize(
    ("body", "signature", "op"),
    [
        ("a = Exp(x) y = Conv(a, x)", "(double[1, 1, 4] x) => (double[1, 1, 1] y)", "Conv"),
        ("a = acme.Twist(x) y = Exp(a)", SIGNATURE, "Twist"),
        ("[same] a = Exp(x) [same] y = Sin(a)", SIGNATURE, "Sin"),
    ],
    ids=["no kernel", "unknown operator", "refused file"],
)
def test_a_model_that_the_backend_cannot_load_does_not_pass(body, signature, op, ending):
    status, last, report = ending("verify", model(body, signature), "--allow-unchecked", op)
    assert status == 3 and "the backend did not run the model" in last
    assert report["model"]["whole"]["verdict"] == "unsupported" and "Exp" in report["checked_ops"]


def test_the_backends_own_result_is_no_comparison(ending):
    nan = plant("if b'SampleOp' in model: results[0][...] = np.nan")
    status, last, report = ending("verify", model(CONTRIB), *nan)
    assert status == 3 and "1 node (com.microsoft.SampleOp)" in last
    assert report["model"]["whole"]["verdict"] == "undecided"
    assert gaps(report) == {(kind, "com.microsoft.SampleOp", "") for kind in ("node", "output")}
    status, _, report = ending("repair", "m.onnx", "-o", "fixed.onnx", *nan)
    assert (status, report["repair"]["verified"], Path("fixed.onnx").exists()) == (3, False, False)


def test_only_the_operators_that_are_named_may_go_unchecked(ending):
    model("a = Exp(x) b = com.microsoft.SampleOp(a) c = com.microsoft.ScaledSiLU(b) y = Sin(c)")
    partly = opvet.verify("m.onnx", out="run", allow_unchecked=["SiLU", "SampleOp"])
    assert (partly.ok, partly.incomplete) == (False, True) and "ScaledSiLU" in partly.shortfall
    allowed = ("--allow-unchecked", "sampleop,com.microsoft::ScaledSiLU")
    status, last, report = ending("repair", "m.onnx", "-o", "fixed.onnx", *allowed)
    assert status == 0 and "com.microsoft.ScaledSiLU went unchecked" in last
    assert [gap["excuse"] for gap in report["model"]["unchecked"]] == ["allowed"] * 2


@pytest.mark.parametrize(
    "statement",
    [
        "if b'SampleOp' in model: results[0][...] = np.nan\n    elif b'Sin' in model: results[0] *= 2",
        "if is_file: results[-1] += 1",
    ],
    ids=["behind its NaN", "in the file's other output"],
)
def test_an_allowed_operator_hides_no_fault_elsewhere(statement, ending):
    model(f"{CONTRIB} b = Sin(y) z = Cos(x)", "(float[2, 4] x) => (float[2, 4] b, float[2, 4] z)")
    assert ending("verify", "m.onnx", "--allow-unchecked", "SampleOp", *plant(statement))[0] == 1


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("y = Exp(x)", "float[B, 4] y"),
        ("a = Relu(x) y = ReduceSum<keepdims = 0>(a)", "float y"),
        ("a = Exp(x) y = Concat<axis = 0>(a, other)", "float[C, 4] y"),
        ("y = Relu(x) z = Exp(other)", "float[B, 4] y, float[2, 4] z"),
    ],
)
def test_nothing_is_proved_on_no_elements(body, outputs, ending):
    other = ", float[2, 4] other" * ("other" in body)
    assert ending("verify", model(body, f"(float[B, 4] x{other}) => ({outputs})"), "--dim", "B=0")[0] == 3


def test_a_model_that_takes_only_other_shapes_than_those_tried_first_is_said_to(ending):
    model("a = Reshape(x, shape) y = Exp(a)", "(float[B, 4] x) => (float[1, 4] y) <int64[2] shape = {1, 4}>")
    status, _, report = ending("verify", "m.onnx")
    assert status == 0 and any("tried first (x float32[2, 4])" in note for note in report["notes"])


def test_an_output_that_is_no_tensor_was_not_compared(ending):
    model("y = Exp(x) s = SplitToSequence(y)", "(float[2, 4] x) => (float[2, 4] y, seq(float[1, 4]) s)")
    status, _, report = ending("verify", "m.onnx")
    assert status == 3 and ("output", "SplitToSequence", "") in gaps(report)
    assert ending("verify", "m.onnx", "--allow-unchecked", "SplitToSequence")[0] == 0
    model("y = Exp(x) s = SplitToSequence(y)", "(float[2, 4] x) => (seq(float[1, 4]) s)")
    assert ending("verify", "m.onnx", "--allow-unchecked", "SplitToSequence")[0] == 3


@pytest.mark.parametrize(
    ("body", "statement", "listed"),
    [
        (
            "a = Exp(x) y = Sin(a)",
            "if b'Sin' in model and b'Exp' not in model: raise NotImplementedError",
            (),
        ),
        ("s = SplitToSequence(x) y = ConcatFromSequence<axis = 0>(s)", "pass", ()),
        ("y = Exp(x) unused = com.microsoft.SampleOp(x)", "pass", ()),
        ("a = Exp(x) b = Concat<axis = 0>(past, a) y = Sin(b)", "pass", ()),
        (
            "s = SplitToSequence(x) a = ConcatFromSequence<axis = 0>(s) "
            "r = RandomUniformLike(a) y = Add(a, r)",
            "pass",
            [("node", "RandomUniformLike", "random")],
        ),
    ],
    ids=["declined alone", "a sequence inside", "a dead node", "an empty cache", "a random node"],
)
def test_what_cannot_be_judged_alone_need_not_fail_a_healthy_model(body, statement, listed, ending):
    signature = SIGNATURE.replace(" x)", " x, float[0, 4] past)").replace("[2, 4] y", "[N, 4] y")
    status, _, report = ending("verify", model(body, signature), *plant(statement))
    assert (status, gaps(report)) == (0, set(listed))


def test_pytorch_calls_that_are_no_nodes_are_accounted_for():
    @torch.library.custom_op("tests::random_looking", mutates_args=())
    def custom(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    def function(x):
        return torch.nn.functional.dropout(custom(x).sin(), 0.5).exp()

    report = opvet.verify(function, (torch.ones(8),), out="run", allow_unchecked="dropout")
    assert (
        report.exit_status == 3 and report.shortfall == "1 node (tests.random_looking) could not be checked"
    )
    assert [gap["excuse"] for gap in report.details["model"]["unchecked"]] == ["", "random"]


@pytest.mark.parametrize("cut", [OutOfTime, KeyboardInterrupt])
def test_a_whole_that_is_wrong_fails_the_run_however_it_ends(cut, ending, monkeypatch):
    def cut_short(*_):
        raise cut

    monkeypatch.setattr(Locator, "check_cones", cut_short)
    status, _, report = ending(
        "verify", model("a = Exp(x) y = Sin(a)"), *plant("if is_file: results[0] += 1")
    )
    assert (status, [finding["verdict"] for finding in report["findings"]]) == (1, ["wrong"])


def test_the_budget_ends_a_model_that_never_returns(ending):
    Path("slow.py").write_text("import time\ntime.sleep(3600)\n")
    status, last, _ = ending("verify", "slow.py", "--time", "0.5")
    assert status == 3 and last.startswith("Time ran out")


def test_a_window_is_reported_as_it_stands_once_the_time_for_narrowing_is_spent(ending, monkeypatch):
    monkeypatch.setattr("opvet._diagnose.budget._DEFAULT_SECONDS", 0)
    body = "v0 = Exp(x) " + " ".join(f"v{n + 1} = Sin(v{n})" for n in range(20)) + " y = Cos(v20)"
    status, _, report = ending("verify", model(body), *plant("if model.count(b'Sin') > 15: results[0] += 1"))
    assert status == 1 and not any(finding["shrunk"] for finding in report["findings"])
    assert 2 <= report["counts"]["wrong"] <= 3  # the whole, and no two windows that share a node


@pytest.mark.parametrize(
    "place", ["opvet._diagnose.locate.locator.relative_error", "opvet._backends.check.Checker._check"]
)
def test_an_error_of_ours_is_no_finding_and_no_pass(place, ending, monkeypatch):
    stock, calls = Checker._check, []

    def fails_once(*arguments):
        calls.append(None)
        if len(calls) == 1:
            raise ZeroDivisionError("planted")
        return stock(*arguments) if "Checker" in place else 0.0

    monkeypatch.setattr(place, fails_once)
    status, last, report = ending("verify", model("a = Exp(x) y = Sin(a)"))
    assert (status, report["findings"], report["model"]["whole"]["verdict"]) == (3, [], "ok")
    assert "opvet itself failed" in last
    assert [(each["error"], each["count"]) for each in report["errors"]] == [
        ("ZeroDivisionError: planted", 1)
    ]


def test_a_finding_that_cannot_be_judged_here_does_not_replay_as_fixed(ending):
    both = model("y = Neg(x) z = Transpose(x)", "(float[2, 4] x) => (float[2, 4] y, float[4, 2] z)")
    assert len(opvet.verify(both, preload=FAULTY, out="found").findings) == 2
    status, last, _ = ending("replay", "found", *plant("if b'Neg' in model: raise NotImplementedError"))
    assert status == 3 and "1 of 2 findings" in last


SWEEP = ("sweep", "--ops", "Add,Mul", "--dtypes", "float32")


@pytest.mark.slow
@pytest.mark.parametrize("cut", ["time", "signal"])
def test_a_counted_sweep_that_is_cut_short_does_not_pass(cut, ending, command, monkeypatch):
    stock = Checker.check_all

    def then_ends(checker, programs):
        if checker.ops_run and cut == "signal":
            signal.raise_signal(signal.SIGINT)
        checker.deadline = time.monotonic() if checker.ops_run else checker.deadline
        return stock(checker, programs)

    with monkeypatch.context() as patch:
        patch.setattr(Checker, "check_all", then_ends)
        status, last, report = ending(*SWEEP, "--cases", "20")
    assert status == 3 and report["counts"]["ok"] and "of 20 cases" in last
    assert command("merge", "run")[0] == command("diff", "run", "run")[0] == 3
    assert ending(*SWEEP, "--cases", "20", "--resume")[0] == 0


@pytest.mark.parametrize("error", ["NotImplementedError", "ConnectionError"])
@pytest.mark.parametrize("extent", [("--cases", "40"), ("--time", "600")])
def test_a_sweep_whose_backend_is_lost_does_not_pass(error, extent, ending):
    gone = "(gone := pathlib.Path('gone')).exists()"  # for a new process too
    losing = plant(f"if {gone} or count > 10: gone.touch(); raise {error}('no device')")
    status, last, report = ending(*SWEEP, *extent, *losing)
    assert (status, report["state"]) == (3, "backend lost") and last.startswith("The backend was lost")
    assert report["counts"]["ok"] and not report["counts"]["unsupported"]


def test_a_sweep_goes_on_past_refusals_and_cases_that_cannot_be_made(ending, monkeypatch):
    stock, made = SweepCase.__init__, []

    def some_fail(case, ops, dtype, kind, build, label=""):
        made.append(None)
        stock(case, ops, dtype, kind, partial(np.take, [1], 1) if len(made) % 7 == 0 else build, label)

    monkeypatch.setattr(SweepCase, "__init__", some_fail)
    refusing = plant("if b'Mul' in model: raise NotImplementedError")
    status, _, report = ending(*SWEEP, "--cases", "30", *refusing)
    assert (status, sum(report["counts"].values())) == (0, 30) and report["counts"]["unsupported"]
    assert [each["stage"] for each in report["errors"]] == ["making a case"]
