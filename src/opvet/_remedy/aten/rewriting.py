"""The functions of `opvet.guard.remedies` as rewrites of Programs, for the search to try."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..._dialects.aten.arrays import lay_out, torch_dtype
from ..._dialects.aten.record import record
from ..._dialects.aten.source import function_of, literal, variables
from ..._program import Program
from ...guard import remedies
from ...guard._operator import Operator, apply, operator
from ..search import Remedy, then

RANKS = {
    remedies.promote: 1,
    remedies.cast_in_steps: 1,
    remedies.wrap_indices: 1,
    remedies.pad_explicitly: 2,
    remedies.contiguous: 2,
    remedies.out_of_place: 2,
    remedies.subtract_maximum: 3,
    remedies.copy_operands: 3,
    remedies.pad_to_multiple: 4,
    remedies.widen: 5,
    remedies.split: 6,
    remedies.split_sum: 7,
    remedies.untranspose: 8,
    remedies.decompose: 12,
    remedies.as_matrix_product: 14,
    remedies.widen_to_float64: 16,
    remedies.through_out: 18,
}


@dataclass(frozen=True)
class Method:
    """One function of `opvet.guard.remedies`, or two combined."""

    steps: tuple[Callable[..., Any], ...]

    @property
    def name(self) -> str:
        phrases = (step.__doc__ or step.__name__ for step in self.steps)
        return ", then ".join(phrase[0].lower() + phrase[1:] for phrase in phrases)

    @property
    def function(self) -> Callable[..., Any]:
        return self.steps[0] if len(self.steps) == 1 else remedies.combine(*self.steps)

    @property
    def source(self) -> str:
        names = [f"remedies.{step.__name__}" for step in self.steps]
        return names[0] if len(names) == 1 else f"remedies.combine({', '.join(names)})"


METHODS = tuple(Method((step,)) for step in RANKS)
SPLIT = Method((remedies.split,))
LAST_RESORT = Method((remedies.on_cpu,))


@dataclass(frozen=True)
class AtenRemedy(Remedy):
    method: Method
    op: Operator


Plans = Callable[[Any], tuple[Operator, Method] | None]
"""For an overload: itself with its trigger, and what to do when that is met."""


class Fixing(TorchDispatchMode):
    """Applies a method to the calls that meet a trigger, also inside composite operators."""

    def __init__(self, plans: Plans) -> None:
        super().__init__()
        self._plans = plans
        self.fixed = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, NotImplemented
        if func.namespace != "aten" or func._opname.startswith("sym_"):
            return func(*args, **kwargs)
        if plan := self._plans(func):
            op, method = plan
            if op.faulty(bound := op.bind(args, kwargs)):
                result = apply(method.function, op, bound)
                self.fixed += result is not NotImplemented
        elif not func.is_view:
            with self:
                result = func.decompose(*args, **kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result


def remedies_for(op: Operator) -> list[Remedy]:
    """For cases of one call of `op`, which knows its trigger."""
    return [_remedy(op, method, RANKS[method.steps[0]]) for method in METHODS]


def combined(first: Remedy, second: Remedy) -> Remedy:
    assert isinstance(first, AtenRemedy) and isinstance(second, AtenRemedy)
    return _remedy(first.op, Method(first.method.steps + second.method.steps), then(first, second).rank)


def _remedy(op: Operator, method: Method, rank: int) -> AtenRemedy:
    def rewrite(program: Program, _: Sequence[int]) -> Program | None:
        return fixed(program, lambda func: (op, method) if func is op.overload else None)

    return AtenRemedy(method.name, rank, rewrite, method, op)


def fixed(program: Program, plans: Plans) -> Program | None:
    """None if no call was fixed."""
    function = function_of(program)
    inputs = {name: lay_out(tensor) for name, tensor in program.inputs.items()}
    fixing = Fixing(plans)

    def model(*tensors: torch.Tensor) -> Any:
        with fixing:
            return function(*tensors)

    try:
        found = record(model, list(inputs.values()), names=list(inputs.items()))
    except Exception:  # whatever a remedy raises, it does not fit
        return None
    if not fixing.fixed or found.frozen or len(found.places) != len(program.outputs):
        return None
    kept = {name: program.inputs.get(name, tensor) for name, tensor in found.program.inputs.items()}
    return replace(found.program, inputs=kept)


def call_of(program: Program) -> tuple[Operator, dict[str, Any]]:
    """The operator and arguments of a one-node Program. Its tensors have no memory."""
    (node,) = program.nodes
    names = variables(program)
    scope: dict[str, Any] = {"torch": torch, "device": "meta"}
    for name, tensor in program.inputs.items():
        memory = torch.empty(1 << 48, dtype=torch_dtype(tensor.dtype), device="meta")
        scope[names[name]] = memory.as_strided(
            tensor.shape, tensor.layout.strides(tensor.shape), tensor.layout.offset
        )
    op = operator(f"{node.op}.{node.variant or 'default'}")
    return op, op.bind((), {key: eval(literal(arg, names), scope) for key, arg in node.args.items()})
