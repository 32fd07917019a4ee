"""The builder of the ONNX graph, and the table of rules that add MIGraphX's operators to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import NodeProto, defs, helper, numpy_helper, shape_inference

from ...._errors import InvalidProgram, first_line
from ...._program import Node, Symbol
from .. import elements
from ..building import GraphBuilder, Names, Term
from ..kernels.registry import require
from ..writing import write_node

OPSET = 22  # the first in which every operator used takes bfloat16
_FEW = 64

RULES: dict[str, Callable[..., Any]] = {}
"""The rule for each MIGraphX operator. It takes a Builder, the operands, and the attributes as keywords."""


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function as the rule for these operators, or for the operator of its own name."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names or [function.__name__], function))
        return function

    return register


@dataclass(frozen=True, eq=False)
class Shaped(Term):
    """A Term whose shape is known. `lens` is MIGraphX's word for the extents."""

    lens: tuple[int, ...]
    source: Shaped | None = None  # the value that a broadcast repeats, aligned with the last axes
    scalar: bool = False  # whether all its strides are 0; `gather` and `unsqueeze` treat such a value apart


class Builder(GraphBuilder):
    """A GraphBuilder that infers the type and shape of each result, as MIGraphX does while it builds."""

    def __init__(self) -> None:
        super().__init__(OPSET, Names())
        self.prefix = "@"  # no parameter's name starts so

    def constant(self, values: Any, dtype: str = "int64", private: bool = False) -> Shaped:
        name = super().constant(values, dtype, private).name
        return Shaped(self, name, dtype, self.constants[name].shape)

    def add(self, op: str, *operands: Shaped | None, **attributes: Any) -> Shaped:
        return self.add_all(op, 1, *operands, **attributes)[0]

    def add_all(self, op: str, results: int, *operands: Shaped | None, **attributes: Any) -> list[Shaped]:
        terms = self.call(op, operands, attributes, results)
        types = self._infer(self.nodes[-1], [operand for operand in operands if operand])
        values = []
        for term in terms:
            inferred = types[term.name].tensor_type
            lens = tuple(dim.dim_value for dim in inferred.shape.dim)
            values.append(Shaped(self, term.name, elements.dtype_of(inferred.elem_type), lens))
        return values

    def cast(self, value: Shaped, dtype: str) -> Shaped:
        if value.dtype == dtype:
            return value
        if value.source:
            return self.expand(self.cast(value.source, dtype), value.lens)
        return replace(self.add("Cast", value, to=Symbol("dtype", dtype)), scalar=value.scalar)

    def reshape(self, value: Shaped, lens: Any) -> Shaped:
        lens = tuple(lens)
        if lens == value.lens:
            return value
        return self.add("Reshape", value, self.constant(lens), allowzero=1 if 0 in lens else None)

    def expand(self, value: Shaped, lens: Any) -> Shaped:
        if tuple(lens) == value.lens:
            return value
        source = value.source or value
        held = "float32" if value.dtype.startswith("float8") else value.dtype  # Expand takes no float8
        expanded = self.cast(self.add("Expand", self.cast(source, held), self.constant(lens)), value.dtype)
        require(expanded.lens == tuple(lens), f"{list(value.lens)} does not broadcast to {list(lens)}")
        return replace(expanded, source=source)

    def pointwise(self, op: str, *operands: Shaped, **attributes: Any) -> Shaped:
        """Add an elementwise node. Explicit broadcasts are left out, as in the original ONNX model."""
        compact = [operand.source or operand for operand in operands]
        lens = np.broadcast_shapes(*(operand.lens for operand in operands))
        return self.expand(self.add(op, *compact, **attributes), lens)

    def _infer(self, node: Node, operands: list[Shaped]) -> dict[str, Any]:
        proto = NodeProto()
        write_node(proto, node, {"": OPSET})
        types = {v.name: helper.make_tensor_type_proto(elements.code_of(v.dtype), v.lens) for v in operands}
        small = (name for name in types if name in self.constants and self.constants[name].size <= _FEW)
        data = {name: numpy_helper.from_array(self.constants[name].values, name) for name in small}
        try:
            return shape_inference.infer_node_outputs(defs.get_schema(node.op, OPSET), proto, types, data)
        except Exception as error:  # it raises whatever its C++ does
            raise InvalidProgram(first_line(error).rpartition("] ")[2]) from error
