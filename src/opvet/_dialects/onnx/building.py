"""Building ONNX nodes from Python expressions, in any opset.

Remedies, conversions to narrower types and the MIGraphX reader all write their nodes with a `GraphBuilder`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._errors import InvalidProgram
from ..._program import Node, Program, Symbol, Tensor, dtypes, edits
from .schema import Formal, Signature, name_inputs, signature

Extents = tuple[int | None, ...]
"""A shape, with None for each extent that other inputs may change."""

_END = 2**31 - 1  # "to the end" of an axis, also for runtimes that hold indices in 32 bits


class Unfit(InvalidProgram):
    """The nodes cannot be written, for example because the opset lacks an operator."""


class UnfitType(Unfit):
    """An operator does not take the element type of an operand."""

    def __init__(self, op: str, dtype: str) -> None:
        super().__init__(f"{op} does not take {dtype} in this opset")
        self.dtype = dtype


class Names:
    """Hands out names that are not in use yet."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: Counter[str] = Counter()

    @staticmethod
    def outside(program: Program) -> Names:
        """Names that no value of `program` has."""
        return Names([*program.inputs, *(name for node in program.nodes for name in node.outputs)])

    def fresh(self, stem: str) -> str:
        """The first of `stem`, `stem_2`, `stem_3` and so on that is free."""
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem] + 1}"
        self._taken.add(name)
        return name


def _binary(op: str, swapped: bool = False) -> Callable[[Term, Any], Term]:
    return lambda self, other: self.builder.op(op, *((other, self) if swapped else (self, other)))


