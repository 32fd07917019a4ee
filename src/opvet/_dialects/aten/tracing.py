"""Runs the reference on an ATen Program, and keeps the operands of every node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ..._errors import NoReference
from ..._program import GRADIENT, Node, Program, Ref, Tensor
from ..._program.cut import Trace
from .. import isolation
from .arrays import snapshot, storage_of, tensors_in
from .interpreter import Interpreter
from .preconditions import Unsafe
from .reference import Reference
from .schema import written


def trace(program: Program, stand_in: Callable[[Program], Sequence[np.ndarray]] | None = None) -> Trace:
    """`stand_in` is not needed: PyTorch's own kernel computes a node that has no reference."""
    tracer = _Tracer(program)
    expected = tracer.evaluation()
    return Trace(program, tracer.operands, tracer.targets, expected if tracer.complete else None)


class _Tracer(Reference):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.operands: list[dict[str, Tensor]] = []
        self.targets: dict[str, str] = {}
        self.complete = True  # whether every node has had a reference
        self._private = any(tensor.private for tensor in program.inputs.values())
        self._sharing: dict[int, list[tuple[dict[str, Tensor], str]]] = {}  # snapshots, by storage

    def step(self, node: Node, args: dict[str, Any]) -> list[Any]:
        operands: dict[str, Tensor] = {}
        for name in node.reads:
            value, given = self.values[name], self.program.inputs.get(name)
            if given is not None and storage_of(value) not in self.written and value.shape == given.shape:
                operands[name] = given
            else:
                operands[name] = snapshot(value, requires_grad=value.requires_grad, private=self._private)
                self._sharing.setdefault(storage_of(value), []).append((operands, name))
        self.operands.append(operands)
        for target in tensors_in([args.get(key) for key in written(node)]):
            for owner, name in self._sharing.pop(storage_of(target), ()):
                owner[name] = replace(owner[name], data=np.array(owner[name].data))
        if written(node) == ("self",) and node.outputs and isinstance(node.args["self"], Ref):
            self.targets[node.outputs[0]] = node.args["self"].name
        try:
            isolation.probe_node(partial(super().step, node, args))
            return super().step(node, args)
        except Unsafe:
            raise
        except NoReference:
            self.complete = False
            if node.op == GRADIENT:  # autograd has no other kernels to stand in
                return [torch.zeros_like(each) for each in args["inputs"]]
            isolation.probe_node(partial(Interpreter.call, self, node, args))
            return Interpreter.call(self, node, args)
