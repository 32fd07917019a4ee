"""How to write a remedy for ONNX: a function that gets a `NodeDraft` of a node and returns its new result."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ..._dialects import Tag, Trait
from ..._dialects.onnx import operator, traits
from ..._dialects.onnx.building import Extents, GraphBuilder, Names, Term, Unfit, formal
from ..._dialects.onnx.definitions import computed
from ..._dialects.onnx.interpreter import step_of
from ..._dialects.onnx.schema import Signature, qualified_name, signature_of
from ..._dialects.onnx.shapes import TensorType, type_of, types_in
from ..._errors import InvalidProgram, NoReference
from ..._program import Node, Program, dtypes
from ..._program.edits import pruned
from ..search import Remedy

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
MOST_ELEMENTS = 1 << 26  # of a value that a rewrite makes larger than any of the node's own
_SETTING = 64  # elements of a constant of the user's that may be folded; weights are not copied
_FOLDED = 1 << 16  # elements of a folded result


def require(condition: object) -> None:
    """Give up on the node unless the condition holds. The remedy then leaves the node as it is."""
    if not condition:
        raise Unfit


class NodeDraft(GraphBuilder):
    """One node of a Program, and a builder for the nodes that will replace it.

    A new node on small constants and fixed extents is folded: the reference computes it. So a rewrite that
    is written for dynamic extents and run-time settings leaves only tables where the model fixes them.
    """

    def __init__(self, program: Program, node: Node, names: Names) -> None:
        super().__init__(program.opsets[""], names)
        self.program, self.node = program, node
        self._widened: dict[str, TensorType] = {}

    @property
    def signature(self) -> Signature:
        found = signature_of(self.node, self.program.opsets)
        if found is None or found.deprecated:
            raise Unfit
        return found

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

    def known(self, x: Term) -> np.ndarray | None:
        """The values of a constant, or None."""
        tensor = self.constants.get(x.name) or self.program.inputs.get(x.name)
        return tensor.values if tensor and tensor.constant else None

    def listed(self, x: Term) -> list[Any]:
        """The items of a constant that the new nodes rely on. Raises Unfit if it is none."""
        values = self.known(x)
        if values is None:
            raise Unfit
        return list(dtypes.widen(values).reshape(-1).tolist())

    def setting(self, key: str) -> Term | None:
        """A list of integers that is an attribute in some opsets and an input in others."""
        if key in self.signature.positions:
            given: Term | None = self.inputs[self.signature.positions[key]]
            return given
        return None if self.attribute(key) is None else self.constant(self.attribute(key))

    def count(self, x: Term, axis: int) -> Term:
        """The extent of an operand's axis as a scalar, which is a constant if the model fixes it."""
        extent = x.shape[axis]
        return x.then("Shape").then("Gather", axis % x.rank) if extent is None else self.constant(extent)

    def places(self, count: Term) -> Term:
        """The vector of the integers below a scalar."""
        known = self.known(count)
        if known is not None and (known <= _FOLDED or self.opset < 11):
            return self.constant(np.arange(known.item()))
        return self.op("Range", 0, count, 1)

    def places_along(self, x: Term, axis: int) -> Term:
        """Each element's place along an operand's axis, shaped to broadcast against the operand."""
        return self.places(self.count(x, axis)).along(axis, x.rank)

    def recorded_size(self, x: Term) -> int:
        """About how many elements an operand has in this call, to keep a rewrite from growing too large."""
        tensor = self.program.inputs.get(x.name)
        return tensor.size if tensor else math.prod(extent or 1 for extent in x.shape)

    def call(self, op: str, inputs: Sequence[Any], settings: Mapping[str, Any], results: int) -> list[Term]:
        terms = super().call(op, inputs, settings, results)
        node = self.nodes[-1]
        operands = {name: x for name in node.reads if (x := self._foldable(node, name)) is not None}
        if op == "Identity" or not operands or len(operands) < len(node.reads):
            return terms
        with suppress(NoReference):
            folded = computed(node, operands, self.program.opsets)
            if all(values.size <= _FOLDED for values in folded):
                tensors = (self.constants.get(name) or self.program.inputs.get(name) for name in operands)
                private = any(tensor and tensor.constant and tensor.private for tensor in tensors)
                return [self.constant(values, dtypes.name_of(values.dtype), private) for values in folded]
        return terms

    def _foldable(self, node: Node, name: str) -> np.ndarray | None:
        if Tag.READS_SHAPE in operator(node).tags:
            with suppress(Unfit):
                x = self.term(name)
                return np.broadcast_to(np.float32(0), [x.fixed(axis) for axis in range(x.rank)])
        values = self.known(Term(self, name, ""))
        return values if values is None or name in self.constants or values.size <= _SETTING else None

    def _type_of(self, name: str) -> TensorType:
        if name in self.constants:
            return type_of(self.constants[name])
        if name in self._widened:
            return self._widened[name]
        if name in self.program.inputs:
            return type_of(self.program.inputs[name])
        require(any(name in node.outputs for node in self.program.nodes))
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

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes that the node gives."""
        return {key: arg for key, arg in self.node.args.items() if key in self.signature.attributes}

    def again(self, *inputs: Any, **changed: Any) -> Term:
        """Add the node's own operator on other operands. An attribute changed to None is left out."""
        require(self.wanted == 1)
        return self.again_all(*inputs, **changed)[0]

    def again_all(self, *inputs: Any, **changed: Any) -> list[Term]:
        """As `again`, for a node with any number of results."""
        require(not self.node.variant)
        return self.call(self.node.op, inputs, {**self.attributes, **changed}, len(self.node.outputs))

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
        require(ops is None or qualified_name(draft.node) in ops)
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
    return remedy(name, rank, lambda draft: table[qualified_name(draft.node)](draft), table)
