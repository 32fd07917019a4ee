"""Writing the nodes that replace one node, in whatever opset the model has."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._dialects.onnx.interpreter import step_of
from ..._dialects.onnx.schema import Formal, Signature, signature
from ..._errors import InvalidProgram, NoReference
from ..._program import Node, Program, Ref, Symbol, Tensor, dtypes
from ..._program.edits import pruned
from ..search import Remedy
from .shapes import Form, form_of, forms_in

_END = 2**31 - 1  # "to the end" of an axis, also for runtimes that hold indices in 32 bits


class Unfit(Exception):
    """A remedy does not apply to this node, or cannot be written in this opset."""


def require(condition: object) -> None:
    if not condition:
        raise Unfit


def signature_of(op: str, opset: int) -> Signature:
    found = signature(op, opset)
    if found is None or found.deprecated:
        raise Unfit
    return found


def formal(formals: Sequence[Formal], index: int) -> Formal:
    """The schema's parameter for this input or output. Only the last can be variadic."""
    return formals[min(index, len(formals) - 1)]


def _binary(op: str, swapped: bool = False) -> Callable[[Term, Any], Term]:
    return lambda self, other: self.draft.op(op, *((other, self) if swapped else (self, other)))


@dataclass(frozen=True, eq=False)
class Term:
    """A value in a Draft. Python's operators add nodes; a number takes the dtype of the term beside it."""

    draft: Draft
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
    def shape(self) -> tuple[int | None, ...]:
        """Known only for the values that the Program had before this rewrite."""
        return self.draft.form(self.name).shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def fixed(self, axis: int) -> int:
        """An extent that the rewrite depends on. Unfit if it is dynamic."""
        extent = self.shape[axis]
        if extent is None:
            raise Unfit
        return extent

    def then(self, op: str, /, *others: Any, **settings: Any) -> Term:
        return self.draft.op(op, self, *others, **settings)

    def choose(self, yes: Any, no: Any) -> Term:
        return self.then("Where", yes, no)

    def cast(self, dtype: str) -> Term:
        return self if dtype == self.dtype else self.then("Cast", to=Symbol("dtype", dtype))

    def slice(self, axis: int, start: int, stop: int | Term | None, step: int = 1) -> Term:
        end = stop if isinstance(stop, Term) else (_END if stop is None else stop,)
        return self.then(
            "Slice", starts=(start,), ends=end, axes=(axis,), steps=(step,) if step > 1 else None
        )

    def extent(self, axis: int) -> Term:
        """An extent as it is at run time, in a list of one."""
        return self.then("Shape").slice(0, axis, axis + 1 or None)

    def shaped_as(self, other: Term) -> Term:
        return self.then("Reshape", other.then("Shape"), allowzero=1 if self.draft.opset >= 14 else None)

    def padded(self, before: Sequence[int], after: Sequence[int], fill: float = 0) -> Term:
        if not any([*before, *after]):
            return self
        if self.draft.opset < 11:
            return self.then("Pad", pads=(*before, *after), value=float(fill))
        return self.then("Pad", (*before, *after), fill)


