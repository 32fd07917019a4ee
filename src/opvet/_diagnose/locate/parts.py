"""Cutting cases out of a traced model: one node, one node with its backward pass, or several nodes."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property

from ..._dialects import FEATURES, Evaluation
from ..._program import GRADIENT, Node, Program, Recipe, Ref, Tensor, dtypes
from ..._program.cut import Trace


class Parts:
    """A traced model as a graph. Nodes go by their indices, and any set of them can be cut out as a case."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.nodes = trace.program.nodes
        self.features = FEATURES[trace.program.dialect]

    @cached_property
    def folded(self) -> frozenset[int]:
        """The nodes whose results a compiler knows before the model runs."""
        program = self.trace.program
        if not self.features.folds_constants:
            return frozenset()
        known = {name for name, tensor in program.inputs.items() if tensor.constant}
        found = set()
        for index, node in enumerate(self.nodes):
            if known.issuperset(node.reads):
                known.update(node.outputs)
                found.add(index)
        return frozenset(found)

    def producers(self, index: int) -> list[int]:
        """The nodes whose results this one reads."""
        writer = self.trace.writer
        return [writer[name] for name in self.nodes[index].reads if name in writer]

    def ancestors(self, indices: Iterable[int], within: Collection[int]) -> set[int]:
        """These nodes, and those of `within` that they depend on."""
        found, pending = set(), list(indices)
        while pending:
            index = pending.pop()
            if index not in found:
                found.add(index)
                pending += [producer for producer in self.producers(index) if producer in within]
        return found

    def dependants(self, indices: Iterable[int]) -> set[int]:
        """These nodes, and those that depend on them."""
        found = set(indices)
        for index in range(len(self.nodes)):
            if not found.isdisjoint(self.producers(index)):
                found.add(index)
        return found

    def behind(self, values: Iterable[str]) -> set[int]:
        """The nodes that these values may depend on.

        With mutation that is all of them: a call can act through a view, or through `.item()` and a branch.
        """
        everything, writer = range(len(self.nodes)), self.trace.writer
        if self.features.has_mutation:
            return set(everything)
        return self.ancestors((writer[name] for name in values if name in writer), everything)

    def held_by(self, program: Program) -> set[int]:
        """The nodes of `program`, a case cut out of this model, that its outputs depend on."""
        own = set(program.nodes)
        held = {index for index, node in enumerate(self.nodes) if node in own}
        if self.features.has_mutation:
            return held
        writers = (self.trace.writer.get(name) for name in program.outputs)
        return self.ancestors((index for index in writers if index in held), held)

    def without(self, left_out: Collection[int]) -> Program | None:
        """The model with recorded values in place of these nodes. None if nothing is left."""
        trace, chosen = self.trace, set[int]()
        for index, node in enumerate(self.nodes):
            fed = (name in trace.operands[index] or trace.writer.get(name) in chosen for name in node.reads)
            if index not in left_out and all(fed):
                chosen.add(index)
        if self.features.has_mutation:
            return self.case(chosen) if chosen else None
        # An output has to be a tensor, and every recorded operand is one.
        others = (operands for index, operands in enumerate(trace.operands) if index not in chosen)
        wanted = dict.fromkeys([*trace.program.outputs, *(name for operands in others for name in operands)])
        outputs = tuple(name for name in wanted if trace.writer.get(name) in chosen)
        program = self.case(self.ancestors((trace.writer[name] for name in outputs), chosen))
        return replace(program, outputs=outputs) if program and outputs else None

    def gives_only_tensors(self, index: int) -> bool:
        """False for a node that hands a sequence or an optional to another."""
        readers, operands = self.trace.readers, self.trace.operands
        node = self.nodes[index]
        return all(name in operands[reader] for name in node.outputs for reader in readers.get(name, ()))

    def case(self, indices: Iterable[int]) -> Program | None:
        """These nodes on their recorded operands, with the model's constants. None if one is missing."""
        program = self.trace.cut(indices)
        if program is None or not self.features.folds_constants:
            return program
        inputs = {
            name: replace(tensor, constant=True) if self.trace.writer.get(name) in self.folded else tensor
            for name, tensor in program.inputs.items()
        }
        if inputs and all(tensor.constant for tensor in inputs.values()):
            # Otherwise the backend would fold the case at compile time, and its kernel would never run.
            first = next(iter(inputs))
            inputs[first] = replace(inputs[first], constant=False)
        return replace(program, inputs=inputs)

    def signature(self, indices: Iterable[int]) -> str:
        """A key that is equal for sets of nodes that differ only in their operands' values."""
        numbers: dict[str, str] = {}
        described: list[object] = []
        for index in sorted(indices):
            node = self.nodes[index].renamed(lambda name: numbers.setdefault(name, f"v{len(numbers)}"))
            operands = [(t.shape, t.dtype, t.layout, t.constant) for t in self.trace.operands[index].values()]
            described.append((node.op, node.variant, node.via, node.args, node.outputs, operands))
        return repr(described)


def backward_case(forward: Program, expected: Evaluation) -> Program | None:
    """A one-node case with its backward pass added. None if the model does not differentiate it."""
    (node,) = forward.nodes
    sources = [name for name, tensor in forward.inputs.items() if tensor.requires_grad]
    results = [name for name in forward.outputs if dtypes.is_float(expected.values[name].dtype)]
    if node.no_grad or not sources or not results:
        return None
    # Random output gradients, because the recorded ones are often zero or tiny, which hides faults.
    seeds = {
        f"{name}:seed": Tensor(
            expected.values[name].data.shape, expected.values[name].dtype, Recipe("normal", place)
        )
        for place, name in enumerate(results)
    }
    args = {"outputs": results, "inputs": sources, "grad_outputs": list(seeds)}
    gradients = tuple(f"{name}:grad" for name in sources)
    backward = Node(
        GRADIENT, {key: tuple(map(Ref, names)) for key, names in args.items()}, gradients, name=node.name
    )
    return replace(forward, inputs={**forward.inputs, **seeds}, nodes=(node, backward), outputs=gradients)
