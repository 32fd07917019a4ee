"""The MIGraphX adapter: on a stand-in module, and on MIGraphX's own `ref` target where it is installed."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from dialects.onnx.graphs import graph

import opvet
from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._judge import Verdict

STAND_IN = Path(__file__).parents[1] / "planted" / "rocm" / "migraphx.py"
INSTALLED = importlib.util.find_spec("migraphx") is not None
installed = pytest.mark.skipif(not INSTALLED, reason="MIGraphX is not installed")
PROGRAM = """\
import numpy as np
p = migraphx.program()
m = p.get_main_module()
x = m.add_parameter("x", migraphx.shape(lens=[2, 3, 6, 6], strides=[108, 1, 18, 3]))
w = m.add_literal(np.random.default_rng().standard_normal((4, 3, 3, 3), np.float32))
m.add_return([m.add_instruction(migraphx.op("convolution", padding=[1, 2]), [x, w])])
"""
X = np.float32([[1, -2], [3, 4]])


def worker(device="ref", preloads=(STAND_IN,), **options):
    return Worker(BackendSpec.parse(f"migraphx:{device}", preloads=preloads, options=options))


@pytest.fixture(
    scope="module", params=[[STAND_IN], pytest.param([], marks=installed)], ids=["stand-in", "real"]
)
def ref(request):
    with Checker(worker(preloads=request.param)) as checker:
        yield checker


@pytest.mark.parametrize("x", [X, X.T[:1], np.float32(2), np.int64([3])], ids=range(4))
def test_inputs_and_results_keep_their_shapes_though_migraphx_has_no_rank_0(ref, x):
    case = graph(
        "y = Neg(x) z = ReduceSum<keepdims=0>(x)" if x.ndim else "y = Neg(x) z = Abs(x)", 18, "y z", x=x
    )
    assert ref.check(case).verdict is Verdict.OK


def test_bfloat16_goes_in_and_out_though_its_api_has_no_such_buffers(ref):
    assert ref.check(graph("y = Transpose(x)", x=X.astype(ml_dtypes.bfloat16))).verdict is Verdict.OK


@pytest.mark.parametrize(("body", "x"), [("y = NonZero(x)", X), ("y = Neg(x)", X[:0])])
def test_what_migraphx_cannot_represent_is_declined(ref, body, x):
    assert ref.check(graph(body, x=x)).verdict is Verdict.UNSUPPORTED


@installed
def test_a_variable_given_as_an_option_reaches_migraphx():
    case = graph(
        "p = Constant<value_ints=[0,0,0,0,0,1]>() t = Pad(x, p) y = MaxPool<kernel_shape=[1]>(t)", x=X[None]
    )
    with Checker(worker(preloads=(), MIGRAPHX_DISABLE_PASSES="eliminate_pad")) as checker:
        assert checker.check(case).verdict is Verdict.OK


def test_unequal_padding_is_found_with_its_switch_its_gpu_and_a_program_for_the_driver(tmp_path):
    path = tmp_path / "conv.py"
    path.write_text(PROGRAM)
    settings = {"backend": "migraphx:gpu", "preload": STAND_IN}
    report = opvet.verify(path, out=tmp_path / "run", **settings)
    [finding] = report.findings
    assert finding.switch == {"MIGRAPHX_DISABLE_MLIR": "1"} and "pads" in finding.trigger
    assert report.environment["architecture"] == "gfx1100"
    assert not any("could not run" in note for note in report.notes)
    assert (
        subprocess.run([sys.executable, report.folder / finding.repro], capture_output=True).returncode == 1
    )
    written = report.folder / finding.folder / "migraphx_program.py"
    assert 'migraphx.op("convolution", padding=' in written.read_text()

    cured = opvet.verify(path, out=tmp_path / "cured", options=finding.switch, **settings)
    assert cured.exit_status == 0 and cured.environment["MIGRAPHX_DISABLE_MLIR"] == "1"


@pytest.mark.slow
def test_the_walk_through_reaches_its_switch_and_says_that_the_fault_is_planted(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "convolution_with_unequal_padding.py"
    done = subprocess.run([sys.executable, script, "--out", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "PLANTED" in done.stdout and "--option MIGRAPHX_DISABLE_MLIR=1" in done.stdout


@pytest.mark.parametrize(
    ("device", "options", "cause"),
    [
        ("cpu", {}, "MIGRAPHX_ENABLE_CPU"),
        ("fpga", {}, "Choose from gpu, cpu, ref"),
        ("gpu", {"fastmath": "0"}, "Did you mean fast_math"),
    ],
)
def test_a_missing_target_or_a_bad_option_is_refused_with_its_cure(device, options, cause):
    with pytest.raises(opvet.UsageError, match=cause), worker(device, **options) as started:
        started.describe()


def test_an_empty_package_of_its_name_is_no_installation(tmp_path):
    empty = tmp_path / "placeholder.py"
    empty.write_text("import sys, types\nsys.modules['migraphx'] = types.ModuleType('migraphx')")
    with pytest.raises(opvet.UsageError, match=r"not installed.*ROCm"), worker("gpu", [empty]) as started:
        started.describe()


@pytest.fixture(scope="module")
def gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLANTED_UNWRITTEN", "1")
        started = worker("gpu")
    with Checker(started) as checker:
        yield checker


def test_integers_that_float32_spoils_are_wrong_and_the_report_says_why(gpu):
    assert gpu.check(graph("y = Add(x, x)", x=np.int64([3, -(2**22)]))).verdict is Verdict.OK
    assert gpu.check(graph("y = Add(x, x)", x=np.int64([3, 2**24 + 1]))).verdict is Verdict.WRONG
    [note] = gpu.backend.notes
    assert "int64" in note and "in float32" in note


def test_doubles_are_judged_as_float32_only_with_fast_math(gpu):
    case = graph("y = Add(x, x)", x=np.float64([0.1, 0.7]))
    fast, exact = gpu.check(case), gpu.check(case, options={"fast_math": "0"})
    assert (fast.verdict, fast.precision.everywhere) == (Verdict.OK, {"float64": "float32"})
    assert (exact.verdict, exact.precision.everywhere) == (Verdict.OK, {})


def test_a_gpu_kernel_that_writes_nothing_does_not_pass_on_a_stale_answer(gpu):
    outcome = gpu.check(graph("y = Relu(x)", x=X))
    assert outcome.verdict is Verdict.WRONG and np.isnan(outcome.actual["y"]).all()
    assert gpu.check(graph("y = Neg(x)", x=X)).verdict is Verdict.OK
