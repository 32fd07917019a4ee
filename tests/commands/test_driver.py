"""The options and figures of `migraphx-driver verify`, on ONNX Runtime."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from dialects.onnx.graphs import graph, model

from opvet import _models as models
from opvet._backends import BackendSpec
from opvet._cli.verify import _shapes
from opvet._commands.verify import verify
from opvet._commands.verify.figures import figures, lines
from opvet._dialects import Evaluation, Model, Value
from opvet._dialects.onnx import evaluate, trace
from opvet._dialects.onnx.conversion import converted
from opvet._errors import UsageError
from opvet._judge import Outcome, Verdict
from opvet._session.session import Settings

PROGRAM = Path(__file__).parents[2] / "examples" / "models" / "unequal_padding.py"
LAYER = """g (float[batch, 2] x, int64[batch] mask, float[2] shift) => (float[batch, 2] y)
    <float[2, 2] w = {0.3, -1.27, 0.7, 0.1}> { t = MatMul(x, w) u = Add(t, shift) y = Softmax(u) }"""
X = np.float32([[1.001, -2], [0.5, 3]])


@pytest.fixture
def layer(tmp_path):
    path = tmp_path / "layer.onnx"
    path.write_bytes(model(LAYER, 17).SerializeToString())
    return path


def run(*words):
    command = [sys.executable, "-m", "opvet", "verify", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_program_for_the_driver_is_verified_on_onnx_runtime_with_its_figures(tmp_path):
    done = run(PROGRAM, "--input-dim", "@images", 1, 3, 9, 9, "--out", tmp_path)
    assert done.returncode == 0 and "onnxruntime" in done.stdout and "RMS error" in done.stdout
    assert "images float32[1, 3, 9, 9]" in done.stdout
    assert json.loads((tmp_path / "report.json").read_text())["model"]["outputs"][0]["rms_error"] < 1e-6


def test_lists_are_taken_as_the_driver_takes_them(layer, tmp_path):
    done = run(
        "--input-dim", "@x", 5, 2, "--fill1", "mask", "shift", layer, "--fill0", "x", "--out", tmp_path / "r"
    )
    assert done.returncode == 0
    assert "Filled with 0: x float32[5, 2]" in done.stdout
    assert "Filled with 1: mask int64[5], shift float32[2]" in done.stdout


@pytest.mark.parametrize("text", ["@a:0 1 30", "a:0=1,30", "a:0=1x30", "a:0:1,30", "a:0=[1, 30]"])
def test_a_shape_may_be_spelt_in_several_ways(text):
    assert _shapes([text, "@b 2 @c 3"]) == {"a:0": (1, 30), "b": (2,), "c": (3,)}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fills": {"z": 0}}, "--fill0 z: the model has no such input. It takes 'x'"),
        ({"shapes": {"x": (1, 2, 3)}}, "gives 3 extents"),
        ({"shapes": {"x": (1, 3)}}, "does not run"),
    ],
)
def test_options_that_do_not_suit_the_model_are_refused(layer, options, cause):
    with pytest.raises(UsageError, match=cause):
        models.load(layer, None, {}, 0, "onnx", models.DriverOptions(**options))


@pytest.mark.parametrize("conversions", [("fp16",), ("bf16",), ("int8",), ("int8", "fp16")])
def test_a_converted_model_passes_on_a_healthy_runtime(layer, tmp_path, conversions):
    settings = Settings(BackendSpec("onnxruntime"), out=tmp_path / "run")
    report = verify(layer, None, {}, settings, models.DriverOptions(conversions))
    assert report.exit_status == 0 and {"MatMul", "MatMulInteger"} & set(report.checked_ops)
    assert report.details["model"]["whole"]["verdict"] == "ok"
    assert sum(note.startswith("Converted to") for note in report.notes) == len(conversions)


def operand_types(program, op):
    [operands] = [
        each for node, each in zip(program.nodes, trace(program).operands, strict=True) if node.op == op
    ]
    return {tensor.dtype for tensor in operands.values()}


@pytest.mark.parametrize(("conversion", "dtype"), [("fp16", "float16"), ("bf16", "bfloat16")])
@pytest.mark.parametrize("native", [True, False])
def test_narrowing_keeps_the_edges_and_rounds_what_lies_between(conversion, dtype, native):
    body = "w = Constant<value=float[1, 2, 1] {1, 0}>() y = Conv(x, w)"
    case = graph(body, 17, x=X[None])
    narrow = converted(Model(case), (conversion,), lambda program: native)
    [result] = evaluate(narrow.program).values.values()
    assert result.dtype == narrow.program.inputs["x"].dtype == "float32"
    assert result.data[0, 0, 0] == X[0, 0].astype(dtype)
    assert operand_types(narrow.program, "Conv") == {dtype if native else "float32"}
    assert any("computed in float32" in note for note in narrow.notes) is not native


def test_narrowing_spares_shape_arithmetic_and_keeps_a_mask_finite():
    body = """low = Constant<value=float {-3.4e38}>() zero = Sub(x, x) t = Mul(zero, low)
        s = Shape(x) f = Cast<to=1>(s) r = Floor(f) n = Cast<to=7>(r) y = Reshape(t, n)"""
    narrow = converted(Model(graph(body, x=np.ones(2049, "f"))), ("fp16",), lambda program: True).program
    assert operand_types(narrow, "Floor") == {"float32"}
    assert not evaluate(narrow).values["y"].data.any()


def test_int8_gives_each_factor_127_steps_up_to_its_largest_value():
    case = graph(
        "w = Constant<value=float[2, 1] {1.27, 0.004}>() y = MatMul(x, w)", 9, x=np.float32([[2.6, 127]])
    )
    quantised = converted(Model(case), ("int8",), lambda program: True).program
    assert evaluate(quantised).values["y"].data.item() == pytest.approx(3 * 1.27)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    "body",
    [
        "b = Constant<value=float[2] {5, -5}>() y = Conv<pads=[1, 0]>(x, x, b)",
        "t = Flatten(x) c = Constant<value=float[1] {4}>() y = Gemm<transA=1, alpha=2.0, beta=0.5>(t, t, c)",
    ],
)
def test_int8_keeps_a_products_attributes_and_bias(body, native):
    case = graph(body, x=np.float32([[[127, 1], [2, -3]], [[4, 5], [-6, 7]]]))
    quantised = converted(Model(case), ("int8",), lambda program: native).program
    assert any(op.endswith("Integer") for op in quantised.ops) is native
    np.testing.assert_array_equal(evaluate(quantised).values["y"].data, evaluate(case).values["y"].data)


@pytest.mark.parametrize("verdict", [Verdict.OK, Verdict.WRONG])
def test_nan_that_the_judge_accepted_is_no_difference(verdict):
    expected = Evaluation({"cache": Value(np.float64([1, 0]), "float32")})
    found = figures(Outcome(verdict, expected=expected, actual={"cache": np.float32([1.001, np.nan])}))
    [line] = lines(found, verdict, False, False)
    assert ("at most 0.001" in line and "leaves out" in line) == (verdict is Verdict.OK)
    assert ("where one of them is infinite or NaN" in line) == (verdict is Verdict.WRONG)


def test_the_figures_are_defined_as_the_drivers():
    expected = Evaluation({"y": Value(np.float64([1, 2, np.inf, -4]), "float32")})
    actual = np.float32([np.nextafter(np.float32(1), 2), 8, np.inf, -4])
    [found] = figures(Outcome(Verdict.WRONG, expected=expected, actual={"y": actual}))
    assert (found.rms_error, found.max_diff, found.first_mismatch) == (pytest.approx(6 / 2 / 8), 6, 1)
