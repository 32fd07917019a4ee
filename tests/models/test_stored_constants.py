"""A constant reaches the backend as the user's file stores it."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import planted
import pytest
from dialects.onnx.graphs import model
from onnx import helper, numpy_helper

import opvet
from opvet._dialects import onnx as dialect
from opvet._dialects.onnx.model import Feeding, open_model


def stored_forms(graph):
    constants = [node for node in graph.node if node.op_type == "Constant"]
    return [*graph.initializer, *graph.sparse_initializer, *constants, [value.name for value in graph.input]]


def typed(values):
    return helper.make_tensor("c", helper.np_dtype_to_tensor_dtype(values.dtype), values.shape, values)


_SPARSE = helper.make_sparse_tensor(
    numpy_helper.from_array(np.float32([2]), "c"), numpy_helper.from_array(np.int64([1]), ""), [3]
)
_TYPES = ("f2", "f4", "f8", "i1", "u8", "i8", "?", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4)
FORMS = [
    *({"initializer": [typed(np.array([1, -2, 3]).astype(dtype))]} for dtype in _TYPES),
    {"initializer": [numpy_helper.from_array(np.float16([1, 2, 3]), "c")]},
    {"initializer": [typed(np.float32([1, 2, 3]))], "input": [helper.make_tensor_value_info("c", 1, [3])]},
    {"sparse_initializer": [_SPARSE]},
    *(
        {"node": [helper.make_node("Constant", [], ["c"], **attribute)]}
        for attribute in (
            {"value": typed(np.float16([1, 2, 3]))},
            {"value_ints": [1, 2]},
            {"value_float": 2.0},
            {"sparse_value": _SPARSE},
        )
    ),
]


@pytest.mark.parametrize("form", FORMS)
def test_a_constant_is_written_as_it_was_read(form, tmp_path):
    proto = model("g (float[1] x) => (float[] y) { wide = Cast<to = 1>(c) y = Add(x, wide) }", 21)
    for field, items in form.items():
        getattr(proto.graph, field).extend(items)
    onnx.save(proto, tmp_path / "m.onnx")
    program = open_model(tmp_path / "m.onnx", Feeding()).program
    sent = onnx.load_from_string(dialect.encode(program, None)["model"])
    assert stored_forms(sent.graph) == stored_forms(proto.graph)


def test_a_fault_in_reading_typed_fields_is_located_and_replayed(tmp_path):
    text = "g (float16[4] x) => (float16[4] y) <float16[1] c = {16384}> { a = Neg(x) y = Div(a, c) }"
    onnx.save(model(text), path := tmp_path / "m.onnx")
    assert opvet.verify(path, out=tmp_path / "clean").ok
    fault = planted.preload(tmp_path, "ort_typed_halves_misread")
    (finding,) = opvet.verify(path, out=tmp_path / "run", preload=[fault]).findings
    assert list(finding.ops) == ["Div"] and "B is stored in typed fields" in finding.trigger
    assert opvet.replay(tmp_path / "run", preload=[fault]).exit_status == 1
    (repro,) = (tmp_path / "run").glob("findings/*/repro.py")
    assert subprocess.run([sys.executable, repro], capture_output=True).returncode == 1
