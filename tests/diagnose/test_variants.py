"""One root cause is one finding, and none of its variants is lost to the commands that read a run."""

from xml.etree import ElementTree

import numpy as np
import onnx
import planted
import pytest

import opvet
from opvet._known.diff import diff
from opvet._report.junit import junit_xml

FAULTS = """
import numpy as np, onnx
from planted.ort import Rewrite

def through_float(graph):
    for node in graph.nodes(*{ops!r}):
        if graph.dtypes.get(node.input[0]) == onnx.TensorProto.INT64:
            output, node.output[0] = node.output[0], node.output[0] + "_right"
            # Past 32 bits it saturates, which is another fault.
            fitted = graph.add("Clip", node.output[0], np.int64(-(2**31)), np.int64(2**31 - 1))
            rounded = graph.add("Cast", fitted, to=onnx.TensorProto.FLOAT)
            graph.add("Cast", rounded, to=onnx.TensorProto.INT64, output=output)

def fused_attention(graph):
    products = {{node.output[0] for node in graph.nodes("MatMul")}}
    scores = products | {{node.output[0] for node in graph.nodes("Add", "Mul") if node.input[0] in products}}
    for node in graph.nodes("Softmax") if graph.optimised else ():
        shape = graph.shapes.get(node.input[0], ())
        if node.input[0] in scores and len(shape) == 3 and shape[0] == shape[1] > 1:
            node.input[0] = graph.add("Transpose", node.input[0], perm=[1, 0, 2])

def wrong_on_nan(graph):
    for node in graph.nodes("Floor"):
        output, node.output[0] = node.output[0], node.output[0] + "_right"
        graph.add("Where", graph.add("IsNaN", node.input[0]), np.float32(0), node.output[0], output=output)

def wrong_always(graph):
    for node in graph.nodes("Ceil"):
        node.op_type, graph.changed = "Round", True

for fault in (through_float, fused_attention, wrong_on_nan, wrong_always):
    Rewrite(fault).install()
"""
INTEGERS = """(int64[3] a, int64[3] b) => (int64[3] power, int64[3] product) {
    [pow] power = Pow(a, b)
    [mul] product = Mul(power, one)
}"""
OPERANDS = {"a": np.array([11, 21, 7]), "b": np.array([8, 7, 11])}


def faults(folder, *ops):
    path = folder / f"faults_{'_'.join(ops)}.py"
    path.write_text(planted.source() + FAULTS.format(ops=ops))
    return path


def saved(folder, text):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> model {text}')
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    model = saved(folder, INTEGERS.replace(") {", ") <int64 one = {1}> {"))
    assert opvet.verify(model, OPERANDS, out=folder / "stock").ok
    preload = faults(folder, "Pow", "Mul")
    return opvet.verify(
        model, OPERANDS, preload=preload, out=folder / "run", write_known=folder / "known.toml"
    )


def test_one_cause_in_two_operators_is_one_finding_with_a_repro_for_each(run):
    (finding,) = run.findings
    (variant,) = finding.variants
    assert {*finding.ops, *finding.also_in} == {"Pow", "Mul"} and finding.also_in == variant.ops
    assert set(finding.nodes) == {"pow", "mul"}
    assert finding.cause == variant.cause == "integers pass through float32, and lose their low digits"
    assert variant.folder.startswith(finding.folder + "/") and (run.folder / variant.repro).is_file()
    assert [folder.name for folder in (run.folder / "findings").iterdir()] == [finding.id]
    tests = [case.get("name") for case in ElementTree.fromstring(junit_xml(run)).iter("testcase")]
    assert not {"Pow", "Mul"} & set(tests)
    assert (run.folder.parent / "known.toml").read_text().count("[[known]]") == 2


def test_shrinking_does_not_go_from_a_rounded_power_to_one_that_overflows(run):
    (power,) = (each for each in (*run.findings, *run.findings[0].variants) if each.ops == ("Pow",))
    expected, actual = (int(text.strip("[]")) for text in (power.expected, power.actual))
    assert 2**24 < expected < 2**31 and actual == int(np.float32(expected))


