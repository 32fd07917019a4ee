"""An ONNX graph under construction, whose every value has a known type and shape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, defs, helper, shape_inference

from ...._errors import InvalidProgram, first_line
from ...._program import Node, Symbol, dtypes
from .. import elements, schema
from ..writing import write_node
from .instructions import Unmapped

OPSET = 22  # the first in which every operator used takes bfloat16
_FEW = 64

RULES: dict[str, Callable[..., Any]] = {}
"""By operator: a function of a Builder, the operands, and the attributes with MIGraphX's defaults."""


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names or [function.__name__], function))
        return function

    return register


class UntakenType(Unmapped):
    """The ONNX operator does not take this element type."""


@dataclass(frozen=True)
class Value:
    name: str
    dtype: str
    lens: tuple[int, ...]
    source: Value | None = None  # of a broadcast: what it repeats, aligned with its last axes
    scalar: bool = False  # whether all its strides are 0, which `gather` and `unsqueeze` go by


def need(condition: object, complaint: str) -> None:
    """A check that MIGraphX makes too."""
    if not condition:
        raise InvalidProgram(complaint)


def axis_of(axis: int, rank: int) -> int:
    need(-rank <= axis < rank, f"axis {axis} is out of range")
    return axis % rank


class Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self.label = ""  # of the instruction at hand
        self._count = 0

    def constant(self, values: Any, dtype: str = "int64") -> Value:
        array = dtypes.convert(np.asarray(values), dtype)
        name = self._fresh()
        self.constants[name] = array
        return Value(name, dtype, array.shape)

    def add(self, op: str, *operands: Value | None, **attributes: Any) -> Value:
        return self.add_all(op, 1, *operands, **attributes)[0]

    def add_all(self, op: str, results: int, *operands: Value | None, **attributes: Any) -> list[Value]:
        names = [self._fresh() for _ in range(results)]
        inputs = [operand.name if operand else None for operand in operands]
        node = replace(schema.call(op, OPSET, *inputs, outputs=names, **attributes), name=self.label)
        found = schema.signature(op, OPSET)
        assert found
        for index, operand in enumerate(operands):
            if operand and operand.dtype not in found.inputs[min(index, len(found.inputs) - 1)].types:
                raise UntakenType(f"on {operand.dtype}")
        types = self._infer(node, [operand for operand in operands if operand])
        self.nodes.append(node)
        return [
            Value(
                name,
                elements.dtype_of(types[name].tensor_type.elem_type),
                tuple(dim.dim_value for dim in types[name].tensor_type.shape.dim),
            )
            for name in names
        ]

    def cast(self, value: Value, dtype: str) -> Value:
        if value.dtype == dtype:
            return value
        if value.source:
            return self.expand(self.cast(value.source, dtype), value.lens)
        return replace(self.add("Cast", value, to=Symbol("dtype", dtype)), scalar=value.scalar)

    def reshape(self, value: Value, lens: Any) -> Value:
        lens = tuple(lens)
        if lens == value.lens:
            return value
        return self.add("Reshape", value, self.constant(lens), allowzero=1 if 0 in lens else None)

    def expand(self, value: Value, lens: Any) -> Value:
        if tuple(lens) == value.lens:
            return value
        source = value.source or value
        held = "float32" if value.dtype.startswith("float8") else value.dtype  # Expand takes no float8
        expanded = self.cast(self.add("Expand", self.cast(source, held), self.constant(lens)), value.dtype)
        need(expanded.lens == tuple(lens), f"{list(value.lens)} does not broadcast to {list(lens)}")
        return replace(expanded, source=source)

    def pointwise(self, op: str, *operands: Value, **attributes: Any) -> Value:
        """ONNX broadcasts by itself, so the nodes are those of the model that the program came from."""
        compact = [operand.source or operand for operand in operands]
        lens = np.broadcast_shapes(*(operand.lens for operand in operands))
        return self.expand(self.add(op, *compact, **attributes), lens)

    def _fresh(self) -> str:
        self._count += 1
        return f"@{self._count}"

    def _infer(self, node: Node, operands: list[Value]) -> dict[str, Any]:
        proto = NodeProto()
        write_node(proto, node, {"": OPSET})
        types = {v.name: helper.make_tensor_type_proto(elements.code_of(v.dtype), v.lens) for v in operands}
        data: dict[str, TensorProto] = {}
        for name in types:
            if name in self.constants and self.constants[name].size <= _FEW:
                elements.write_tensor(data.setdefault(name, TensorProto()), name, self.constants[name])
        try:
            return shape_inference.infer_node_outputs(defs.get_schema(node.op, OPSET), proto, types, data)
        except Exception as error:  # it raises whatever its C++ does
            raise InvalidProgram(first_line(error).rpartition("] ")[2]) from error
