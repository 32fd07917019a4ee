"""A builder of graphs that writes the same calls in either dialect."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._program import Recipe, Ref, Symbol, dtypes
from ..draft import Draft
from ..families.axes import with_extent
from ..families.elementwise import onnx_inputs

_ATEN_BINARY = {
    **{name: f"{name.lower()}.Tensor" for name in ("Add", "Sub", "Mul", "Div")},
    "Max": "maximum",
    "Min": "minimum",
    "Pow": "pow.Tensor_Tensor",
    "Greater": "gt.Tensor",
    "Less": "lt.Tensor",
    "Equal": "eq.Tensor",
}
_ATEN_UNARY = {"Not": "logical_not", "Identity": "clone", "LeakyRelu": "leaky_relu"}
_ATEN_REDUCTIONS = {"Sum": "sum.dim_IntList", "Mean": "mean.dim", "Max": "amax", "Min": "amin"}
_COMPARISONS = ("Greater", "Less", "Equal")


@dataclass(frozen=True)
class GraphValue:
    """A tensor in a graph that is being built. Each method adds a node, and gives its result.

    Operators go by their ONNX names: `x.map("Relu") + 1` writes `aten.relu` and `aten.add` for PyTorch.
    """

    draft: Draft
    ref: Ref
    shape: tuple[int, ...]
    dtype: str

    @staticmethod
    def operand(draft: Draft, name: str, shape: Sequence[int]) -> GraphValue:
        return GraphValue(draft, draft.operand(name, shape), tuple(shape), draft.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return dtypes.is_float(self.dtype)

    def beside(self, shape: Sequence[int], recipe: Recipe | None = None, constant: bool = True) -> GraphValue:
        """A further input of the same dtype."""
        ref = self.draft.given("c", shape, recipe or self.draft.point.usual, self.dtype, constant=constant)
        return GraphValue(self.draft, ref, tuple(shape), self.dtype)

    def number(self, value: float, shape: Sequence[int] = ()) -> GraphValue:
        """A constant of the same dtype, filled with one value."""
        return self.beside(shape, Recipe("full", 0, 0, value))

    def then(
        self, op: str, shape: Sequence[int] | None = None, dtype: str = "", /, **args: Any
    ) -> GraphValue:
        """Add a call of any operator. Its result has this value's shape and dtype, unless they are given."""
        ref = self.draft.call(op, **args)
        result = GraphValue(
            self.draft, ref, self.shape if shape is None else tuple(shape), dtype or self.dtype
        )
        self.draft.work += math.prod(result.shape)
        return result

    def keep(self) -> GraphValue:
        self.draft.keep(self.ref)
        return self

    def map(self, op: str, **attributes: Any) -> GraphValue:
        if self.draft.aten:
            return self.then(f"aten.{_ATEN_UNARY.get(op, op.lower())}", self=self.ref, **attributes)
        return self.then(op, **{onnx_inputs(op)[0]: self.ref}, **attributes)

    def combine(self, op: str, other: GraphValue | float) -> GraphValue:
        right = other if isinstance(other, GraphValue) else self.number(other)
        shape = np.broadcast_shapes(self.shape, right.shape)
        dtype = "bool" if op in _COMPARISONS else self.dtype
        if self.draft.aten:
            args = {"self": self.ref, "exponent" if op == "Pow" else "other": right.ref}
            if op == "Div" and not self.is_float:
                return self.then("aten.div.Tensor_mode", shape, **args, rounding_mode="trunc")
            return self.then(f"aten.{_ATEN_BINARY[op]}", shape, dtype, **args)
        if op in ("Max", "Min"):
            return self.then(op, shape, data_0=(self.ref, right.ref))
        return self.then(op, shape, dtype, **dict(zip(onnx_inputs(op), (self.ref, right.ref), strict=True)))

    def __add__(self, other: GraphValue | float) -> GraphValue:
        return self.combine("Add", other)

    def __sub__(self, other: GraphValue | float) -> GraphValue:
        return self.combine("Sub", other)

    def __mul__(self, other: GraphValue | float) -> GraphValue:
        return self.combine("Mul", other)

    def __truediv__(self, other: GraphValue | float) -> GraphValue:
        return self.combine("Div", other)

    def __matmul__(self, other: GraphValue) -> GraphValue:
        batch = np.broadcast_shapes(self.shape[:-2], other.shape[:-2])
        shape = (*batch, *self.shape[-2:-1], *(other.shape[-1:] if other.rank > 1 else ()))
        if self.draft.aten:
            return self.then("aten.matmul", shape, self=self.ref, other=other.ref)
        return self.then("MatMul", shape, A=self.ref, B=other.ref)

    def select(self, chosen: GraphValue, otherwise: GraphValue) -> GraphValue:
        shape = np.broadcast_shapes(self.shape, chosen.shape, otherwise.shape)
        if self.draft.aten:
            args = {"self": chosen.ref, "other": otherwise.ref}
            return self.then("aten.where.self", shape, chosen.dtype, condition=self.ref, **args)
        return self.then("Where", shape, chosen.dtype, condition=self.ref, X=chosen.ref, Y=otherwise.ref)

    def clip(self, low: float | None, high: float | None) -> GraphValue:
        if not self.is_float:
            low, high = (bound and int(bound) for bound in (low, high))
        if self.draft.aten:
            return self.then("aten.clamp", self=self.ref, min=low, max=high)
        least, most = (None if bound is None else self.number(bound).ref for bound in (low, high))
        return self.then("Clip", input=self.ref, min=least, max=most)

    def cast(self, dtype: str) -> GraphValue:
        if self.draft.aten:
            return self.then("aten.to.dtype", None, dtype, self=self.ref, dtype=Symbol("dtype", dtype))
        return self.then("Cast", None, dtype, input=self.ref, to=Symbol("dtype", dtype))

    def reduce(self, how: str, axes: Sequence[int], keep: bool = True) -> GraphValue:
        gone = {axis % self.rank for axis in axes}
        shape = [1 if axis in gone else n for axis, n in enumerate(self.shape) if keep or axis not in gone]
        if self.draft.aten:
            dtype = "int64" if how == "Sum" and not self.is_float else ""
            op = f"aten.{_ATEN_REDUCTIONS[how]}"
            return self.then(op, shape, dtype, self=self.ref, dim=tuple(axes), keepdim=keep)
        given = self.draft.literal("axes", axes) if how == "Sum" or self.draft.opset >= 18 else tuple(axes)
        return self.then(f"Reduce{how}", shape, data=self.ref, axes=given, keepdims=int(keep))

    def softmax(self, axis: int) -> GraphValue:
        if self.draft.aten:
            return self.then("aten.softmax.int", self=self.ref, dim=axis)
        return self.then("Softmax", input=self.ref, axis=axis)

    def permute(self, order: Sequence[int]) -> GraphValue:
        shape = [self.shape[axis] for axis in order]
        if self.draft.aten:
            return self.then("aten.permute", shape, self=self.ref, dims=tuple(order))
        return self.then("Transpose", shape, data=self.ref, perm=tuple(order))

    def reshape(self, shape: Sequence[int]) -> GraphValue:
        if self.draft.aten:
            return self.then("aten.reshape", shape, self=self.ref, shape=tuple(shape))
        return self.then("Reshape", shape, data=self.ref, shape=self.draft.literal("shape", shape))

    def slice(self, axis: int, start: int, end: int, step: int = 1) -> GraphValue:
        shape = with_extent(self.shape, axis, len(range(self.shape[axis])[start:end:step]))
        if self.draft.aten:
            return self.then(
                "aten.slice.Tensor", shape, self=self.ref, dim=axis, start=start, end=end, step=step
            )
        bounds = {"starts": start, "ends": end, "axes": axis, "steps": step}
        return self.then(
            "Slice", shape, data=self.ref, **{k: self.draft.literal(k, [v]) for k, v in bounds.items()}
        )

    def take(self, axis: int, indices: Sequence[int] | int) -> GraphValue:
        """Index one axis. A single integer drops that axis."""
        axis %= self.rank
        shape = (*self.shape[:axis], *np.shape(indices), *self.shape[axis + 1 :])
        if self.draft.aten and isinstance(indices, int):
            return self.then("aten.select.int", shape, self=self.ref, dim=axis, index=indices)
        index = self.draft.literal("index", indices)
        if self.draft.aten:
            return self.then("aten.index.Tensor", shape, self=self.ref, indices=(*[None] * axis, index))
        return self.then("Gather", shape, data=self.ref, indices=index, axis=axis)

    def join(self, others: Sequence[GraphValue], axis: int) -> GraphValue:
        parts = (self, *others)
        shape = with_extent(self.shape, axis, sum(part.shape[axis] for part in parts))
        refs = tuple(part.ref for part in parts)
        if self.draft.aten:
            return self.then("aten.cat", shape, tensors=refs, dim=axis)
        return self.then("Concat", shape, inputs=refs, axis=axis)

    def split(self, sizes: Sequence[int], axis: int) -> list[GraphValue]:
        draft = self.draft
        if draft.aten:
            refs = draft.call_many(
                len(sizes), "aten.split_with_sizes", self=self.ref, split_sizes=tuple(sizes), dim=axis
            )
        else:
            refs = draft.call_many(
                len(sizes), "Split", input=self.ref, split=draft.literal("split", sizes), axis=axis
            )
        pairs = zip(refs, sizes, strict=True)
        return [replace(self, ref=ref, shape=with_extent(self.shape, axis, size)) for ref, size in pairs]

    def pad(
        self, before: Sequence[int], after: Sequence[int], value: float = 0, edge: bool = False
    ) -> GraphValue:
        """Pads the last axes, with a value or with their edge."""
        lead = (0,) * (self.rank - len(before))
        shape = [sum(parts) for parts in zip(self.shape, (*lead, *before), (*lead, *after), strict=True)]
        if self.draft.aten:
            pads = tuple(pad for pair in zip(reversed(before), reversed(after), strict=True) for pad in pair)
            filling = {"mode": "replicate"} if edge else {"value": value}
            return self.then("aten.pad", shape, self=self.ref, pad=pads, **filling)
        given = self.draft.literal("pads", (*lead, *before, *lead, *after))
        filled = {"constant_value": self.number(value).ref} if value and not edge else {}
        return self.then(
            "Pad", shape, data=self.ref, pads=given, **filled, mode="edge" if edge else "constant"
        )
