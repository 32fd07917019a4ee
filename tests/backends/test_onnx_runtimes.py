"""The adapters of ONNX Runtime, OpenVINO and tinygrad, against the real runtimes."""

import os
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import planted
import pytest

from opvet._backends import BackendSpec, ReplyStatus, Worker
from opvet._errors import UsageError

RUNTIMES = ("onnxruntime", "openvino", "tinygrad:cpu")
F32 = {"INFERENCE_PRECISION_HINT": "f32"}

SPELT_OUT_NORM = """(float[3, 3] x) => (float[3, 3] y)
    <float two = {2}, float eps = {1e-5}, float[3] s = {1, 2, 3}, float[3] b = {0, 1, 0}> {
    m = ReduceMean <axes = [-1]> (x)  c = Sub(x, m)  q = Pow(c, two)
    v = ReduceMean <axes = [-1]> (q)  e = Add(v, eps)  d = Sqrt(e)
    n = Div(c, d)  t = Mul(n, s)  y = Add(t, b)
}"""


def model(graph, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {graph}')


def run(worker, graph, inputs, opset=21, **request):
    proto = model(graph, opset)
    outputs = [output.name for output in proto.graph.output]
    case = {"model": proto.SerializeToString(), "inputs": list(inputs.items()), "outputs": outputs}
    return worker.ask({"do": "run", "case": case, **request}, 120)


@pytest.fixture(scope="module")
def workers():
    options = {"openvino": F32}
    started = {name: Worker(BackendSpec.parse(name, options=options.get(name))) for name in RUNTIMES}
    yield started
    for worker in started.values():
        worker.stop()


@pytest.fixture(params=RUNTIMES)
def worker(request, workers):
    return workers[request.param]


def test_results_keep_their_order_dtype_and_shape(worker):
    graph = """(float[2] unused, float[2] x, int32 k) => (int32 n, float[2] copy, bool[2] sign) {
        copy = Identity(x)  n = Neg(k)  zero = Constant <value = float {0}> ()  sign = Less(x, zero) }"""
    inputs = {"unused": np.zeros(2, np.float32), "x": np.float32([-1, 2]), "k": np.array(3, np.int32)}
    results = run(worker, graph, inputs).results
    assert [(result.dtype.name, result.tolist()) for result in results] == [
        ("int32", -3),
        ("float32", [-1, 2]),
        ("bool", [True, False]),
    ]


def test_an_unknown_operator_is_declined(worker):
    reply = run(worker, "(float[1] x) => (float[1] y) { y = Unheard(x) }", {"x": np.float32([1])})
    assert reply.status is ReplyStatus.DECLINED


@pytest.mark.parametrize("runtime", RUNTIMES[:2])
def test_types_that_numpy_lacks_go_in_and_come_out(workers, runtime):
    graph = """(int4[3] x, float scale, bfloat16[3] h) => (bfloat16[3] y, int4[3] q) {
        d = DequantizeLinear(x, scale)  f = Cast <to = 1> (h)  s = Add(d, f)
        y = Cast <to = 16> (s)  q = QuantizeLinear <output_dtype = 22> (f, scale) }"""
    inputs = {
        "x": np.array([1, -8, 7], ml_dtypes.int4),
        "scale": np.array(2, np.float32),
        "h": np.array([4, -6, 2], ml_dtypes.bfloat16),
    }
    y, q = run(workers[runtime], graph, inputs).results
    assert (y.dtype, y.astype(float).tolist()) == (ml_dtypes.bfloat16, [6, -22, 16])
    assert (q.dtype, q.astype(int).tolist()) == (ml_dtypes.int4, [2, -3, 1])


def test_the_script_runs_with_the_runtime_alone(worker, tmp_path):
    onnx.save(model("(float[2] x) => (float[2] y) { y = Neg(x) }"), tmp_path / "model.onnx")
    script = worker.describe().script
    lines = [
        "import sys; sys.modules['opvet'] = sys.modules['openvino_telemetry'] = None",
        "import numpy as np",
        script["imports"],
        "model, inputs = 'model.onnx', {'x': np.float32([1, 2])}",
        script["run"],
        "print(outputs[0].tolist())",
    ]
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(lines)], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.strip() == "[-1.0, -2.0]", done.stderr


