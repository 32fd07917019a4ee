"""What a repro states, and how a result is held against it."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Fault:
    expected: Any  # by the specification, as nested lists
    rtol: float = 1e-3  # for floats; integers must be equal
    throws: str = ""  # a part of the message, if the fault is an exception
    kills: bool = False  # it ends the process, so it runs in a child

    def is_right(self, result):
        result, expected = np.asarray(result), np.asarray(self.expected)
        if result.shape != expected.shape:
            return False
        if result.dtype.kind != "f":
            return result.tolist() == expected.tolist()
        return bool(np.allclose(result.astype(float), expected, self.rtol, self.rtol / 100, equal_nan=True))


class Graph(Fault):
    """An ONNX graph in the text syntax, and by keyword the values that are repeated to fill each input."""

    def __init__(self, text, expected, *, opset=20, rtol=Fault.rtol, throws="", kills=False, **values):
        super().__init__(expected, rtol, throws, kills)
        self.text, self.opset, self.values = text, opset, values

    def model(self):
        import onnx

        imports = f'"": {self.opset}' + ', "com.microsoft": 1' * ("com.microsoft" in self.text)
        return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {self.text}")

    def inputs(self):
        import onnx

        arrays = {}
        for each in self.model().graph.input:
            tensor = each.type.tensor_type
            values = np.array(self.values[each.name], onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
            arrays[each.name] = np.resize(
                values, [1 if dim.dim_param else dim.dim_value for dim in tensor.shape.dim]
            )
        return arrays


class Call(Fault):
    """A PyTorch function, and its operands. Lists stand for tensors."""

    def __init__(self, function, *operands, expected, rtol=Fault.rtol, throws="", kills=False):
        super().__init__(expected, rtol, throws, kills)
        self.function, self.operands = function, operands

    def inputs(self):
        import torch

        return tuple(torch.as_tensor(operand).clone() for operand in self.operands)


class Kernel(Call):
    """A function of PyTorch's operators. Given a library's `kernel` as `operator`, it calls that instead."""

    def __init__(self, function, kernel, *operands, expected):
        super().__init__(function, *operands, expected=expected)
        self.kernel = kernel
