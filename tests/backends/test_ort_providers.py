"""ONNX Runtime's providers for hardware that the tests lack, on stand-ins that behave as their sources do."""

import functools
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import pytest
from dialects.onnx.graphs import graph

import opvet
from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._backends.worker.adapters.onnx_proto import unary_model
from opvet._backends.worker.adapters.ort_providers import narrowing
from opvet._judge import Verdict

STAND_IN = Path(__file__).parents[1] / "planted" / "ort_providers.py"
X = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)
PRODUCT, SMALL = graph("y = MatMul(x, x)", x=X), graph("y = Mul(x, x)", x=X[0, :3])
HALF = {"float32": "float16"}


def start(provider, **options):
    return Checker(Worker(BackendSpec.parse(f"onnxruntime:{provider}", preloads=[STAND_IN], options=options)))


@pytest.fixture(scope="module")
def on():
    with ExitStack() as stack:
        yield functools.cache(lambda provider: stack.enter_context(start(provider)))


@pytest.mark.parametrize(
    ("provider", "options", "held"),
    [
        ("qnn", {}, "float16"),
        ("qnn", {"backend_type": "gpu"}, None),
        ("coreml", {}, "float16"),
        ("coreml", {"MLComputeUnits": "CPUOnly"}, None),
        ("coreml", {"ModelFormat": "MLProgram"}, None),
        ("openvino", {}, None),
        ("openvino", {"device_type": "GPU.1"}, "float16"),
        ("openvino", {"device_type": "NPU"}, "float16"),
        ("openvino", {"device_type": "GPU", "precision": "FP32"}, None),
    ],
)
def test_float16_is_allowed_just_where_the_provider_computes_in_it(on, provider, options, held):
    outcome = on(provider).check(PRODUCT, options=options)
    assert (outcome.verdict, outcome.precision.everywhere.get("float32")) == (Verdict.OK, held)


@pytest.mark.parametrize(
    ("name", "options", "build", "held"),
    [
        ("QNN", {"backend_path": "C:\\qnn\\QnnHtp.dll"}, "CPU", "float16"),
        ("QNN", {"backend_path": "/opt/qnn/libQnnCpu.so"}, "CPU", None),
        ("QNN", {"htp_bf16_enable": "1"}, "CPU", "bfloat16"),
        ("OpenVINO", {}, "CPU-OPENVINO_GPU", "float16"),
        ("OpenVINO", {"device_type": "GPU_FP32"}, "CPU-OPENVINO_CPU", None),
        ("OpenVINO", {"device_type": "GPU", "precision": "ACCURACY"}, "CPU-OPENVINO_CPU", None),
        (
            "OpenVINO",
            {"load_config": '{"GPU": {"INFERENCE_PRECISION_HINT": "f32"}}'},
            "CPU-OPENVINO_GPU",
            None,
        ),
    ],
)
def test_each_way_to_choose_a_precision_is_read(name, options, build, held):
    assert narrowing(name, options, build)["everywhere"].get("float32") == held


@pytest.mark.parametrize("obeyed", [False, True])
def test_qnns_option_for_float32_counts_only_if_it_is_obeyed(obeyed, monkeypatch):
    if obeyed:
        monkeypatch.setenv("OLD_QAIRT", "1")
    with start("qnn", enable_htp_fp16_precision=0) as checker:
        outcome = checker.check(PRODUCT)
    assert (outcome.verdict, outcome.precision.everywhere) == (Verdict.OK, {} if obeyed else HALF)


def test_qnn_without_an_npu_is_refused_and_a_repro_takes_the_npu(on, monkeypatch):
    assert "type.name == 'NPU'" in on("qnn").backend.script["run"]
    monkeypatch.setenv("QNN_DEVICES", "CPU GPU")
    with start("qnn") as checker, pytest.raises(opvet.UsageError, match="found no NPU"):
        checker.worker.describe()


@pytest.mark.parametrize("options", [{}, {"ModelFormat": "MLProgram"}], ids=["neural network", "ML program"])
def test_a_case_on_core_mls_cpu_unit_passes_only_if_that_unit_was_asked_for(on, options):
    outcome = on("coreml").check(SMALL, options=options)
    assert outcome.verdict is Verdict.UNSUPPORTED and "CPU unit" in outcome.reason
    assert on("coreml").check(SMALL, options={**options, "MLComputeUnits": "CPUOnly"}).verdict is Verdict.OK


@pytest.mark.slow
def test_a_model_passes_on_core_ml_with_a_note_on_its_units(tmp_path):
    onnx.save(onnx.load_from_string(unary_model(b"Tanh", 64)), path := tmp_path / "model.onnx")
    report = opvet.verify(path, backend="onnxruntime:coreml", preload=STAND_IN, out=tmp_path / "run")
    assert report.exit_status == 0 and "float32 as float16" in report.precision
    assert any("compute unit" in note for note in report.notes)


def test_what_openvino_moves_from_the_npu_to_its_cpu_device_is_declined(on):
    outcome = on("openvino").check(graph("y = Sin(x)", x=X), options={"device_type": "NPU"})
    assert outcome.verdict is Verdict.UNSUPPORTED and "CPU device" in outcome.reason


def test_tensorrt_is_allowed_8_bits_only_where_they_are_asked_for(on):
    assert on("tensorrt").check(PRODUCT, options={"trt_int8_enable": "1"}).verdict is Verdict.OK
    assert on("tensorrt").check(PRODUCT).precision.matrix == {"float32": "tfloat32"}


@pytest.mark.parametrize(
    ("provider", "op", "verdict"),
    [
        ("tensorrt", "Sin", Verdict.UNSUPPORTED),
        ("dml", "Sin", Verdict.UNSUPPORTED),
        ("dml", "Cos", Verdict.UNSUPPORTED),
        ("dml", "Tan", Verdict.CRASH),
    ],
)
def test_a_refusal_at_the_run_is_no_crash(on, provider, op, verdict):
    assert on(provider).check(graph(f"y = {op}(x)", x=X)).verdict is verdict


def test_a_gpu_kernel_that_writes_nothing_does_not_pass_on_a_stale_answer(on):
    outcome = on("cuda").check(graph("y = Relu(x)", x=X))
    assert outcome.verdict is Verdict.WRONG and np.isnan(outcome.actual["y"]).all()
    healthy = graph("y = Neg(x) z = Identity(x) n = Neg(k)", 18, "y z n", x=X, k=np.array(1, np.int32))
    assert on("cuda").check(healthy).verdict is Verdict.OK
