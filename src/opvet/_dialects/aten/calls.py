"""A call of the reference, as the rules on open results see it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._program import Node
from . import kernels
from .arrays import flatten, is_float, tensors_in
from .schema import signature

Tensors = Mapping[int, torch.Tensor]
"""By the place of the result."""


@dataclass(frozen=True)
class Call:
    node: Node
    name: str  # the operator's stem
    args: Mapping[str, Any]  # wide, as they were before the call
    results: Sequence[Any]  # wide
    actual: Sequence[torch.Tensor | None]  # the backend's, for the results that the Program's outputs show
    used: Sequence[bool]  # for each result, whether it is an output or a later node reads it
    roundoff: float  # of the coarsest float type among the Program's inputs

    def arg(self, key: str) -> Any:
        return self.args.get(key, signature(self.node).defaults.get(key))

    @property
    def floats(self) -> list[torch.Tensor]:
        """The operands that are rounded."""
        operands = tensors_in([value for key, value in self.args.items() if key != "out"])
        return [operand for operand in operands if is_float(operand.dtype)]

    def again(
        self, change: Callable[[torch.Tensor], torch.Tensor] = torch.clone, /, **given: Any
    ) -> list[Any]:
        """The results with each float operand changed, and with the `given` arguments in place of its own."""

        def changed(tensor: torch.Tensor) -> torch.Tensor:
            return change(tensor.clone()) if is_float(tensor.dtype) else tensor.clone()

        args = {key: kernels.each_tensor(changed, value) for key, value in self.args.items()}
        return flatten(kernels.reference(self.name, signature(self.node), args | given))


def same(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left == right) | (left.isnan() & right.isnan())
