"""A model whose products are taken in int8, with one symmetric scale for each factor.

They are written with ONNX's integer operators. Left between QuantizeLinear and DequantizeLinear, a product
that is checked alone would never meet an integer kernel.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...._program import Node, Program, Tensor, dtypes
from .. import schema, trace
from .draft import Accepts, Draft, upgraded

_PRODUCTS = {"Conv": ("X", "W", "B"), "MatMul": ("A", "B", ""), "Gemm": ("A", "B", "C")}  # factors and bias
_INTEGER_OPSET = 10


def quantised(program: Program, accepts: Accepts, notes: list[str]) -> Program:
    program = upgraded(program, _INTEGER_OPSET)
    quantising, count = _Quantising(program, accepts), 0
    done = {node.outputs[0] for node in program.nodes if node.op == "DequantizeLinear"}
    for node, operands in zip(program.nodes, trace(program).operands, strict=True):
        floats = len(operands) == len(node.reads) and all(dtypes.is_float(t.dtype) for t in operands.values())
        if node.op in _PRODUCTS and not node.variant and floats and done.isdisjoint(node.reads):
            quantising.convert(node, operands)
            count += 1
        else:
            quantising.draft.nodes.append(node)
    notes.append(f"Converted to int8, with scales from these inputs: {count:,} Conv, MatMul or Gemm node(s).")
    if lacking := [op for op, native in quantising.native.items() if not native]:
        notes.append(
            f"The backend has no int8 form of {' or '.join(lacking)}, so float32 held those integers."
        )
    return quantising.draft.finished()


class _Quantising:
    def __init__(self, program: Program, accepts: Accepts) -> None:
        self.draft, self.accepts = Draft(program), accepts
        self.native: dict[str, bool] = {}  # whether the backend has the integer form, by operator
        self._steps: dict[str, tuple[str, float]] = {}  # each value's int8 twin, and its scale

    def convert(self, node: Node, operands: Mapping[str, Tensor]) -> None:
        *formals, bias = _PRODUCTS[node.op]
        names, scale = [], node.args.get("alpha", 1.0)
        for formal in formals:
            name, step = self._in_steps(node.args[formal].name, operands[node.args[formal].name])
            if node.args.get(f"trans{formal}"):
                name = self._add("Transpose", node, name)
            names.append(name)
            scale *= step
        first = operands[node.args[formals[0]].name]
        result = self._add("Mul", node, self._product(node, names), self._number(node, scale, "float32"))
        if first.dtype != "float32":
            result = self.draft.cast(result, first.dtype)
        if node.args.get(bias):
            term = node.args[bias].name
            if node.op == "Conv":
                shape = np.array([-1, *[1] * (len(first.shape) - 2)], np.int64)
                term = self._add("Reshape", node, term, self.draft.constant(f"{term}.shape", shape, False))
            if node.args.get("beta", 1) != 1:
                term = self._add("Mul", node, term, self._number(node, node.args["beta"], first.dtype))
            self._add("Add", node, result, term)
        self.draft.nodes[-1] = replace(self.draft.nodes[-1], outputs=node.outputs)

    def _add(self, op: str, node: Node, *operands: str) -> str:
        return self.draft.add(op, self.draft.fresh(f"{node.name}.{op}"), *operands)

    def _number(self, node: Node, number: float, dtype: str) -> str:
        return self.draft.constant(f"{node.name}.scale", dtypes.convert(np.array(number), dtype), True)

    def _product(self, node: Node, factors: list[str]) -> str:
        """In float32, not yet scaled."""
        draft, op = self.draft, "Conv" if node.op == "Conv" else "MatMul"
        if op not in self.native:
            probe = schema.call(f"{op}Integer", draft.opset, "a", "b")
            inputs = dict.fromkeys("ab", Tensor((1, 2, 2, 2), "int8"))
            self.native[op] = self.accepts(Program("onnx", inputs, (probe,), ("y",), {"": draft.opset}))
        window = {key: arg for key, arg in node.args.items() if op == "Conv" and key not in _PRODUCTS[op]}
        native = self.native[op]
        factors = factors if native else [draft.cast(name, "float32") for name in factors]
        product = draft.add(op + "Integer" * native, draft.fresh(f"{node.name}.sums"), *factors, **window)
        draft.nodes[-1] = replace(draft.nodes[-1], name=node.name)
        return draft.cast(product, "float32") if native else product

    def _in_steps(self, name: str, tensor: Tensor) -> tuple[str, float]:
        if name not in self._steps:
            draft, values = self.draft, dtypes.convert(tensor.values, "float32")
            largest = np.abs(values).max(initial=0, where=np.isfinite(values))
            step = np.float32(max(largest / 127, np.finfo(np.float32).eps) if largest else 1)
            if tensor.constant and name in draft.program.inputs:
                steps = np.clip(np.rint(np.nan_to_num(values) / step), -128, 127).astype(np.int8)
                whole = draft.constant(f"{name}.int8", steps, tensor.private)
            else:
                single = name if tensor.dtype == "float32" else draft.cast(name, "float32")
                scale = draft.constant(f"{name}.scale", np.array(step), tensor.private)
                zero = draft.constant(f"{name}.zero", np.zeros((), np.int8), False)
                whole = draft.add("QuantizeLinear", draft.fresh(f"{name}.int8"), single, scale, zero)
            self._steps[name] = whole, float(step)
        return self._steps[name]
