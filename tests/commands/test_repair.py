"""`repair` of ONNX models, on faults planted in ONNX Runtime."""

import json
import os
import time

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import planted
import pytest
from onnx.numpy_helper import from_array

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import OutOfTime
from opvet._commands.repair import repair
from opvet._diagnose.pipeline import Diagnosis
from opvet._dialects.onnx import trace
from opvet._dialects.onnx.model import Feeding, open_model
from opvet._errors import UsageError
from opvet._remedy.onnx.editor import OnnxEditor
from opvet._session.session import Settings

HEADER = '<ir_version: 10, opset_import: ["": 18, "local": 1]>'
CONV = "Conv <pads = [1, 2, 1, 2]>"
BODIES = {
    "plain": f"{{ c = {CONV} (x, w)  y = Relu(c) }}",
    "function": f"""{{ c = local.Layer(x, w)  y = Relu(c) }}
        <domain: "local", opset_import: ["": 18]> Layer (a, b) => (c) {{ c = {CONV} (a, b) }}""",
}


def save(path, body="plain", **how):
    signature = "net (float[batch, 3, height, 6] x) => (float[batch, 4, height, 8] y)"
    model = onnx.parser.parse_model(f"{HEADER} {signature} {BODIES[body]}")
    weights = np.random.default_rng(0).standard_normal((4, 3, 3, 3), np.float32)
    model.graph.initializer.append(from_array(weights, "w"))
    model.graph.node[0].name, model.graph.node[1].name = "layer", "activation"
    model.graph.node[0].doc_string = "the first layer"
    model.metadata_props.add(key="author", value="someone")
    onnx.save(model, path, **how)
    return path


def run_repair(source, target, *preloads, **settings):
    settings = Settings(
        BackendSpec.parse("onnxruntime", preloads=preloads), out=source.parent / "run", **settings
    )
    return repair(source, target, None, {"batch": 2, "height": 5} if source.stem == "net" else {}, settings)


def agrees_on_the_faulty_backend(path, original, preload):
    """At extents that the repair has not seen, against the stock runtime's result for the original."""
    x = np.random.default_rng(1).standard_normal((3, 3, 9, 6), np.float32)
    (expected,) = onnxruntime.InferenceSession(original).run(None, {"x": x})
    with Worker(BackendSpec.parse("onnxruntime", preloads=[preload])) as worker:
        case = {"model": str(path), "inputs": [("x", x)], "outputs": ["y"]}
        (actual,) = worker.ask({"do": "run", "case": case}, 60).results
    return np.allclose(actual, expected, atol=1e-4)


@pytest.fixture(scope="module")
def fault(tmp_path_factory):
    return planted.preload(tmp_path_factory.mktemp("fault"), "ort_conv_unequal_padding")


def test_only_the_faulty_node_is_rewritten_and_the_result_is_right(tmp_path, fault):
    source = save(tmp_path / "net.onnx", save_as_external_data=True, location="net.bin", size_threshold=0)
    before = source.read_bytes(), (tmp_path / "net.bin").read_bytes()
    target = tmp_path / "elsewhere" / "fixed.onnx"
    report = run_repair(source, target, fault)

    assert report.exit_status == 0
    section = json.loads((report.folder / "report.json").read_text())["repair"]
    assert section["verified"]
    assert [(each["remedy"], each["nodes"]) for each in section["rewrites"]] == [
        ("pad explicitly", ["layer"])
    ]
    assert section["latency"]["repaired"] > 0
    assert before == (source.read_bytes(), (tmp_path / "net.bin").read_bytes())
    assert sorted(os.listdir(target.parent)) == ["fixed.onnx", "fixed.onnx.data"]
    old, new = onnx.load(source), onnx.load(target)
    onnx.checker.check_model(new, full_check=True)
    for part in ("input", "output", "initializer"):
        assert getattr(new.graph, part) == getattr(old.graph, part)
    assert (new.metadata_props, new.opset_import) == (old.metadata_props, old.opset_import)
    nodes = {node.name: node for node in new.graph.node}
    assert nodes["activation"] == old.graph.node[1]
    assert (nodes["layer"].output, nodes["layer"].doc_string) == (["c"], "the first layer")
    assert agrees_on_the_faulty_backend(target, source, fault)
    assert not agrees_on_the_faulty_backend(source, source, fault)


