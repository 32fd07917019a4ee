"""A repro exits 1 with its fault planted, 0 without, and 2 if it cannot run."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import planted
import pytest
from report.scripts import Scripts

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._diagnose.finding import Finding
from opvet._dialects import dialect
from opvet._judge import Outcome, Symptom, Verdict, judge
from opvet._program import GRADIENT, Layout, Node, Program, Recipe, Ref, Symbol, Tensor, dtypes
from opvet._report.repro import repro_files
from opvet._report.target import Target

FAULTY_RUNTIME = Path(__file__).with_name("faulty_runtime.py")
X, W = Ref("x"), Ref("w")
ONES = Recipe("full")


def aten(op, args, variant="", **inputs):
    return Program("aten", inputs, (Node(f"aten.{op}", args, ("y",), variant),), ("y",))


def onnx(op, dtype="float32", key="X"):
    return Program("onnx", {"x": Tensor((2, 3), dtype)}, (Node(op, {key: X}, ("y",)),), ("y",), {"": 18})


def leaky_relu(slope):
    return aten("leaky_relu", {"self": X, "negative_slope": slope}, x=Tensor.of(np.float32([-1, -2, 3])))


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    runner = Scripts(tmp_path_factory.mktemp("elsewhere"))
    yield runner
    runner.close()


@pytest.fixture(scope="module")
def torch_checker(tmp_path_factory, scripts):
    awkward = (
        "neg_changes_input",
        "exp_out_stray_write",
        "tanh_backward_unsquared",
        "leaky_relu_stale_slope",
    )
    preload = planted.preload(tmp_path_factory.mktemp("plants"), *planted.FOUNDING, *awkward)
    with Checker(Worker(BackendSpec.parse("torch:cpu", preloads=[preload]))) as checker:
        yield checker


@pytest.fixture(scope="module")
def ort_checker():
    with Checker(Worker(BackendSpec.parse("onnxruntime", preloads=[FAULTY_RUNTIME]))) as checker:
        checker.patience = 0.5
        yield checker


def write(folder, finding, target):
    folder.mkdir()
    for name, contents in repro_files(finding, target).items():
        (folder / name).write_bytes(contents)
    return folder / "repro.py"


def target_of(checker):
    return Target.of(checker.worker.spec, checker.backend)


def assert_tells_faulty_from_fixed(scripts, folder, finding, target, fixed=()):
    script = write(folder / "faulty", finding, target)
    status, output = scripts.run(script)
    assert status == 1, output
    assert "expected" in output
    status, output = scripts.run(write(folder / "fixed", finding, replace(target, preloads=fixed)))
    assert status == 0, output
    return script.read_text()


CONVOLUTION = {"input": X, "weight": W}
TORCH_CASES = {
    "F.conv1d(x, w)": aten(
        "conv1d", CONVOLUTION, x=Tensor((1, 1, 1), "float32", ONES), w=Tensor((65537, 1, 1), "float32")
    ),
    "x.to(torch.uint8)": aten(
        "to", {"self": X, "dtype": Symbol("dtype", "uint8")}, "dtype", x=Tensor.of(np.int8([-1, -2, 3]))
    ),
    "x + other": aten(
        "add", {"self": X, "other": W}, "Tensor", x=Tensor((3,), "int64"), w=Tensor((), "float32")
    ),
    ".view(torch.bfloat16)": aten(
        "softmax",
        {"self": X, "dim": -1},
        "int",
        x=Tensor((9, 12), "bfloat16", Recipe("uniform", 0, -300, -200)),
    ),
    ".permute(0, 3, 1, 2)": aten(
        "conv2d",
        {**CONVOLUTION, "padding": (1, 2)},
        x=Tensor((1, 2, 3, 3), "float16", layout=Layout.channels_last(4)),
        w=Tensor((2, 2, 3, 3), "float16", layout=Layout(broadcast=(0,))),
    ),
    "# sliced, offset": aten(
        "gt",
        {"self": X, "other": -5.0},
        "Scalar",
        x=Tensor((2, 3), "float32", layout=Layout(gaps=(0, 1), offset=3)),
    ),
    "must not change": aten("neg", {"self": X}, x=Tensor((3,), "float32")),
    "torch.exp(x, out=out)": aten(
        "exp", {"self": X, "out": W}, "out", x=Tensor((3,), "float32"), w=Tensor((3,), "float32")
    ),
    "other.copy_(t)": Program(
        "aten",
        {"x": Tensor((3,), "int32"), "w": Tensor((3,), "float32")},
        (
            Node("aten.mul", {"self": X, "other": W}, ("y",), "Tensor"),
            Node("aten.copy_", {"self": W, "src": Ref("y")}, ("z",)),
        ),
        (),
    ),
    "torch.autograd.grad": Program(
        "aten",
        {"x": Tensor((3,), "float32", requires_grad=True), "w": Tensor((3,), "float32", ONES)},
        (
            Node("aten.tanh", {"self": X}, ("y",)),
            Node(GRADIENT, {"outputs": (Ref("y"),), "inputs": (X,), "grad_outputs": (W,)}, ("g",)),
        ),
        ("g",),
    ),
    "earlier_1(x)": replace(leaky_relu(0.25), earlier=(leaky_relu(0.5),)),
}


@pytest.mark.parametrize("phrase", TORCH_CASES)
def test_a_pytorch_repro_reads_well_and_tells_faulty_from_fixed(phrase, torch_checker, scripts, tmp_path):
    program = TORCH_CASES[phrase]
    outcome = torch_checker.check(program)
    assert outcome.verdict is Verdict.WRONG
    text = assert_tells_faulty_from_fixed(
        scripts, tmp_path, Finding("a", program, outcome), target_of(torch_checker)
    )
    assert phrase in text
    assert text.count("\n") < 40


def test_a_result_that_is_never_written_does_not_pass_as_zeros(torch_checker, scripts, tmp_path):
    zeros = Tensor((64, 64), "float16", Recipe("full", high=0))
    program = aten(
        "mm", {"self": X, "mat2": W, "out_dtype": Symbol("dtype", "float32")}, "dtype", x=zeros, w=zeros
    )
    finding = Finding("a", program, torch_checker.check(program))
    fixed = (str(planted.preload(tmp_path, "matmul_out_dtype_supplied")),)
    assert "mallopt" in assert_tells_faulty_from_fixed(
        scripts, tmp_path, finding, target_of(torch_checker), fixed
    )
    on_a_device = write(tmp_path / "device", finding, replace(target_of(torch_checker), name="torch:cpu:0"))
    assert "del junk" in on_a_device.read_text() and scripts.run(on_a_device)[0] == 1
    declined = write(tmp_path / "stock", finding, replace(target_of(torch_checker), preloads=()))
    assert scripts.run(declined)[0] == 2


@pytest.mark.parametrize(
    ("program", "verdict", "symptom"),
    [
        (onnx("Neg", "int64"), Verdict.WRONG, Symptom.VALUES),
        (onnx("Sin", key="input"), Verdict.IMPRECISE, Symptom.VALUES),
        (onnx("Sign", key="input"), Verdict.WRONG, Symptom.SHAPE),
        (onnx("Round"), Verdict.WRONG, Symptom.DTYPE),
        (onnx("Relu"), Verdict.WRONG, Symptom.INPUT_CHANGED),
        (onnx("Floor"), Verdict.CRASH, Symptom.THREW),
        (onnx("Tanh", key="input"), Verdict.CRASH, Symptom.DIED),
        (onnx("Ceil"), Verdict.CRASH, Symptom.HUNG),
        (replace(onnx("Softplus"), earlier=(onnx("Softsign", key="input"),)), Verdict.WRONG, Symptom.VALUES),
    ],
    ids=lambda value: value.ops[0] if isinstance(value, Program) else value.value,
)
def test_an_onnx_repro_covers_each_symptom(program, verdict, symptom, ort_checker, scripts, tmp_path):
    outcome = ort_checker.check(program)
    assert (outcome.verdict, outcome.symptom) == (verdict, symptom)
    target = replace(target_of(ort_checker), patience=0.9)
    text = assert_tells_faulty_from_fixed(scripts, tmp_path, Finding("a", program, outcome), target)
    assert text.count("\n") < 40


def test_a_flaky_repro_repeats(ort_checker, scripts, tmp_path):
    program = onnx("Sigmoid")
    outcome = next(outcome for _ in range(99) if (outcome := ort_checker.check(program)).verdict.faulty)
    assert_tells_faulty_from_fixed(
        scripts, tmp_path, Finding("a", program, outcome, rate=0.25), target_of(ort_checker)
    )
    once = write(tmp_path / "once", Finding("a", program, outcome), target_of(ort_checker))
    assert scripts.run(once)[0] == 0


def test_an_onnx_repro_needs_no_ml_dtypes_for_bfloat16(ort_checker, scripts, tmp_path):
    program = onnx("Transpose", "bfloat16", "data")
    expected = dialect("onnx").evaluate(program)
    outcome = judge(program, expected, {"y": dtypes.convert(expected.values["y"].data + 1, "bfloat16")})
    assert_tells_faulty_from_fixed(scripts, tmp_path, Finding("a", program, outcome), target_of(ort_checker))


def test_a_repro_keeps_the_options_and_exits_2_without_its_preload(tmp_path):
    preload = tmp_path / 'it\'s a "plug-in"\n.py'
    preload.write_text(FAULTY_RUNTIME.read_text())
    spec = BackendSpec.parse("onnxruntime", None, [preload], {"graph_optimization_level": "ORT_DISABLE_ALL"})
    with Checker(Worker(spec)) as checker:
        script = write(
            tmp_path / "f", Finding("a", onnx("Neg"), checker.check(onnx("Neg"))), target_of(checker)
        )
    assert "ORT_DISABLE_ALL" in script.read_text()
    assert subprocess.run([sys.executable, script], cwd="/", capture_output=True).returncode == 1
    preload.unlink()
    assert subprocess.run([sys.executable, script], cwd="/", capture_output=True).returncode == 2


def test_a_repro_exits_2_without_its_runtime(ort_checker, tmp_path):
    program = onnx("Neg")
    script = write(tmp_path / "f", Finding("a", program, ort_checker.check(program)), target_of(ort_checker))
    assert subprocess.run([sys.executable, "-I", "-S", script], capture_output=True).returncode == 2


@pytest.mark.parametrize("name", ['"""\nraise SystemExit(7)\n"""', "');raise SystemExit(7)#", "sys", "\\"])
def test_names_never_become_code(name, torch_checker, ort_checker, scripts, tmp_path):
    for checker, program in ((torch_checker, TORCH_CASES["must not change"]), (ort_checker, onnx("Neg"))):
        program = program.renamed(lambda old: name if old == "x" else name + old)
        program = replace(program, nodes=(replace(program.nodes[0], name=name),))
        target = replace(target_of(checker), versions={name: name})
        script = write(tmp_path / program.dialect, Finding(name, program, checker.check(program)), target)
        assert scripts.run(script)[0] == 1


@pytest.mark.parametrize(
    "dtype",
    ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "complex64", "int64", "uint64", "bool"],
)
def test_extreme_values_are_written_exactly(dtype, torch_checker, scripts, tmp_path):
    if dtypes.is_float(dtype):
        form = dtypes.float_format(dtype)
        values = np.array([form.largest, -form.smallest_normal / 2, 1 / 3, np.nan, -0.0, -np.inf])
    else:
        values = np.array(dtypes.integer_range(dtype), dtype)
    program = aten("clone", {"self": X}, x=Tensor.of(dtypes.convert(values, dtype)))
    expected = dialect("aten").evaluate(program)
    outcome = judge(program, expected, {"y": program.inputs["x"].values[::-1]})
    changed = Outcome(Verdict.WRONG, "", Symptom.INPUT_CHANGED, subject="x", expected=expected)
    target = replace(target_of(torch_checker), preloads=())
    for folder, finding in (
        ("values", Finding("a", program, outcome)),
        ("input", Finding("a", program, changed)),
    ):
        status, output = scripts.run(write(tmp_path / folder, finding, target))
        assert status == 0, output
