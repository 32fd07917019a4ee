"""Splicing subgraphs into a user's file."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from dialects.onnx.graphs import model

from opvet._dialects.onnx import call, trace
from opvet._dialects.onnx.editing import ModelFile
from opvet._dialects.onnx.model import Feeding, open_model
from opvet._program import Symbol, Tensor

OPSET = 18
# `squares` overflows float16 on the way. The If reads `b` without naming it as an input.
NORM = """g (float16[2] x) => (float16[2] y, float16[2] z) <float16[2] squares, float16[2] b> {
    [first] b = Abs(x)
    [square] squares = Mul(x, b)
    [always] yes = Constant<value = bool {1}>()
    [branch] z = If(yes) <
        then_branch = t () => (float16[2] p) { p = Neg(b) },
        else_branch = e () => (float16[2] q) { q = Identity(b) }>
    [root] y = Sqrt(squares)
}"""
X = np.float16([300, 4])


@pytest.fixture
def source(tmp_path):
    proto = model(NORM, OPSET)
    proto.graph.node[4].doc_string = "the root"
    onnx.save(proto, tmp_path / "old.onnx")
    return tmp_path / "old.onnx"


def part(source, *names):
    recorded = trace(open_model(source, Feeding({"x": X})).program)
    return recorded.cut(index for index, node in enumerate(recorded.program.nodes) if node.name in names)


def node(name, op, *inputs, output, **attributes):
    return replace(call(op, OPSET, *inputs, outputs=[output], **attributes), name=name)


def saved(file, source):
    file.save(target := source.with_name("new.onnx"), "new.onnx.data")
    onnx.checker.check_model(target, full_check=True)  # also that the nodes are sorted
    results = onnxruntime.InferenceSession(target).run(None, {"x": X})
    return onnx.load(target).graph, [values.tolist() for values in results]


def test_several_nodes_are_replaced_together_by_some_in_a_wider_type(source):
    before, file = part(source, "square", "root"), ModelFile(source)
    nodes = (
        node("", "Cast", "x", output="wide", to=Symbol("dtype", "float32")),
        node("square", "Mul", "wide", "wide", output="squares"),
        node("root", "Sqrt", "squares", output="z"),  # the rest of the model has a `z` of its own
        node("root", "Cast", "z", output="y", to=Symbol("dtype", "float16")),
    )
    file.splice(before, replace(before, nodes=nodes))

    new, results = saved(file, source)
    assert results == [[300, 4], [-300, -4]]
    old, nodes = onnx.load(source).graph, {each.name: each for each in new.node}
    assert [nodes[name] for name in ("first", "always", "branch")] == [old.node[i] for i in (0, 2, 3)]
    assert (nodes["root"].output, nodes["root"].doc_string) == (["y"], "the root")
    assert [value.name for value in new.value_info] == ["b"]


def test_new_nodes_come_before_those_that_read_them_also_from_a_subgraph(source):
    before, file = part(source, "first", "square", "root"), ModelFile(source)
    nodes = (node("first", "Mul", "x", "one", output="b"), node("root", "Mul", "b", "one", output="y"))
    inputs = {**before.inputs, "one": Tensor.of(np.float16(1), constant=True)}
    file.splice(before, replace(before, inputs=inputs, nodes=nodes))
    assert saved(file, source)[1] == [[300, 4], [-300, -4]]


def test_a_second_splice_reads_the_results_of_the_first(source):
    file = ModelFile(source)
    for name, new in (("first", ("Relu", "x")), ("square", ("Identity", "b"))):
        before = part(source, name)
        file.splice(before, replace(before, nodes=(node(name, *new, output=before.outputs[0]),)))
    new, (y, _) = saved(file, source)
    assert [each.op_type for each in new.node] == ["Relu", "Identity", "Constant", "If", "Sqrt"]
    assert y[1] == 2


def test_a_subgraph_that_lacks_a_value_which_the_model_reads_is_refused(source):
    before = part(source, "first", "square", "root")
    with pytest.raises(ValueError, match="still being used"):
        ModelFile(source).splice(before, replace(before, nodes=(node("root", "Abs", "x", output="y"),)))


def test_loading_and_writing_a_model_do_not_wait_for_the_import_of_onnx_ir(source):
    script = (
        "import pathlib, sys; from opvet._dialects.onnx import encode, model;"
        f"encode(model.open_model(pathlib.Path({str(source)!r}), model.Feeding()).program, None);"
        "sys.exit('onnx_ir' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
