"""The parts of a model as cases: a node, a node's backward, a window of nodes."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property

from .._dialects import Evaluation
from .._program import GRADIENT, Node, Program, Recipe, Ref, Tensor, dtypes
from .._program.cut import Trace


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
