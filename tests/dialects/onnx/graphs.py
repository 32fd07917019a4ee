"""Programs written in ONNX's text syntax."""

import numpy as np
from onnx import parser

from opvet._dialects import Precision
from opvet._dialects import onnx as dialect
from opvet._judge import judge
from opvet._program import Program, Tensor, dtypes


def model(text, opset=18, more=""):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}{more}]> {text}')


def graph(body, opset=18, outputs="y", **inputs):
    """`graph("y = Relu(x)", x=array)`. Types come from the arrays."""
    names = ", ".join(f"float[] {name}" for name in inputs)
    results = ", ".join(f"float[] {name}" for name in outputs.split())
    arrays = {name: np.asarray(values) for name, values in inputs.items()}
    return dialect.from_proto(model(f"g ({names}) => ({results}) {{ {body} }}", opset), arrays)


def one(op, opset, *operands, outputs=("y",), **attributes):
    tensors = {f"x{index}": Tensor.of(values) for index, values in enumerate(operands) if values is not None}
    names = [None if values is None else f"x{index}" for index, values in enumerate(operands)]
    node = dialect.call(op, opset, *names, outputs=outputs, **attributes)
    return Program("onnx", tensors, (node,), tuple(outputs), {"": opset})


def result(program, name="y"):
    value = dialect.evaluate(program).values[name]
    return dtypes.convert(value.data, value.dtype)


def verdict(program, *results, precision=None):
    """What the judge says of a backend that gives these results."""
    expected = dialect.evaluate(program)
    actual = {
        name: np.asarray(values, dtypes.numpy_dtype(value.dtype)).reshape(value.data.shape)
        for (name, value), values in zip(expected.values.items(), results, strict=True)
    }
    return str(judge(program, expected, actual, precision or Precision()).verdict)