class Draft:
    """A node of a Program, and the nodes and constants that will take its place."""

    def __init__(self, program: Program, node: Node, names: Iterator[str]) -> None:
        self.program = program
        self.node = node
        self.opset = program.opsets[""]
        self.nodes: list[Node] = []
        self.constants: dict[str, Tensor] = {}
        self.names = names

    @property
    def signature(self) -> Signature:
        require(not self.node.variant)
        return signature_of(self.node.op, self.opset)

    @property
    def inputs(self) -> list[Any]:
        """The node's operands as Terms, by position, with None for each optional one left out."""
        found: list[Term | None] = []
        for parameter in self.signature.inputs:
            arg = self.node.args.get(parameter.name)
            found += [ref and self.term(ref.name) for ref in (arg if isinstance(arg, tuple) else (arg,))]
        return found

    @property
    def wanted(self) -> int:
        """How many of the node's results are used, up to the last that is."""
        return max((index + 1 for index, name in enumerate(self.node.outputs) if name), default=0)

    @property
    def carried(self) -> dict[int, Term]:
        """The operands that have the type of the first result, by position."""
        inputs, variable = self.signature.inputs, self.signature.outputs[0].variable
        return {
            i: x
            for i, x in enumerate(self.inputs)
            if x and variable and formal(inputs, i).variable == variable
        }

    def term(self, name: str) -> Term:
        return Term(self, name, self.form(name).dtype)

    def form(self, name: str) -> Form:
        if name in self.program.inputs:
            return form_of(self.program.inputs[name])
        forms = forms_in(self.program)
        require(name in forms)
        return forms[name]

    def attribute(self, key: str, default: Any = None) -> Any:
        """The attribute as given, or else the schema's default, or else `default`."""
        if key in self.signature.attributes and self.node.args.get(key) is not None:
            return self.node.args[key]
        return self.signature.defaults.get(key, default)

    def constant(self, values: Any, dtype: str) -> Term:
        name = next(self.names)
        self.constants[name] = Tensor.of(dtypes.convert(np.asarray(values), dtype), constant=True)
        return Term(self, name, dtype)

    def op(self, op: str, /, *inputs: Any, **settings: Any) -> Term:
        """Add a node. A setting becomes an attribute or a constant input, as this opset has it."""
        return self.call(op, inputs, settings, 1)[0]

    def again(self, *inputs: Any, **changed: Any) -> Term:
        """The node's own operator on other operands. An attribute changed to None is left out."""
        require(self.wanted == 1)
        return self.again_all(*inputs, **changed)[0]

    def again_all(self, *inputs: Any, **changed: Any) -> list[Term]:
        attributes = {key: arg for key, arg in self.node.args.items() if key in self.signature.attributes}
        return self.call(self.node.op, inputs, {**attributes, **changed}, len(self.node.outputs))

    def call(self, op: str, inputs: Sequence[Any], settings: dict[str, Any], results: int) -> list[Term]:
        schema = signature_of(op, self.opset)
        operands, attributes = self._sorted(schema, inputs, settings)
        bound = {
            formal(schema.inputs, index).variable: operand.dtype
            for index, operand in enumerate(operands)
            if isinstance(operand, Term) and formal(schema.inputs, index).variable
        }
        args: dict[str, Any] = {}
        for index, operand in enumerate(operands):
            parameter = formal(schema.inputs, index)
            if operand is not None and not isinstance(operand, Term):
                operand = self.constant(operand, bound.get(parameter.variable, "int64"))
            require(operand is None or operand.dtype in parameter.types)
            ref = operand and Ref(operand.name)
            args[parameter.name] = (*args.get(parameter.name, ()), ref) if parameter.variadic else ref
        kinds = [_result_dtype(formal(schema.outputs, i), bound, attributes) for i in range(results)]
        terms = [Term(self, next(self.names), dtype) for dtype in kinds]
        self.nodes.append(Node(op, {**args, **attributes}, tuple(term.name for term in terms)))
        return terms

    def finish(self, results: Sequence[Term | None]) -> list[Node]:
        """The new nodes that are needed, giving `results` under the names of the node's own."""
        require(len(results) >= self.wanted)
        names: dict[str, str] = {}
        for result, name in zip(results, self.node.outputs, strict=False):
            if name and result is not None:
                is_new = any(result.name in node.outputs for node in self.nodes) and result.name not in names
                names[(result if is_new else result.then("Identity")).name] = name
        needed, kept = set(names), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.reads)
                with suppress(NoReference):
                    step_of(node, self.program.opsets)  # raises InvalidProgram if this opset refuses it
                kept.append(replace(node.renamed(lambda name: names.get(name, name)), name=self.node.name))
        return kept[::-1]

    @staticmethod
    def _sorted(
        schema: Signature, inputs: Sequence[Any], settings: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        operands, attributes = list(inputs), {}
        places = [parameter.name for parameter in schema.inputs]
        for key, value in settings.items():
            if value is not None and key in places:
                operands += [None] * (places.index(key) + 1 - len(operands))
                operands[places.index(key)] = value
            elif value is not None:
                require(key in schema.attributes and not isinstance(value, Term))
                attributes[key] = tuple(value) if isinstance(value, list | range) else value
        while operands and operands[-1] is None:
            operands.pop()
        return operands, attributes


def _result_dtype(parameter: Formal, bound: dict[str, str], attributes: dict[str, Any]) -> str:
    if isinstance(attributes.get("to"), Symbol):
        return str(attributes["to"].name)
    if parameter.variable in bound:
        return bound[parameter.variable]
    return next(iter(parameter.types)) if len(parameter.types) == 1 else "float32"


Rewrite = Callable[[Draft], "Term | Sequence[Term | None]"]


def unused_names(program: Program) -> Iterator[str]:
    taken = {*program.inputs, *(name for node in program.nodes for name in node.outputs)}
    return (name for name in map("t{}".format, itertools.count()) if name not in taken)


def rewritten(program: Program, indices: Sequence[int], rewrite: Rewrite) -> Program | None:
    """`program` with each of these nodes that `rewrite` fits replaced, or None if it fits none."""
    names, nodes, inputs, changed = unused_names(program), [], dict(program.inputs), False
    for index, node in enumerate(program.nodes):
        draft = Draft(program, node, names)
        try:
            require(index in indices)
            results = rewrite(draft)
            nodes += draft.finish([results] if isinstance(results, Term) else results)
        except (Unfit, InvalidProgram, NoReference):
            nodes.append(node)
        else:
            inputs.update(draft.constants)
            changed = True
    return pruned(replace(program, inputs=inputs, nodes=tuple(nodes))) if changed else None


def remedy(name: str, rank: int, rewrite: Rewrite, ops: Collection[str] | None = None) -> Remedy:
    """The remedy that rewrites each faulty node by itself, if it is one of `ops`."""

    def checked(draft: Draft) -> Term | Sequence[Term | None]:
        require(ops is None or draft.node.op in ops)
        return rewrite(draft)

    return Remedy(name, rank, lambda program, faulty: rewritten(program, faulty, checked))


def by_operator(name: str, rank: int, rewrites: dict[str, Rewrite]) -> Remedy:
    """The remedy that has a rewrite for each of several operators; a key names one or more."""
    table = {op: rewrite for ops, rewrite in rewrites.items() for op in ops.split()}
    return remedy(name, rank, lambda draft: table[draft.node.op](draft), table)