@dataclass(frozen=True, eq=False)
class Term:
    """A value in a graph that is being built. `x * 2 + y` adds two nodes, and the 2 gets the dtype of `x`."""

    builder: GraphBuilder
    name: str
    dtype: str

    __add__, __radd__ = _binary("Add"), _binary("Add", True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", True)
    __lt__, __gt__, equals = _binary("Less"), _binary("Greater"), _binary("Equal")
    __and__, __or__, __xor__ = _binary("And"), _binary("Or"), _binary("Xor")

    def __neg__(self) -> Term:
        return self.then("Neg")

    def __invert__(self) -> Term:
        return self.then("Not")

    def __abs__(self) -> Term:
        return self.then("Abs")

    @property
    def shape(self) -> Extents:
        """Raises Unfit if the builder does not know the shape, as for the result of a new node."""
        return self.builder.shape_of(self.name)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def fixed(self, axis: int) -> int:
        """An extent that the new nodes rely on. Raises Unfit if it is dynamic."""
        extent = self.shape[axis]
        if extent is None:
            raise Unfit(f"axis {axis} of {self.name!r} is dynamic")
        return extent

    def then(self, op: str, /, *others: Any, **settings: Any) -> Term:
        """Add a node whose first operand is this value."""
        return self.builder.op(op, self, *others, **settings)

    def choose(self, yes: Any, no: Any) -> Term:
        return self.then("Where", yes, no)

    def cast(self, dtype: str) -> Term:
        return self if dtype == self.dtype else self.then("Cast", to=Symbol("dtype", dtype))

    def slice(self, axis: int, start: int, stop: int | Term | None, step: int = 1) -> Term:
        end = stop if isinstance(stop, Term) else (_END if stop is None else stop,)
        steps = (step,) if step > 1 else None
        return self.then("Slice", starts=(start,), ends=end, axes=(axis,), steps=steps)

    def extent(self, axis: int) -> Term:
        """The extent of an axis at run time, as a tensor of one element."""
        return self.then("Shape").slice(0, axis, axis + 1 or None)

    def shaped_as(self, other: Term) -> Term:
        return self.then("Reshape", other.then("Shape"), allowzero=1 if self.builder.opset >= 14 else None)

    def clamped(self, low: Any, high: Any) -> Term:
        """Limited to a range, for any opset and type. None is no bound, and NaN stays NaN."""
        above = self if low is None else (self < low).choose(low, self)
        return above if high is None else (above > high).choose(high, above)

    def along(self, axis: int, rank: int) -> Term:
        """A vector, reshaped so that it broadcasts along this axis of a tensor of this rank."""
        return self.then("Reshape", (-1, *(1,) * (rank - 1 - axis % rank)))

    def swapped(self, first: int, second: int, rank: int) -> Term:
        """With two axes exchanged."""
        order = list(range(rank))
        order[first], order[second] = order[second], order[first]
        return self if order == sorted(order) else self.then("Transpose", perm=order)

    def by_channel(self, rank: int) -> Term:
        """A vector, reshaped so that it broadcasts along axis 1 of a tensor of this rank."""
        return self.then("Reshape", (-1, *(1,) * (rank - 2)))

    def padded(self, before: Sequence[int], after: Sequence[int], fill: float = 0) -> Term:
        if not any([*before, *after]):
            return self
        if self.builder.opset < 11:
            return self.then("Pad", pads=(*before, *after), value=float(fill))
        return self.then("Pad", (*before, *after), fill)


class GraphBuilder:
    """Collects new nodes and constants. `finish` returns the nodes that the outputs need."""

    def __init__(self, opset: int, names: Names) -> None:
        self.opset, self.names = opset, names
        self.nodes: list[Node] = []
        self.constants: dict[str, Tensor] = {}
        self.label = ""  # the name for new nodes; without it, each is named as its result is
        self.prefix = ""  # for the names of new values
        self._final_names: dict[str, str] = {}

    def shape_of(self, name: str) -> Extents:
        if name not in self.constants:
            raise Unfit(f"the shape of {name!r} is not known")
        return self.constants[name].shape

    def constant(self, values: Any, dtype: str = "int64", private: bool = False) -> Term:
        """Add a constant. It is `private` if it holds values of the user's, or was computed from them."""
        name = self.names.fresh(f"{self.prefix}constant")
        array = dtypes.convert(np.asarray(values), dtype)
        self.constants[name] = Tensor.of(array, constant=True, private=private)
        return Term(self, name, dtype)

    def op(self, op: str, /, *inputs: Any, **settings: Any) -> Term:
        """Add a node with one result. A setting becomes an attribute or an input, as the opset requires."""
        return self.call(op, inputs, settings, 1)[0]

    def call(self, op: str, inputs: Sequence[Any], settings: Mapping[str, Any], results: int) -> list[Term]:
        """Add a node with any number of results. Inputs that are Python numbers or lists become constants."""
        schema = signature_in(op, self.opset)
        operands, attributes = _operands_and_attributes(schema, inputs, settings)
        formals = [formal(schema.inputs, index) for index in range(len(operands))]
        bound = {
            parameter.variable: operand.dtype
            for parameter, operand in zip(formals, operands, strict=True)
            if isinstance(operand, Term) and parameter.variable
        }
        names = []
        for parameter, operand in zip(formals, operands, strict=True):
            if operand is not None and not isinstance(operand, Term):
                operand = self.constant(operand, bound.get(parameter.variable, "int64"))
            if operand and operand.dtype not in parameter.types:
                raise UnfitType(op, operand.dtype)
            names.append(operand and operand.name)
        kinds = [_result_dtype(formal(schema.outputs, index), bound, attributes) for index in range(results)]
        terms = [Term(self, self.names.fresh(self.prefix + op), dtype) for dtype in kinds]
        args, outputs = {**name_inputs(schema, names), **attributes}, tuple(term.name for term in terms)
        self.nodes.append(Node(op, args, outputs, name=self.label or outputs[0]))
        return terms

    def name_result(self, term: Term, name: str) -> None:
        """Have the finished nodes compute `term` under this name, by a copy if no new node computes it."""
        is_new = any(term.name in node.outputs for node in reversed(self.nodes))
        if not is_new or term.name in self._final_names:
            term = term.then("Identity")
        self._final_names[term.name] = name

    def finish(self, outputs: Iterable[str]) -> list[Node]:
        """The nodes that these outputs are computed from, with the names that `name_result` gave."""
        return edits.needed([renamed(node, self._final_names) for node in self.nodes], outputs)

    def rebuilt(self, old: Program) -> Program:
        """`old` with the finished nodes in place of its own, and without the constants that none reads."""
        nodes = self.finish(old.outputs)
        read = {*old.outputs, *(name for node in nodes for name in node.reads)}
        tensors = {**old.inputs, **self.constants}
        inputs = {name: tensor for name, tensor in tensors.items() if name in read or not tensor.constant}
        return replace(old, inputs=inputs, nodes=tuple(nodes))


def renamed(node: Node, names: Mapping[str, str]) -> Node:
    """The node with other names for some values. If none is among them, it is the same node."""
    untouched = names.keys().isdisjoint((*node.reads, *node.outputs))
    return node if untouched else node.renamed(lambda name: names.get(name, name))


def signature_in(op: str, opset: int) -> Signature:
    """The schema of a standard operator. Raises Unfit if the opset lacks the operator."""
    found = signature(op, opset)
    if found is None or found.deprecated:
        raise Unfit(f"opset {opset} has no operator {op}")
    return found


def formal(formals: Sequence[Formal], index: int) -> Formal:
    """The schema's parameter for the input or output at this position. Only the last can be variadic."""
    return formals[min(index, len(formals) - 1)]


def _operands_and_attributes(
    schema: Signature, inputs: Sequence[Any], settings: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    operands, attributes = list(inputs), {}
    for key, value in settings.items():
        if value is None:
            continue
        if key in schema.positions:
            operands += [None] * (schema.positions[key] + 1 - len(operands))
            operands[schema.positions[key]] = value
        elif key in schema.attributes and not isinstance(value, Term):
            attributes[key] = tuple(value) if isinstance(value, list | range) else value
        else:
            raise Unfit(f"the opset cannot take {key} in this form")
    return operands, attributes


def _result_dtype(parameter: Formal, bound: Mapping[str, str], attributes: Mapping[str, Any]) -> str:
    if isinstance(attributes.get("to"), Symbol):
        return str(attributes["to"].name)
    if parameter.variable in bound:
        return bound[parameter.variable]
    return next(iter(parameter.types)) if len(parameter.types) == 1 else "float32"
