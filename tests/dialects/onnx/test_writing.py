"""Programs written as ONNX models."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from dialects.onnx.graphs import graph, one, result

from opvet._dialects import onnx as dialect
from opvet._errors import InvalidProgram
from opvet._judge import Verdict
from opvet._program import Blob, Program, Symbol, Tensor
from opvet._program.cut import pack

BRANCHES = """
    t = Neg(x)
    y = If(c) <then_branch = a () => (float[2] p) {
        p = If(c) <then_branch = aa () => (float[2] p0_x) { p0_x = Add(t, x) },
                   else_branch = ab () => (float[2] r) { r = Identity(t) }>
    }, else_branch = b () => (float[2] q) { q = Mul(t, x) }>
"""


def test_control_flow_survives_renaming_and_packing(runtime):
    packed = pack([graph(BRANCHES, c=taken, x=np.float32([1, 2])) for taken in (True, False)])
    onnx.checker.check_model(dialect.to_proto(packed), full_check=True)
    assert [result(packed, name).tolist() for name in packed.outputs] == [[0, 0], [-1, -4]]
    assert runtime.check(packed).verdict is Verdict.OK


@pytest.mark.parametrize(("opset", "version"), [(9, 4), (13, 7), (18, 8), (19, 9), (21, 10)])
def test_a_model_has_the_lowest_ir_version_of_its_opset(opset, version):
    assert dialect.to_proto(one("Relu", opset, np.float32([1]))).ir_version == version


def test_constants_become_initializers_and_dynamic_extents_symbols():
    program = one("Add", 18, np.ones((2, 3), np.float32), np.ones(3, np.float32))
    x, k = program.inputs.values()
    program = replace(program, inputs={"x0": replace(x, dynamic=(0,)), "x1": replace(k, constant=True)})
    case = dialect.encode(program, None)
    model = onnx.load_from_string(case["model"])
    assert [name for name, _ in case["inputs"]] == ["x0"]
    assert [tensor.name for tensor in model.graph.initializer] == ["x1"]
    assert [dim.WhichOneof("value") for dim in model.graph.input[0].type.tensor_type.shape.dim] == [
        "dim_param",
        "dim_value",
    ]


@pytest.mark.parametrize("constant", [False, True])
def test_an_output_may_be_an_input(runtime, constant):
    program = Program("onnx", {"x": Tensor.of(np.float32([3]), constant=constant)}, (), ("x",), {"": 18})
    assert runtime.results(program)[0].tolist() == [3]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, np.bool_])
def test_a_program_comes_back_from_its_model(dtype):
    values = np.array([1, 0, 1]).astype(dtype)
    program = one("Cast", 21, values, to=Symbol("dtype", "float32"))
    program = replace(program, inputs={"x0": Tensor.of(values, constant=True)})
    back = dialect.from_proto(dialect.to_proto(program), {})
    assert back.nodes[0].args == program.nodes[0].args
    assert back.inputs["x0"].values.dtype == values.dtype
    assert result(back).tolist() == [1, 0, 1]


def test_a_stored_attribute_cannot_send_a_runtime_to_a_file():
    tensor = onnx.TensorProto(data_type=1, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="weights.bin")
    value = Blob(onnx.helper.make_attribute("value", tensor).SerializeToString())
    with pytest.raises(InvalidProgram, match="refers to a file"):
        dialect.encode(one("Constant", 18, value=value), None)