def test_every_switch_is_accepted(worker):
    switches = worker.describe().switches
    finer = [each for coarse in switches for each in coarse.get("finer", ())]
    for switch in [*switches, *finer]:
        graph, inputs = "(float[2] x) => (float[2] y) { y = Neg(x) }", {"x": np.float32([1, 2])}
        assert run(worker, graph, inputs, options=switch["options"]).results[0].tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("backend", "options", "words"),
    [
        ("onnxruntime:CUDAExecutionProvider", {}, "pip install onnxruntime-gpu"),
        ("onnxruntime:cdua", {}, "Did you mean cuda"),
        ("onnxruntime", {"graph_optimisation_level": "0"}, "Did you mean graph_optimization_level"),
        ("onnxruntime", {"graph_optimization_level": "none"}, "choose from ORT_DISABLE_ALL"),
        ("onnxruntime", {"disabled_optimizers": "PadFusion"}, "Did you mean Pad_Fusion"),
        ("onnxruntime", {"disabled_optimizers": "RemoveDuplicateCastTransformer"}, "nothing it can turn off"),
        ("onnxruntime", {"session.disable_prepack": "1"}, "no session entry"),
        ("openvino:npu", {}, "no device NPU"),
        ("openvino", {"INFERENCE_PRECISION": "f32"}, "Did you mean INFERENCE_PRECISION_HINT"),
        ("openvino", {"INFERENCE_PRECISION_HINT": "fp32"}, "choose from f32"),
        ("tinygrad:null", {}, "no device NULL"),
        ("tinygrad", {"NOPT": "1"}, "Did you mean NOOPT"),
    ],
)
def test_what_cannot_be_had_is_refused_with_its_cure(backend, options, words):
    with (
        Worker(BackendSpec.parse(backend, options=options)) as worker,
        pytest.raises(UsageError, match=words),
    ):
        worker.describe()


def test_onnxruntime_options_reach_the_session_and_the_script(tmp_path):
    saved = tmp_path / "optimised.onnx"

    def ops_after(worker, **options):
        options["optimized_model_filepath"] = str(saved)
        run(worker, SPELT_OUT_NORM, {"x": np.eye(3, dtype=np.float32)}, 17, options=options)
        return {node.op_type for node in onnx.load(saved).graph.node}

    options = {"graph_optimization_level": "ORT_ENABLE_BASIC", "session.disable_prepacking": "1"}
    with Worker(BackendSpec.parse("onnxruntime:CPU", options=options)) as worker:
        assert ops_after(worker) == {"LayerNormalization"}
        assert "Pow" in ops_after(worker, graph_optimization_level="ORT_DISABLE_ALL")
        assert "Pow" in ops_after(worker, disabled_optimizers="LayerNormFusionL1")
        script = worker.describe().script["run"]
    assert "ort.GraphOptimizationLevel.ORT_ENABLE_BASIC" in script
    assert "add_session_config_entry('session.disable_prepacking', '1')" in script


def test_onnxruntime_names_transformers_and_rules(workers):
    finer = workers["onnxruntime"].describe().switches[0]["finer"]
    names = {switch["options"].get("disabled_optimizers") for switch in finer}
    assert {"Pad_Fusion", "ConstantFolding", "QDQSelectorActionTransformer"} <= names


def test_the_cast_switch_keeps_only_what_the_runtime_would_merge(workers, tmp_path):
    def casts_left(first, **options):
        graph = f"(int8[2] x) => (double[2] y) {{ t = Cast <to = {first}> (x)  y = Cast <to = 11> (t) }}"
        options["optimized_model_filepath"] = str(tmp_path / "saved.onnx")
        assert len(run(workers["onnxruntime"], graph, {"x": np.int8([1, 2])}, options=options).results) == 1
        saved = onnx.load(tmp_path / "saved.onnx").graph
        return len(saved.node), len(saved.output)

    (switch,) = (
        s for s in workers["onnxruntime"].describe().switches if "DuplicateCast" in s.get("name", "")
    )
    assert casts_left(onnx.TensorProto.INT32) == (1, 1)
    assert casts_left(onnx.TensorProto.INT32, **switch["options"]) == (2, 2)
    assert casts_left(onnx.TensorProto.BOOL, **switch["options"]) == (2, 1)


def test_a_provider_that_leaves_the_work_to_the_cpu_is_no_pass(tmp_path):
    graph, inputs = "(float[1] x) => (float[1] y) { y = Neg(x) }", {"x": np.float32([1])}
    onnx.save(model(graph), tmp_path / "model.onnx")
    own_file = {"model": str(tmp_path / "model.onnx"), "inputs": list(inputs.items()), "outputs": ["y"]}
    with Worker(BackendSpec.parse("onnxruntime:azure")) as worker:  # it has no kernel for any ONNX operator
        assert run(worker, graph, inputs).status is ReplyStatus.DECLINED
        reply = worker.ask({"do": "run", "case": own_file}, 60)
        assert reply.status is ReplyStatus.DECLINED and "no node was placed" in reply.reason


