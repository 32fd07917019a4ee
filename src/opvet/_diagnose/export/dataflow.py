"""Which nodes a value depends on, also through views that are written to."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..._dialects import Tag, dialect, operator_of
from ..._program import Program, Tensor
from ..._program.graph import refs_in

StandIn = Callable[[Program], Sequence[np.ndarray]]
"""Computes a Program that the reference does not claim, or raises NoReference."""


class Dataflow:
    """A Program as a graph that can be cut at its values.

    It cannot be cut at those that are `tangled`: their memory changes after they were computed.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.writer = {name: at for at, node in enumerate(program.nodes) for name in node.outputs if name}
        self.tangled = _tangled(program, self.writer)

    def behind(self, names: Iterable[str], stop: Container[str]) -> list[int]:
        """The nodes that compute these values from inputs and from those in `stop`, in order."""
        nodes, found = self.program.nodes, set[int]()
        waiting = [(name, len(nodes)) for name in names]
        while waiting:
            name, reader = waiting.pop()
            if name in self.tangled:
                needed = [index for index in self.tangled[name] if index < reader]
            elif name in self.writer and (reader == len(nodes) or name not in stop):
                needed = [self.writer[name]]
            else:
                continue
            for index in set(needed) - found:
                found.add(index)
                waiting += [(read, index) for read in nodes[index].reads]
        return sorted(found)

    def results(self, indices: Iterable[int]) -> list[str]:
        """The values that these nodes compute, and at which the graph can be cut."""
        names = (name for index in indices for name in self.program.nodes[index].outputs)
        return [name for name in names if name and name not in self.tangled]

    def part(self, names: Sequence[str], stop: Container[str], values: Mapping[str, Tensor]) -> Program:
        """The Program that computes these values from those in `stop`."""
        program = self.program
        nodes = tuple(program.nodes[index] for index in self.behind(names, stop))
        made = {name for node in nodes for name in node.outputs}
        read = [
            name for name in (*(name for node in nodes for name in node.reads), *names) if name not in made
        ]
        inputs = {name: (program.inputs if name in self.tangled else values)[name] for name in read}
        return replace(program, inputs=inputs, nodes=nodes, outputs=tuple(names))


def _tangled(program: Program, writer: Mapping[str, int]) -> dict[str, list[int]]:
    """The values whose memory is read under an old name after a write, each with all nodes that touch it."""
    its = dialect(program.dialect)
    base: dict[str, str] = {}
    touched: dict[str, list[int]] = {}
    last_write: dict[str, int] = {}
    stale = set()

    def read(names: Iterable[str]) -> None:
        for name in names:
            if last_write.get(base.get(name, name), -1) > writer.get(name, -1):
                stale.add(base.get(name, name))

    for index, node in enumerate(program.nodes):
        read(node.reads)
        targets = [ref.name for key in its.written(node) for ref in refs_in(node.args.get(key))]
        if operator_of(node).tags & Tag.ADDRESSES_STORAGE:
            stale.update(base.get(name, name) for name in node.reads[:1])
        for name in targets:
            last_write[base.get(name, name)] = index
        for name in targets or node.reads[: its.gives_views(node)]:
            touched.setdefault(base.get(name, name), []).append(index)
        if its.gives_views(node) and node.reads:
            first = (targets or node.reads)[0]
            base.update(dict.fromkeys(node.outputs, base.get(first, first)))
    read(program.outputs)
    groups = {name: [*([writer[name]] if name in writer else []), *touched.get(name, ())] for name in stale}
    return groups | {name: groups[root] for name, root in base.items() if root in stale}


def traced(program: Program, stand_in: StandIn | None) -> dict[str, Tensor]:
    """The reference's value of each tensor when it is last read. It lacks those that it cannot compute."""
    its = dialect(program.dialect)
    copies = tuple(its.copy_node(name, f"{name} at the end") for name in program.outputs)
    trace = its.trace(replace(program, nodes=program.nodes + copies), stand_in)
    return {name: tensor for operands in trace.operands for name, tensor in operands.items()}
