"""How to write a remedy for ONNX: a function that gets a `NodeDraft` of a node and returns its new result."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..._dialects import Trait
from ..._dialects.onnx import traits
from ..._dialects.onnx.building import Extents, GraphBuilder, Names, Term, Unfit, formal, signature_in
from ..._dialects.onnx.interpreter import step_of
from ..._dialects.onnx.schema import Signature
from ..._dialects.onnx.shapes import TensorType, type_of, types_in
from ..._errors import InvalidProgram, NoReference
from ..._program import Node, Program
from ..._program.edits import pruned
from ..search import Remedy

HALVES = ("float16", "bfloat16")


def require(condition: object) -> None:
    """Give up on the node unless the condition holds. The remedy then leaves the node as it is."""
    if not condition:
        raise Unfit


class NodeDraft(GraphBuilder):
    """One node of a Program, and a builder for the nodes that will replace it."""

    def __init__(self, program: Program, node: Node, names: Names) -> None:
        super().__init__(program.opsets[""], names)
        self.program, self.node = program, node
        self._widened: dict[str, TensorType] = {}

    @property
    def signature(self) -> Signature:
        require(not self.node.variant)
        return signature_in(self.node.op, self.opset)

    @property
    def inputs(self) -> list[Any]:
        """The node's operands as Terms, by position, with None for each optional one that is left out."""
        found: list[Term | None] = []
        for parameter in self.signature.inputs:
            arg = self.node.args.get(parameter.name)
            found += [ref and self.term(ref.name) for ref in (arg if isinstance(arg, tuple) else (arg,))]
        return found

    @property
    def wanted(self) -> int:
        """The number of the node's outputs, without unused ones at the end."""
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
        """A value that the Program has already."""
        return Term(self, name, self._type_of(name).dtype)

    def shape_of(self, name: str) -> Extents:
        return self._type_of(name).shape

    def _type_of(self, name: str) -> TensorType:
        if name in self._widened:
            return self._widened[name]
        if name in self.program.inputs:
            return type_of(self.program.inputs[name])
        types = types_in(self.program)
        require(name in types)
        return types[name]

    def widen(self) -> None:
        """From now on, let the node read float32 casts of the operands that have its result's type."""
        wide = {}
        for x in self.carried.values():
            wide[x.name] = x.cast("float32").name
            self._widened[wide[x.name]] = TensorType("float32", x.shape)
        self.node = self.node.renamed(lambda name: wide.get(name, name))

    def attribute(self, key: str, default: Any = None) -> Any:
        """The attribute as given, or else the schema's default, or else `default`."""
        if key in self.signature.attributes and self.node.args.get(key) is not None:
            return self.node.args[key]
        return self.signature.defaults.get(key, default)

    def again(self, *inputs: Any, **changed: Any) -> Term:
        """Add the node's own operator on other operands. An attribute changed to None is left out."""
        require(self.wanted == 1)
        return self.again_all(*inputs, **changed)[0]

    def again_all(self, *inputs: Any, **changed: Any) -> list[Term]:
        """As `again`, for a node with any number of results."""
        attributes = {key: arg for key, arg in self.node.args.items() if key in self.signature.attributes}
        return self.call(self.node.op, inputs, {**attributes, **changed}, len(self.node.outputs))

    def replacement(self, results: Sequence[Term | None]) -> list[Node]:
        """The new nodes, which compute `results` under the old node's output names and all have its name."""
        require(len(results) >= self.wanted)
        for result, name in zip(results, self.node.outputs, strict=False):
            if name and result is not None:
                self.name_result(result, name)
        nodes = self.finish(filter(None, self.node.outputs))
        for node in nodes:
            with suppress(NoReference):
                step_of(node, self.program.opsets)  # raises InvalidProgram if this opset refuses it
        return [replace(node, name=self.node.name) for node in nodes]


Rewrite = Callable[[NodeDraft], Term | Sequence[Term | None]]
"""Builds the new result of the draft's node, or one for each of its outputs."""


def rounding_once(rewrite: Rewrite) -> Rewrite:
    """Wrap a rewrite that computes in several steps, so that it does so in float32 for a half type.

    Otherwise each step would round to the half type, and the result be less accurate than the original.
    """

    def widened(draft: NodeDraft) -> Term | Sequence[Term | None]:
        half = next((x.dtype for x in draft.carried.values() if x.dtype in HALVES), None)
        if half is None or Trait.EXACT in traits(draft.node):
            return rewrite(draft)
        draft.widen()
        results, outputs = rewrite(draft), draft.signature.outputs
        return [
            replace(y, dtype="float32").cast(half)
            if y and formal(outputs, i).variable == outputs[0].variable
            else y
            for i, y in enumerate([results] if isinstance(results, Term) else results)
        ]

    return widened


def rewritten(program: Program, indices: Sequence[int], rewrite: Rewrite) -> Program | None:
    """Apply `rewrite` to each node at these indices that it fits. Returns None if it fits none."""
    names, nodes, inputs, changed = Names.outside(program), [], dict(program.inputs), False
    for index, node in enumerate(program.nodes):
        draft = NodeDraft(program, node, names)
        try:
            require(index in indices)
            results = rewrite(draft)
            nodes += draft.replacement([results] if isinstance(results, Term) else results)
        except (InvalidProgram, NoReference):
            nodes.append(node)
        else:
            inputs.update(draft.constants)
            changed = True
    return pruned(replace(program, inputs=inputs, nodes=tuple(nodes))) if changed else None


def remedy(name: str, rank: int, rewrite: Rewrite, ops: Collection[str] | None = None) -> Remedy:
    """Make a Remedy that rewrites each faulty node on its own. With `ops`, it fits only those operators."""

    def checked(draft: NodeDraft) -> Term | Sequence[Term | None]:
        require(ops is None or draft.node.op in ops)
        return rewrite(draft)

    return Remedy(name, rank, lambda program, faulty: rewritten(program, faulty, checked))


def by_operator(name: str, rank: int, rewrites: dict[str, Rewrite], widen: bool = False) -> Remedy:
    """Make a Remedy from a table of rewrites. A key is one operator, or several with spaces between.

    With `widen`, each rewrite is wrapped by `rounding_once`.
    """
    table = {
        op: rounding_once(rewrite) if widen else rewrite
        for ops, rewrite in rewrites.items()
        for op in ops.split()
    }
    return remedy(name, rank, lambda draft: table[draft.node.op](draft), table)
