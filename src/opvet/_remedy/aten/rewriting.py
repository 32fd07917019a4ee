"""Applying the functions of `opvet.guard.remedies` to Programs, so that the search can try them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..._dialects.aten.arrays import lay_out, torch_dtype
from ..._dialects.aten.record import record
from ..._dialects.aten.source import function_of, literal, variables
from ..._program import Node, Program
from ...guard import remedies
from ...guard._operator import OperatorHandle, apply, operator
from ...guard.remedies._ranks import ranks_in
from ..search import Remedy, then

RANKS = ranks_in(remedies)


@dataclass(frozen=True)
class Method:
    """One function of `opvet.guard.remedies`, or two combined."""

    steps: tuple[Callable[..., Any], ...]

    @property
    def name(self) -> str:
        """The phrase for the summary, from the functions' docstrings."""
        phrases = (step.__doc__ or step.__name__ for step in self.steps)
        return ", then ".join(phrase[0].lower() + phrase[1:] for phrase in phrases)

    @property
    def function(self) -> Callable[..., Any]:
        return self.steps[0] if len(self.steps) == 1 else remedies.combine(*self.steps)

    @property
    def source(self) -> str:
        """The Python expression for a guards file."""
        names = [f"remedies.{step.__name__}" for step in self.steps]
        return names[0] if len(names) == 1 else f"remedies.combine({', '.join(names)})"


SPLIT = Method((remedies.split,))
LAST_RESORT = Method((remedies.on_cpu,))


@dataclass(frozen=True)
class AtenRemedy(Remedy):
    """A Remedy that applies a method to the calls of one operator."""

    method: Method
    op: OperatorHandle


Planner = Callable[[Any], tuple[OperatorHandle, Method] | None]
"""Given an overload, returns it as an operator with a trigger, and the method for the calls that meet it."""


class RemedyMode(TorchDispatchMode):
    """While active, applies a method to each call that meets its trigger, also inside composite operators."""

    def __init__(self, planner: Planner) -> None:
        super().__init__()
        self._planner = planner
        self.fixed = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, NotImplemented
        if func.namespace != "aten" or func._opname.startswith("sym_"):
            return func(*args, **kwargs)
        if plan := self._planner(func):
            op, method = plan
            if op.faulty(bound := op.bind(args, kwargs)):
                result = apply(method.function, op, bound)
                self.fixed += result is not NotImplemented
        elif not func.is_view:
            with self:
                result = func.decompose(*args, **kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result


def remedies_for(op: OperatorHandle) -> list[Remedy]:
    """Every remedy, for cases that are one call of `op`. The operator carries its trigger."""
    return [_remedy(op, Method((function,)), rank) for function, rank in RANKS.items()]


def combined(first: Remedy, second: Remedy) -> Remedy:
    """The pair of two remedies, as a guard would apply it."""
    assert isinstance(first, AtenRemedy) and isinstance(second, AtenRemedy)
    return _remedy(first.op, Method(first.method.steps + second.method.steps), then(first, second).rank)


def _remedy(op: OperatorHandle, method: Method, rank: int) -> AtenRemedy:
    def rewrite(program: Program, _: Sequence[int]) -> Program | None:
        return fixed(program, lambda func: (op, method) if func is op.overload else None)

    return AtenRemedy(method.name, rank, rewrite, method, op)


def fixed(program: Program, planner: Planner) -> Program | None:
    """Record the Program again with the methods applied. Returns None if no call was changed."""
    function = function_of(program)
    inputs = {name: lay_out(tensor) for name, tensor in program.inputs.items()}
    mode = RemedyMode(planner)

    def model(*tensors: torch.Tensor) -> Any:
        with mode:
            return function(*tensors)

    try:
        found = record(model, list(inputs.values()), names=list(inputs.items()))
    except Exception:  # whatever a remedy raises, it does not fit
        return None
    if not mode.fixed or found.frozen or len(found.places) != len(program.outputs):
        return None
    kept = {name: program.inputs.get(name, tensor) for name, tensor in found.program.inputs.items()}
    return replace(found.program, inputs=kept)


def operator_of(node: Node) -> OperatorHandle:
    """The overload that a node calls."""
    return operator(f"{node.op}.{node.overload or 'default'}")


def call_of(program: Program) -> tuple[OperatorHandle, dict[str, Any]]:
    """The operator and arguments of a one-node Program. Its tensors have no memory."""
    (node,) = program.nodes
    names = variables(program)
    scope: dict[str, Any] = {"torch": torch, "device": "meta"}
    for name, tensor in program.inputs.items():
        memory = torch.empty(1 << 48, dtype=torch_dtype(tensor.dtype), device="meta")
        strides = tensor.layout.strides(tensor.shape)
        scope[names[name]] = memory.as_strided(tensor.shape, strides, tensor.layout.offset)
    op = operator_of(node)
    return op, op.bind((), {key: eval(literal(arg, names), scope) for key, arg in node.args.items()})
