"""Running a Program's nodes on the CPU, with views, mutation and autograd as PyTorch has them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..._errors import InvalidProgram, NoReference, first_line
from ..._program import GRADIENT, Node, Program, Ref, Symbol
from ..._program.operators import Tag
from .. import isolation
from . import kernels, registry
from .arrays import flatten, is_representable, lay_out, overlay, storage_of, tensors_in
from .schema import REQUIRES_GRAD, from_symbol, signature, written

_PRODUCTS = Tag.MATRIX_PRODUCT | Tag.CONVOLUTION


def differentiated(program: Program) -> frozenset[str]:
    """The inputs that require a gradient. A Program without a gradient node has none."""
    asked = [ref.name for node in program.nodes if node.op == GRADIENT for ref in node.args["inputs"]]
    if not asked:
        return frozenset()
    return frozenset(name for name, tensor in program.inputs.items() if tensor.requires_grad or name in asked)


def may_change(program: Program) -> set[str]:
    """The values that a call may write to, also through a view. No product gives a view of its operands."""
    exposed: set[str] = set()
    for node in reversed(program.nodes):
        changes = written(node) or (node.op != GRADIENT and signature(node).reshapes)
        if changes or (not exposed.isdisjoint(node.outputs) and not registry.operator(node).tags & _PRODUCTS):
            exposed.update(node.reads)
    return exposed


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Turn whatever PyTorch raises into InvalidProgram."""
    try:
        yield
    except (InvalidProgram, NoReference):
        raise
    except Exception as error:
        isolation.note_error(error)
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            raise NoReference("the reference ran out of memory") from error
        raise InvalidProgram(first_line(error)) from error


class Interpreter:
    """Runs each node with its stock kernel. Subclasses change `call`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.values: dict[str, torch.Tensor] = {}
        self.inputs: dict[str, torch.Tensor] = {}
        self.written: set[int] = set()  # storages
        self.last_read = {name: index for index, node in enumerate(program.nodes) for name in node.reads}
        self.backward = any(node.op == GRADIENT for node in program.nodes)

    def run(self) -> dict[str, torch.Tensor]:
        """The outputs, then the inputs that were written to. Raises InvalidProgram or NoReference."""
        program = self.program
        with refusing():
            self._load_inputs()
            for index, node in enumerate(program.nodes):
                isolation.mind_time()
                args = {key: self._resolve(arg) for key, arg in node.args.items()}
                for key in written(node):
                    self.written.update(map(storage_of, tensors_in(args.get(key))))
                if self.backward:
                    with torch.set_grad_enabled(not node.no_grad):
                        results = self.step(node, args)
                else:
                    results = self.step(node, args)
                self._store(node, results)
                for name in node.reads:
                    if self.last_read[name] == index and name not in program.outputs:
                        del self.values[name]
            observed = {name: self.values[name] for name in program.outputs}
        if self.written:
            observed |= {
                name: given for name, given in self.inputs.items() if storage_of(given) in self.written
            }
        if not observed:
            raise InvalidProgram("the program has no result")
        return observed

    def step(self, node: Node, args: dict[str, Any]) -> list[Any]:
        if node.op == GRADIENT:
            return list(torch.autograd.grad(**{**args, "retain_graph": True}))
        if node.op == REQUIRES_GRAD:
            return [args["self"].requires_grad_(self.backward)]
        return self.call(node, args)

    def call(self, node: Node, args: dict[str, Any]) -> list[Any]:
        return flatten(kernels.native(registry.stem(node.op), signature(node), args))

    def _load_inputs(self) -> None:
        program = self.program
        exposed = may_change(program)
        gradients = differentiated(program) if self.backward else ()
        for name, tensor in program.inputs.items():
            value = lay_out(tensor)
            if name in exposed and tensor.layout.plain:
                value = value.clone()
            self.inputs[name] = value.requires_grad_() if name in gradients else value
        overlay(self.inputs, program.inputs)
        self.values.update(self.inputs)

    def _resolve(self, arg: Any) -> Any:
        if isinstance(arg, Ref):
            return self.values[arg.name]
        if isinstance(arg, tuple):
            return [self._resolve(item) for item in arg]
        return from_symbol(arg) if isinstance(arg, Symbol) else arg

    def _store(self, node: Node, results: list[Any]) -> None:
        for place, name in enumerate(node.outputs):
            if not name:
                continue
            result = results[place] if place < len(results) else None
            if not isinstance(result, torch.Tensor):
                raise InvalidProgram(f"{node.op} gives no tensor as result {place}")
            if not is_representable(result):
                raise NoReference(f"{node.op} gives a kind of tensor that is not compared")
            self.values[name] = result