def test_a_finding_is_not_fixed_while_a_variant_fails(run, tmp_path):
    (finding,) = run.findings
    (variant,) = finding.variants
    half = opvet.replay(
        run.folder / finding.folder, preload=faults(tmp_path, *variant.ops), out=tmp_path / "a"
    )
    assert half.exit_status == 1 and [each.id for each in half.findings] == [variant.id]
    assert half.summary == (f"{finding.id}: was wrong, is wrong in 1 of its 2 cases: {variant.id}",)
    assert [change.status for change in diff(run.folder, half.folder).changes] == ["persisting"]
    whole = opvet.replay(run.folder, out=tmp_path / "b")
    assert whole.ok and [change.status for change in diff(run.folder, whole.folder).changes] == ["fixed"]


def test_a_further_variant_is_new_only_where_the_first_run_passed(run, tmp_path):
    product = saved(tmp_path, "(int64[3] a) => (int64[3] y) <int64 one = {1}> { y = Mul(a, one) }")
    preload = faults(tmp_path, "Mul")
    unmet = opvet.verify(product, {"a": OPERANDS["a"] ** OPERANDS["b"]}, preload=preload, out=tmp_path / "a")
    passed = opvet.verify(run.folder.parent / "model.onnx", OPERANDS, preload=preload, out=tmp_path / "b")
    assert [each.ops for first in (unmet, passed) for each in first.findings] == [("Mul",)] * 2
    assert [change.status for change in diff(unmet.folder, run.folder).changes] == ["persisting"]
    assert [change.status for change in diff(passed.folder, run.folder).changes] == ["new"]
    (unmet.folder / "cases.jsonl.gz").unlink()
    assert [change.status for change in diff(unmet.folder, run.folder).changes] == ["new"]


def test_the_same_cause_in_another_operator_is_new_if_the_first_is_fixed(tmp_path):
    texts = {op: f"(int64[3] a, int64[3] b) => (int64[3] y) {{ y = {op}(a, b) }}" for op in ("Mul", "Pow")}
    inputs = {"Mul": {"a": OPERANDS["a"] ** OPERANDS["b"], "b": OPERANDS["b"] ** 0}, "Pow": OPERANDS}
    first, second = (
        opvet.verify(saved(tmp_path, text), inputs[op], preload=faults(tmp_path, op), out=tmp_path / op)
        for op, text in texts.items()
    )
    assert first.findings[0].cause == second.findings[0].cause != ""
    assert diff(first.folder, second.folder).exit_status == 1


@pytest.mark.slow
def test_the_layers_of_one_faulty_fusion_are_one_finding(tmp_path):
    text = """(float[4,4,8] q, float[4,8,4] k, float[4,4,4] bias)
        => (float[4,4,4] x, float[4,4,4] y, float[4,4,4] z) {
        s1 = MatMul(q, k)
        [first] x = Softmax(s1)
        q2 = Sin(q)
        s2 = MatMul(q2, k)
        b2 = Add(s2, bias)
        [second] y = Softmax(b2)
        q3 = Cos(q)
        s3 = MatMul(q3, k)
        b3 = Mul(s3, bias)
        [third] z = Softmax(b3)
    }"""
    report = opvet.verify(saved(tmp_path, text), preload=faults(tmp_path), out=tmp_path / "run")
    (finding,) = report.findings
    assert {"first", "second", "third"} <= set(finding.nodes) and len(finding.variants) == 2
    assert "M == batch" in finding.trigger
    assert not finding.private


@pytest.mark.slow
def test_two_faults_stay_apart_and_the_one_on_ordinary_inputs_comes_first(tmp_path):
    text = "(float[2] a, float[2] b) => (float[2] x, float[2] y) { x = Floor(a) y = Ceil(b) }"
    inputs = {"a": np.float32([np.nan, 1]), "b": np.float32([0.25, 1.25])}
    report = opvet.verify(saved(tmp_path, text), inputs, preload=faults(tmp_path), out=tmp_path / "run")
    assert [(each.ops, each.also_in) for each in report.findings] == [(("Ceil",), ()), (("Floor",), ())]