def test_without_a_time_the_search_ends_at_its_own_limit_and_claims_nothing(tmp_path, fault, monkeypatch):
    monkeypatch.setattr("opvet._commands.repair.rounds._SEARCH_SECONDS", 1e-6)
    report = run_repair(save(tmp_path / "net.onnx"), tmp_path / "fixed.onnx", fault)
    assert report.exit_status == 1 and not report.details["repair"]["rewrites"]


def test_sparse_packed_and_linked_weights_and_an_output_of_maps_survive_a_rewrite(tmp_path):
    graph = """g (float[1, 2] x) => (float[1, 2] y, seq(map(int64, float)) z) {
        w = Cast<to = 1>(packed)  s = Add(sparse, w)  t = Mul(x, s)  y = Relu(t)
        z = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(y) }"""
    old = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 1]> {graph}')
    old.graph.initializer.append(from_array(np.array([3, -2], ml_dtypes.int4), "packed"))
    parts = from_array(np.float32([5]), "sparse"), from_array(np.int64([1]))
    old.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2]))
    source, target = tmp_path / "old.onnx", tmp_path / "new.onnx"
    onnx.save(old, source, save_as_external_data=True, location="old.bin", size_threshold=0)
    (tmp_path / "backup.bin").hardlink_to(tmp_path / "old.bin")

    model = open_model(source, Feeding({"x": np.float32([[1, 2]])}))
    recorded = trace(model.program)
    editor, relu = OnnxEditor(source, model, recorded), recorded.cut([3])
    (formula,) = (remedy for remedy in editor.remedies if remedy.name == "use ONNX's own definition")
    editor.replace(relu, formula.rewrite(relu, [0]))
    editor.save(target)

    new = onnx.load(target, load_external_data=False).graph
    assert "Relu" not in [node.op_type for node in new.node]
    assert (new.output, new.sparse_initializer) == (old.graph.output, old.graph.sparse_initializer)
    assert (tmp_path / "new.onnx.data").read_bytes() == (tmp_path / "old.bin").read_bytes()
    y, z = onnxruntime.InferenceSession(target).run(None, {"x": np.float32([[1, 2]])})
    assert (y.tolist(), z) == ([[3, 6]], [{0: 3, 1: 6}])


def test_a_fault_inside_a_local_function_is_repaired(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "opvet._commands.verify._diagnose", lambda *_: None
    )  # the test above has the same fault
    # The plant looks only at the main graph, so it is made to see what the runtime sees.
    preload = tmp_path / "inlining.py"
    preload.write_text(
        planted.source("ort_conv_unequal_padding")
        + "import onnx, onnx.inliner\nload = onnx.load\n"
        + "onnx.load = lambda path: onnx.inliner.inline_local_functions(load(path))\n"
    )
    source = save(tmp_path / "net.onnx", "function")
    assert not agrees_on_the_faulty_backend(source, source, preload)
    assert run_repair(source, tmp_path / "fixed.onnx", preload).exit_status == 0
    assert agrees_on_the_faulty_backend(tmp_path / "fixed.onnx", source, preload)


def test_a_diagnosis_that_would_never_end_leaves_most_of_the_budget_to_the_repair(
    tmp_path, fault, monkeypatch
):
    clock, spent = time.monotonic, []

    def use_it_all(diagnosis, seconds):
        spent.append(seconds + 1e-3)
        raise OutOfTime

    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(spent))
    monkeypatch.setattr(Diagnosis, "run", use_it_all)
    report = run_repair(save(tmp_path / "net.onnx"), tmp_path / "fixed.onnx", fault, seconds=200)
    assert (report.exit_status, report.details["repair"]["verified"]) == (0, True)
    assert 0 < sum(spent) < 100


def test_a_healthy_model_is_copied_unchanged(tmp_path):
    source = save(tmp_path / "net.onnx")
    report = run_repair(source, tmp_path / "fixed.onnx")
    assert (report.exit_status, report.findings) == (0, ())
    assert onnx.load(tmp_path / "fixed.onnx") == onnx.load(source)


def test_a_crash_on_a_constant_operand_is_repaired(tmp_path):
    graph = "g (float[2, 3] x) => (float[2, 3] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(w, x) }"
    onnx.save(onnx.parser.parse_model(f"{HEADER} {graph}"), source := tmp_path / "product.onnx")
    report = run_repair(
        source, tmp_path / "fixed.onnx", planted.preload(tmp_path, "ort_constant_input_throws")
    )
    assert [finding.verdict for finding in report.findings] == ["crash"]
    assert (report.exit_status, report.details["repair"]["verified"]) == (0, True)


