"""The parts of a model as cases: a node, a node's backward, a window of nodes."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property

from ..._dialects import Evaluation
from ..._program import GRADIENT, Node, Program, Recipe, Ref, Tensor, dtypes
from ..._program.cut import Trace


class Parts:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.nodes = trace.program.nodes

    @cached_property
    def folded(self) -> frozenset[int]:
        """The nodes whose results a compiler knows before the model runs."""
        program = self.trace.program
        if program.dialect != "onnx":
            return frozenset()
        known = {name for name, tensor in program.inputs.items() if tensor.constant}
        found = set()
        for index, node in enumerate(self.nodes):
            if known.issuperset(node.reads):
                known.update(node.outputs)
                found.add(index)
        return frozenset(found)

    def producers(self, index: int) -> list[int]:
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

        In PyTorch that is all of them: a call can act through a view, or through `.item()` and a branch.
        """
        everything, writer = range(len(self.nodes)), self.trace.writer
        if self.trace.program.dialect != "onnx":
            return set(everything)
        return self.ancestors((writer[name] for name in values if name in writer), everything)

    def held_by(self, program: Program) -> set[int]:
        """The nodes of a part of the model that lie behind that part's outputs."""
        own = set(program.nodes)
        held = {index for index, node in enumerate(self.nodes) if node in own}
        if program.dialect != "onnx":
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
        if trace.program.dialect != "onnx":
            return self.case(chosen) if chosen else None
        # Only tensors can be outputs, and what was recorded is one.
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
        """These nodes on their recorded operands, with constants where the model has them."""
        program = self.trace.cut(indices)
        if program is None or program.dialect != "onnx":
            return program
        inputs = {
            name: replace(tensor, constant=True) if self.trace.writer.get(name) in self.folded else tensor
            for name, tensor in program.inputs.items()
        }
        if inputs and all(tensor.constant for tensor in inputs.values()):
            # Folded at compile time, the case would say nothing of the backend's kernel.
            first = next(iter(inputs))
            inputs[first] = replace(inputs[first], constant=False)
        return replace(program, inputs=inputs)

    def signature(self, indices: Iterable[int]) -> str:
        """Equal for parts that differ only in their values."""
        numbers: dict[str, str] = {}
        described: list[object] = []
        for index in sorted(indices):
            node = self.nodes[index].renamed(lambda name: numbers.setdefault(name, f"v{len(numbers)}"))
            operands = [(t.shape, t.dtype, t.layout, t.constant) for t in self.trace.operands[index].values()]
            described.append((node.op, node.variant, node.args, node.outputs, operands))
        return repr(described)


def backward_case(forward: Program, expected: Evaluation) -> Program | None:
    """One node with its gradients, if the model differentiates it."""
    (node,) = forward.nodes
    sources = [name for name, tensor in forward.inputs.items() if tensor.requires_grad]
    results = [name for name in forward.outputs if dtypes.is_float(expected.values[name].dtype)]
    if node.no_grad or not sources or not results:
        return None
    # A fresh seed: the recorded gradient is often zero, or tiny, where a fault would show.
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
