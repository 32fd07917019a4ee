"""Converting a model's products to int8, with one symmetric scale for each factor.

The products are written with ONNX's integer operators. A float product between QuantizeLinear and
DequantizeLinear would never reach an integer kernel when it is checked alone.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...._program import Node, Program, Tensor, dtypes
from .. import schema, trace
from ..building import Term
from .converter import Accepts, Converter, upgraded

_PRODUCTS = {"Conv": ("X", "W", "B"), "MatMul": ("A", "B", ""), "Gemm": ("A", "B", "C")}  # factors and bias
_INTEGER_OPSET = 10


def quantised(program: Program, accepts: Accepts, notes: list[str]) -> Program:
    """The Program with int8 products. What the report should say about that is appended to `notes`."""
    program = upgraded(program, _INTEGER_OPSET)
    quantising, count = _Quantising(program, accepts), 0
    done = {node.outputs[0] for node in program.nodes if node.op == "DequantizeLinear"}
    for node, operands in zip(program.nodes, trace(program).operands, strict=True):
        floats = len(operands) == len(node.reads) and all(dtypes.is_float(t.dtype) for t in operands.values())
        if node.op in _PRODUCTS and not node.variant and floats and done.isdisjoint(node.reads):
            quantising.convert(node, operands)
            count += 1
        else:
            quantising.nodes.append(node)
    notes.append(f"Converted to int8, with scales from these inputs: {count:,} Conv, MatMul or Gemm node(s).")
    if lacking := [op for op, native in quantising.native.items() if not native]:
        notes.append(
            f"The backend has no int8 form of {' or '.join(lacking)}, so float32 held those integers."
        )
    return quantising.converted()


class _Quantising(Converter):
    def __init__(self, program: Program, accepts: Accepts) -> None:
        super().__init__(program, accepts)
        self.native: dict[str, bool] = {}  # whether the backend has the integer form, by operator
        self._quantised: dict[str, tuple[Term, float]] = {}  # each value in int8, and its scale

    def convert(self, node: Node, operands: Mapping[str, Tensor]) -> None:
        *keys, bias = _PRODUCTS[node.op]
        self.prefix = f"{node.name}."
        factors, scale = [], node.args.get("alpha", 1.0)
        for key in keys:
            factor, step = self._in_int8(node.args[key].name, operands[node.args[key].name])
            factors.append(factor.then("Transpose") if node.args.get(f"trans{key}") else factor)
            scale *= step
        first = operands[node.args[keys[0]].name]
        result = (self._product(node, factors) * self.constant(scale, "float32", True)).cast(first.dtype)
        if node.args.get(bias):
            term, beta = Term(self, node.args[bias].name, first.dtype), node.args.get("beta", 1)
            term = term.by_channel(len(first.shape)) if node.op == "Conv" else term
            result += term if beta == 1 else term * beta
        self.name_result(result, node.outputs[0])

    def _product(self, node: Node, factors: list[Term]) -> Term:
        """The product of the integers, in float32 and not yet scaled. Its node keeps the old node's name."""
        op = "Conv" if node.op == "Conv" else "MatMul"
        if op not in self.native:
            probe = schema.call(f"{op}Integer", self.opset, "a", "b")
            inputs = dict.fromkeys("ab", Tensor((1, 2, 2, 2), "int8"))
            self.native[op] = self.accepts(Program("onnx", inputs, (probe,), ("y",), {"": self.opset}))
        window = {key: arg for key, arg in node.args.items() if op == "Conv" and key not in _PRODUCTS[op]}
        if self.native[op]:
            product = self.op(f"{op}Integer", *factors, **window)
        else:
            product = self.op(op, *(factor.cast("float32") for factor in factors), **window)
        self.nodes[-1] = replace(self.nodes[-1], name=node.name)
        return product.cast("float32")

    def _in_int8(self, name: str, tensor: Tensor) -> tuple[Term, float]:
        if name not in self._quantised:
            values = dtypes.convert(tensor.values, "float32")
            largest = np.abs(values).max(initial=0, where=np.isfinite(values))
            step = np.float32(max(largest / 127, np.finfo(np.float32).eps) if largest else 1)
            if tensor.constant and name in self.program.inputs:
                steps = np.clip(np.rint(np.nan_to_num(values) / step), -128, 127)
                whole = self.constant(steps, "int8", tensor.private)
            else:
                scale, zero = self.constant(step, "float32", tensor.private), self.constant(0, "int8")
                whole = Term(self, name, tensor.dtype).cast("float32").then("QuantizeLinear", scale, zero)
            self._quantised[name] = whole, float(step)
        return self._quantised[name]