def test_a_fault_without_a_remedy_is_named_and_no_file_is_written(tmp_path):
    preload = tmp_path / "sine.py"
    preload.write_text(
        planted.source()
        + "from planted.ort import Rewrite\n\n\n@Rewrite\ndef cosine(graph):\n"
        + "    for node in graph.nodes('Sin'):\n        node.op_type, graph.changed = 'Cos', True\n\n\n"
        + "cosine.install()\n"
    )
    graph = "g (float[2] x) => (float[2] y) { y = Sin(x) }"
    onnx.save(onnx.parser.parse_model(f"{HEADER} {graph}"), source := tmp_path / "sine.onnx")
    report = run_repair(source, tmp_path / "fixed.onnx", preload)
    assert (report.exit_status, report.details["repair"]["verified"]) == (1, False)
    assert "no remedy passed" in report.details["repair"]["remaining"][0]
    assert not (tmp_path / "fixed.onnx").exists()


def repaired_with(tmp_path, monkeypatch, graph, plant, inputs):
    """The report, and a function that runs the written file on the faulty backend."""
    monkeypatch.setattr("opvet._commands.verify._diagnose", lambda *_: None)
    preload, source, target = tmp_path / "plant.py", tmp_path / "model.onnx", tmp_path / "fixed.onnx"
    preload.write_text(
        planted.source()
        + f"from planted.ort import Rewrite\n\n\n@Rewrite\ndef fault(graph):\n{plant}\n\nfault.install()\n"
    )
    onnx.save(onnx.parser.parse_model(f"{HEADER} {graph}"), source)
    spec = BackendSpec.parse("onnxruntime", preloads=[preload])
    report = repair(source, target, inputs, {}, Settings(spec, out=tmp_path / "run"))

    def run(x):
        with Worker(spec) as worker:
            case = {"model": str(target), "inputs": [("x", x)], "outputs": ["y"]}
            return worker.ask({"do": "run", "case": case}, 60).results[0]

    return report, run


def test_a_rewrite_that_meets_another_fault_is_rewritten_in_turn(tmp_path, monkeypatch):
    plant = """
    for node in [*graph.nodes('Sigmoid'), *graph.nodes('Abs')]:
        node.op_type, graph.changed = 'Neg', True
"""
    graph, x = "g (float[4] x) => (float[4] y) { y = Sigmoid(x) }", np.float32([-2, -1, 0.5, 3])
    report, run = repaired_with(tmp_path, monkeypatch, graph, plant, {"x": x})
    assert report.exit_status == 0
    (rewrite,) = report.details["repair"]["rewrites"]
    assert rewrite["remedy"] == "spell out the formula, then spell out the formula"
    np.testing.assert_allclose(run(-5 * x), 1 / (1 + np.exp(5 * x)), 1e-5)


def test_sizes_that_follow_from_a_dynamic_shape_are_not_baked_in(tmp_path, monkeypatch):
    plant = """
    for node in graph.nodes('Resize'):
        del node.attribute[:]
        graph.changed = True
"""
    graph = """g (float[rows, width] x) => (float[rows, twice] y) <int64[2] by = {1, 2}> {
        shape = Shape(x)  sizes = Mul(shape, by)  y = Resize<mode = "linear">(x, , , sizes) }"""
    report, run = repaired_with(tmp_path, monkeypatch, graph, plant, {"x": np.float32([[0, 4], [8, 0]])})
    assert report.exit_status == 0
    assert run(np.float32([[0, 4, 12]])).tolist() == [[0, 1, 3, 6, 10, 12]]


def test_a_backend_that_runs_nothing_verifies_nothing(tmp_path):
    preload = planted.preload(tmp_path, "ort_declines_everything")
    assert run_repair(save(tmp_path / "net.onnx"), tmp_path / "fixed.onnx", preload).exit_status == 3
    assert not (tmp_path / "fixed.onnx").exists()


@pytest.mark.parametrize("name", ["net.onnx", "soft.onnx", "hard.onnx", "weights.onnx"])
def test_the_input_is_never_written_over(tmp_path, name):
    external = {"save_as_external_data": True, "location": "weights.onnx.data", "size_threshold": 0}
    source = save(tmp_path / "net.onnx", **external)
    (tmp_path / "soft.onnx").symlink_to(source)
    (tmp_path / "hard.onnx").hardlink_to(source)
    with pytest.raises(UsageError, match="would replace the input"):
        run_repair(source, tmp_path / name)
