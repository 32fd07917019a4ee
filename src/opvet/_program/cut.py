"""Cutting some nodes out of a Program to run them alone, and packing several Programs into one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from .graph import Program
from .tensor import Tensor


class Trace:
    """A Program with the reference's value of each operand, as it was when its node ran.

    `operands[i]` lacks a value that is no tensor, or that the reference could not compute. `targets` gives,
    for each result of an in-place call, the value that it is a new name for. `expected` is the `Evaluation`
    of the whole, unless a node had no reference.
    """

    def __init__(
        self,
        program: Program,
        operands: Sequence[Mapping[str, Tensor]],
        targets: Mapping[str, str] | None = None,
        expected: Any = None,
    ) -> None:
        self.program = program
        self.operands = operands
        self.targets = targets or {}
        self.expected = expected

    @cached_property
    def readers(self) -> Mapping[str, Sequence[int]]:
        """For each value, the indices of the nodes that read it."""
        found: dict[str, list[int]] = {}
        for index, node in enumerate(self.program.nodes):
            for name in node.reads:
                found.setdefault(name, []).append(index)
        return found

    @cached_property
    def writer(self) -> Mapping[str, int]:
        """For each computed value, the index of its node."""
        return {name: index for index, node in enumerate(self.program.nodes) for name in node.outputs if name}

    def cut(self, indices: Iterable[int]) -> Program | None:
        """A Program of only these nodes, fed with the recorded values. None if an operand was not recorded.

        Its outputs are the results that are used outside these nodes, or not at all. Among several nodes,
        an input that is changed in place is not also returned, as that can hide a compiler's fault.
        """
        chosen = set(indices)
        program = self.program
        inputs: dict[str, Tensor] = {}
        outputs: list[str] = []
        for index in sorted(chosen):
            node = program.nodes[index]
            for name in node.reads:
                if name not in inputs and self.writer.get(name) not in chosen:
                    if name not in self.operands[index]:
                        return None
                    given = program.inputs.get(name)  # a value that was read back no longer overlaps others
                    inputs[name] = given if given and given.layout.block else self.operands[index][name]
            for name in filter(None, node.outputs):
                readers = self.readers.get(name, ())
                first = name
                while first not in inputs and first in self.targets:
                    first = self.targets[first]
                unread = not readers and not (first in inputs and len(chosen) > 1)
                if unread or name in program.outputs or not chosen.issuperset(readers):
                    outputs.append(name)
        nodes = tuple(program.nodes[index] for index in sorted(chosen))
        return replace(program, inputs=inputs, nodes=nodes, outputs=tuple(outputs))


def pack_prefix(index: int) -> str:
    return f"p{index}_"


def pack(programs: Sequence[Program]) -> Program:
    """Join Programs of one dialect and opset into one. Each name gets its `pack_prefix`."""
    parts = [program.renamed(pack_prefix(index).__add__) for index, program in enumerate(programs)]
    return replace(
        parts[0],
        inputs={name: tensor for part in parts for name, tensor in part.inputs.items()},
        nodes=tuple(node for part in parts for node in part.nodes),
        outputs=tuple(name for part in parts for name in part.outputs),
    )