def test_a_rejected_argument_declines_and_another_error_crashes(workers, tmp_path):
    gather = "(float[2] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"
    assert (
        run(workers["onnxruntime"], gather, {"x": np.float32([1, 2]), "i": np.array([5])}).status
        is ReplyStatus.DECLINED
    )
    product = "(float[1, 1] x) => (float[1, 1] y) <float[1, 1] w = {2}> { y = MatMul(w, x) }"
    inputs = {"x": np.float32([[1]])}
    assert run(workers["onnxruntime"], product, inputs).status is ReplyStatus.RAN
    preload = planted.preload(tmp_path, "ort_constant_input_throws")
    with Worker(BackendSpec.parse("onnxruntime", preloads=[preload])) as worker:
        assert run(worker, product, inputs).status is ReplyStatus.THREW


def test_a_kernels_limit_on_shapes_declines(workers):
    graph = "(float[1, 1, 1, 1, 1] x) => (float[1, 1, 1, 1, 1] y) { y = LRN <size = 1> (x) }"
    assert (
        run(workers["onnxruntime"], graph, {"x": np.ones((1,) * 5, np.float32)}).status
        is ReplyStatus.DECLINED
    )


_LIMITED_WHEN_OPTIMISED = """
import onnxruntime as ort

stock = ort.InferenceSession.run

def run(session, *arguments):
    if session.get_session_options().graph_optimization_level != ort.GraphOptimizationLevel.ORT_DISABLE_ALL:
        raise RuntimeError("shape.NumDimensions() == 4 was false.")
    return stock(session, *arguments)

ort.InferenceSession.run = run
"""


def test_a_limit_that_only_the_optimised_graph_meets_crashes(tmp_path):
    preload = tmp_path / "limited.py"
    preload.write_text(_LIMITED_WHEN_OPTIMISED)
    with Worker(BackendSpec.parse("onnxruntime", preloads=[str(preload)])) as worker:
        assert (
            run(worker, "(float[1] x) => (float[1] y) { y = Abs(x) }", {"x": np.float32([1])}).status
            is ReplyStatus.THREW
        )


def test_openvino_states_that_it_narrows_doubles(workers):
    reply = run(
        workers["openvino"], "(double[1] x) => (double[1] y) { y = Add(x, x) }", {"x": np.array([0.1])}
    )
    assert reply.results[0][0] == np.float32(0.2)
    assert reply.precision["everywhere"] == {"float64": "float32"}


def test_tinygrad_gives_the_kernel_also_when_it_is_cached_and_follows_a_switch(workers):
    def source(**options):
        graph, inputs = "(float[8] x) => (float[8] y) { y = Abs(x) }", {"x": np.ones(8, np.float32)}
        reply = run(workers["tinygrad:cpu"], graph, inputs, want_kernel=True, options=options)
        return re.sub(r"n\d+\(", "(", reply.kernel["source.c"])  # 0.11 numbers a name that it has used

    first = source()
    assert "void E_" in first
    assert source(NOOPT="1") != first
    assert source() == first


def test_tinygrad_options_are_set_before_a_preload_imports_it(tmp_path):
    preload = tmp_path / "early.py"
    preload.write_text("import tinygrad.helpers\nassert tinygrad.helpers.NOOPT.value == 1\n")
    with Worker(BackendSpec.parse("tinygrad:python", preloads=[preload], options={"NOOPT": 1})) as worker:
        assert worker.describe().device == "python"


def test_tinygrad_without_any_device_names_the_cure(tmp_path):
    preload = tmp_path / "bare.py"
    preload.write_text("import tinygrad.device\ntinygrad.device.ALL_DEVICES.clear()\n")
    with (
        Worker(BackendSpec.parse("tinygrad", preloads=[preload])) as worker,
        pytest.raises(UsageError, match="Install clang"),
    ):
        worker.describe()


PLUG_IN = """
import numpy as np


class Backend:
    def __init__(self, device, options):
        self.device = device or "cpu"

    def describe(self):
        return {"dialect": "onnx", "device": self.device, "versions": {"negator": "1.0"}}

    def load(self, case, options):
        return [array for _, array in case["inputs"]]

    def run(self, loaded):
        return [np.negative(array) for array in loaded]

    def script(self, options):
        return {"imports": "", "run": "outputs = [-array for array in inputs.values()]"}
"""


def test_another_package_adds_a_backend_without_being_imported(tmp_path, monkeypatch):
    (package := tmp_path / "negator").mkdir()
    (package / "__init__.py").write_text("raise ImportError('the runtime is only in the other interpreter')")
    (package / "adapter.py").write_text(PLUG_IN)
    (record := tmp_path / "negator-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: negator\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[opvet.backends]\nnegator = negator.adapter\n")
    monkeypatch.syspath_prepend(os.fspath(tmp_path))
    with Worker(BackendSpec.parse("negator:npu")) as worker:
        assert worker.describe().device == "npu"
        reply = run(worker, "(float[1] x) => (float[1] y) { y = Neg(x) }", {"x": np.float32([2])})
    assert reply.results[0].tolist() == [-2]
